// Writes the `Chunk` of each 16 tokens of the long spans, for the chunked delta rule of `delta_chunk.cuh`.
//
// Grid: x runs over value heads, and y over chunks. A block is one warp.
// Constants: KEY_DIM, VALUE_DIM and MAMBA2 are as in `delta.cu`.

#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"
#include "recurrent/delta_chunk.cuh"

// Mamba-2 needs no A, which is the first of the two overlaps.
constexpr int FIRST_OVERLAP = MAMBA2 ? 1 : 0;

// K·Kᵀ and Q·Kᵀ of the vectors as they are. `r` counts a lane's two tokens, which are g and g + 8.
struct Products {
    // An accumulator for each 8 keys.
    float dots[2][2][4] = {};
    float scales[2][2];

    INLINE Products(const DeltaHead& head, u32 first_row, u32 last_row) {
        float sums_of_squares[2][2] = {};
        float corrections[2][2][4] = {};
        auto residue = [](float x) { return x - to_tf32(x); };
        UNROLL_BY(4)
        for (int k = 0; k < KEY_TILES; k++) {
            float2 x[2][2];
            UNROLL
            for (int i = 0; i < 4; i++) {
                const u32 row = min(first_row + threadIdx.x / 4 + i % 2 * 8, last_row);
                const float2 pair = load_pair(head.key_or_query(row, i / 2), k);
                x[i / 2][i % 2] = pair;
                sums_of_squares[i / 2][i % 2] += fmaf(pair.x, pair.x, pair.y * pair.y);
            }
            // Nearly orthogonal vectors cancel, and the norm magnifies what is left. So what TF32 misses is added back.
            UNROLL
            for (int is_query = FIRST_OVERLAP; is_query < 2; is_query++) {
                const float2 upper = x[is_query][0];
                const float2 lower = x[is_query][1];
                const Tf32Matrix rounded({upper.x, upper.y, lower.x, lower.y});
                const Tf32Matrix missed({residue(upper.x), residue(upper.y), residue(lower.x), residue(lower.y)});
                UNROLL
                for (int half = 0; half < 2; half++) {
                    const float2 key = x[0][half];
                    mma_tf32(dots[is_query][half], rounded, to_tf32(key));
                    mma_tf32(corrections[is_query][half], missed, to_tf32(key));
                    mma_tf32(corrections[is_query][half], rounded, {residue(key.x), residue(key.y)});
                }
            }
        }
        UNROLL
        for (int i = 0; i < 16; i++) {
            dots[i / 8][i / 4 % 2][i % 4] += corrections[i / 8][i / 4 % 2][i % 4];
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            scales[i / 2][i % 2] = DeltaHead::scale(warp_reduce_sum<4>(sums_of_squares[i / 2][i % 2]), i / 2);
        }
    }

    // The scale of any token's key or query. The whole warp must call this.
    INLINE float scale_of(u32 token, int is_query) const {
        const float upper = __shfl_sync(FULL_WARP, scales[is_query][0], token % 8 * 4);
        const float lower = __shfl_sync(FULL_WARP, scales[is_query][1], token % 8 * 4);
        return token < 8 ? upper : lower;
    }
};

// The sum over the tokens up to and including this lane's.
INLINE float cumulative_sum(float x) {
    UNROLL
    for (int offset = 1; offset < 16; offset *= 2) {
        const float earlier = __shfl_up_sync(FULL_WARP, x, offset);
        if (threadIdx.x % 16 >= offset) {
            x += earlier;
        }
    }
    return x;
}

// Writes (I + A)⁻¹. Each lane solves for one column, by forward substitution.
INLINE void invert(const float (&a)[16][16], float (&inverse)[16][24]) {
    float column[16];
    UNROLL
    for (int i = 0; i < 16; i++) {
        column[i] = i == threadIdx.x;
        UNROLL
        for (int j = 0; j < i; j++) {
            column[i] = fmaf(-a[i][j], column[j], column[i]);
        }
        inverse[i][threadIdx.x] = to_tf32(column[i]);
    }
}

KERNEL(THREADS, 1) {
    u32 first_token;
    const Span span = find_span(args.batch, blockIdx.y, 1, 16, first_token);
    const DeltaHead head(args);
    // There is no trigger, since the scan's few blocks would pile up on the SMs that this kernel leaves first.
    pdl_wait(args.batch);
    if (span.row_count < MIN_CHUNKED_ROWS || first_token >= span.row_count) {
        return;
    }

    // Both halves of the warp have a lane for each token.
    const u32 token = threadIdx.x % 16;
    const u32 first_row = span.first_row + first_token;
    const u32 last_row = span.first_row + span.row_count - 1;
    const bool is_padding = first_row + token > last_row;
    const u32 index = min(first_row + token, last_row) * head.value_heads + head.value_head;
    const float beta = is_padding ? 0 : head.beta(args.beta_inputs[index]);
    const float own_log_decay = is_padding ? 0 : head.log_decay(args.decay_inputs[index]);
    // A decay that forgets everything is capped, so that differences of the cumulative sum stay precise.
    const float log_decay = cumulative_sum(own_log_decay < -40 ? -40 : own_log_decay);
    const float last_log_decay = __shfl_sync(FULL_WARP, log_decay, 15);

    const Products products(head, first_row, last_row);
    const float key_scale = products.scale_of(token, 0);
    const float query_scale = products.scale_of(token, 1);
    Chunk& chunk = *find_chunk(head, span, first_token / 16);
    if (threadIdx.x < 16) {
        const float decay = expf(log_decay);
        chunk.betas[token] = beta;
        chunk.factors[0][token] = decay * key_scale;
        chunk.factors[1][token] = decay * query_scale;
        chunk.update_factors[token] = __expf(last_log_decay - log_decay) * key_scale;
        chunk.decays[token] = decay;
    }

    float (&a)[16][16] = *(float (*)[16][16])shared;
    auto of_token = [](float x, u32 token) { return __shfl_sync(FULL_WARP, x, token); };
    UNROLL
    for (int n = 0; n < 8; n++) {
        const int r = n % 4 / 2;
        const u32 i = threadIdx.x / 4 + 8 * r;
        const u32 j = n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2;
        const float factor = __expf(of_token(log_decay, i) - of_token(log_decay, j)) * of_token(key_scale, j);
        const float key_overlap = products.dots[0][n / 4][n % 4] * products.scales[0][r] * factor * of_token(beta, i);
        const float query_overlap = products.dots[1][n / 4][n % 4] * products.scales[1][r] * factor;
        a[i][j] = j < i ? key_overlap : 0;
        chunk.overlaps[1][i][j] = j <= i ? to_tf32(query_overlap) : 0;
    }
    __syncwarp();
    if (!MAMBA2 && threadIdx.x < 16) {
        invert(a, chunk.overlaps[0]);
    }
}
