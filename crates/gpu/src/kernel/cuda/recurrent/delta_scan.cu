// Takes the state of each long span through its chunks, by the chunked delta rule of `delta_chunk.cuh`. It writes the
// results before any norm and gate.
//
// Grid: x runs over value heads, y over spans, and z over a head's value dimensions. KEY_WARPS warps have the same 16
// of those, and share out the key dimensions. Order: the chunks in turn. A warp sums its key dimensions in turn, and
// then the warps are added in turn. Constants: KEY_DIM, VALUE_DIM and MAMBA2 are as in `delta.cu`. The cp.async
// pipeline has STAGES chunks, at least 2.

#include "common/batch.cuh"
#include "common/cp_async.cuh"
#include "common/pdl.cuh"
#include "recurrent/delta_chunk.cuh"

constexpr int VALUE_WARPS = THREADS / 32 / KEY_WARPS;
constexpr int BLOCK_VALUE_DIMS = 16 * VALUE_WARPS;
constexpr int WARP_KEY_TILES = KEY_TILES / KEY_WARPS;

INLINE u32 value_warp() {
    return threadIdx.x / 32 % VALUE_WARPS;
}

INLINE u32 key_warp() {
    return threadIdx.x / 32 / VALUE_WARPS;
}

// The block starts copying a vector of DIMS numbers for each of a chunk's tokens. `source(token)` gives its address.
template <int DIMS, int STRIDE, class F>
INLINE void fetch_vectors(float (&vectors)[16][STRIDE], F source) {
    // So many threads share a token.
    constexpr int COPIERS = THREADS / 16;
    const u32 token = threadIdx.x / COPIERS;
    const u32 copier = threadIdx.x % COPIERS;
    cp_async_bytes<4 * DIMS, COPIERS>(shared_address(vectors[token]) + 16 * copier,
                                      (const u8*)source(token) + 16 * copier, copier);
}

// One stage of the pipeline. The rows are padded against bank conflicts.
struct Inputs {
    float keys_and_queries[2][16][KEY_DIM + 8];
    float values[16][BLOCK_VALUE_DIMS + 4];
    Chunk chunk;

    INLINE void fetch(const DeltaHead& head, u32 first_row, u32 last_row, const Chunk* source) {
        auto row = [&](u32 token) { return min(first_row + token, last_row); };
        UNROLL
        for (int is_query = 0; is_query < 2; is_query++) {
            fetch_vectors<KEY_DIM>(keys_and_queries[is_query],
                                   [&](u32 token) { return head.key_or_query(row(token), is_query); });
        }
        fetch_vectors<BLOCK_VALUE_DIMS>(
            values, [&](u32 token) { return head.value(row(token)) + blockIdx.z * BLOCK_VALUE_DIMS; });
        cp_async_by_block<sizeof(Chunk)>(&chunk, source, sizeof(Chunk));
    }
};

// The key warps' shares of a `TokenMatrix`.
using Shares = float4[KEY_WARPS][2][32 * VALUE_WARPS];

struct Shared {
    Inputs stages[STAGES];
    // Those of K·S, and those of Q·S.
    Shares shares[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must allot all of the shared memory");

// A chunk's numbers for a warp's 16 value dimensions. They are transposed, as dimensions by tokens, and so take two
// accumulators. `i` counts a lane's eight entries.
struct TokenMatrix {
    float halves[2][4] = {};

    INLINE float& operator[](int i) {
        return halves[i / 4][i % 4];
    }

    INLINE static u32 token(int i) {
        return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    }

    // This counts from the block's first.
    INLINE static u32 dimension(int i) {
        return 16 * value_warp() + threadIdx.x % 32 / 4 + i % 4 / 2 * 8;
    }

    INLINE void store_share(Shares& shares) const {
        UNROLL
        for (int n = 0; n < 2; n++) {
            shares[key_warp()][n][threadIdx.x % (32 * VALUE_WARPS)] = {halves[n][0], halves[n][1], halves[n][2],
                                                                       halves[n][3]};
        }
    }

    INLINE static TokenMatrix sum_of(const Shares& shares) {
        TokenMatrix sum;
        UNROLL
        for (int i = 0; i < 2 * KEY_WARPS; i++) {
            const float4 share = shares[i / 2][i % 2][threadIdx.x % (32 * VALUE_WARPS)];
            sum.halves[i % 2][0] += share.x;
            sum.halves[i % 2][1] += share.y;
            sum.halves[i % 2][2] += share.z;
            sum.halves[i % 2][3] += share.w;
        }
        return sum;
    }

    // Adds `overlap · x`. An overlap is lower triangular, so a quarter of it is skipped.
    INLINE void add_product(const float (&overlap)[16][24], const TokenMatrix& x) {
        UNROLL
        for (int n = 0; n < 2; n++) {
            UNROLL
            for (int k = 0; k <= n; k++) {
                mma_tf32(halves[n], x.halves[k], load_pair(overlap[8 * n + threadIdx.x % 32 / 4], k));
            }
        }
    }
};

using WarpState = float[WARP_KEY_TILES][4];

// This warp's share of K·S, or of Q·S.
INLINE TokenMatrix times_state(const float (&vectors)[16][KEY_DIM + 8], const WarpState& state) {
    TokenMatrix product;
    UNROLL
    for (int k = 0; k < WARP_KEY_TILES; k++) {
        UNROLL
        for (int n = 0; n < 2; n++) {
            const float2 pair = load_pair(vectors[8 * n + threadIdx.x % 32 / 4], key_warp() * WARP_KEY_TILES + k);
            mma_tf32(product.halves[n], state[k], to_tf32(pair));
        }
    }
    return product;
}

// Δ, from the shares of K·S.
INLINE TokenMatrix find_deltas(const Inputs& inputs, const Shares& shares) {
    TokenMatrix errors = MAMBA2 ? TokenMatrix() : TokenMatrix::sum_of(shares);
    UNROLL
    for (int i = 0; i < 8; i++) {
        const u32 token = TokenMatrix::token(i);
        const float predicted = MAMBA2 ? 0 : inputs.chunk.factors[0][token] * errors[i];
        errors[i] = inputs.chunk.betas[token] * (inputs.values[token][TokenMatrix::dimension(i)] - predicted);
    }
    if (MAMBA2) {
        return errors;
    }
    TokenMatrix deltas;
    deltas.add_product(inputs.chunk.overlaps[0], errors);
    return deltas;
}

// O, from the shares of Q·S.
INLINE TokenMatrix find_results(const Inputs& inputs, const Shares& shares, const TokenMatrix& deltas, float skip) {
    TokenMatrix results = TokenMatrix::sum_of(shares);
    UNROLL
    for (int i = 0; i < 8; i++) {
        const u32 token = TokenMatrix::token(i);
        results[i] *= inputs.chunk.factors[1][token];
        if (MAMBA2) {
            results[i] = fmaf(skip, inputs.values[token][TokenMatrix::dimension(i)], results[i]);
        }
    }
    results.add_product(inputs.chunk.overlaps[1], deltas);
    return results;
}

INLINE void update_state(WarpState& state, const Inputs& inputs, TokenMatrix deltas) {
    UNROLL
    for (int i = 0; i < 8; i++) {
        deltas[i] *= inputs.chunk.update_factors[TokenMatrix::token(i)];
    }
    UNROLL
    for (int n = 0; n < WARP_KEY_TILES; n++) {
        UNROLL
        for (int c = 0; c < 4; c++) {
            state[n][c] *= inputs.chunk.decays[15];
        }
        const u32 dimension = 8 * (key_warp() * WARP_KEY_TILES + n) + threadIdx.x % 32 / 4;
        UNROLL
        for (int k = 0; k < 2; k++) {
            const u32 token = 8 * k + threadIdx.x % 4 * 2;
            const float2 keys = {inputs.keys_and_queries[0][token][dimension],
                                 inputs.keys_and_queries[0][token + 1][dimension]};
            mma_tf32(state[n], deltas.halves[k], to_tf32(keys));
        }
    }
}

KERNEL(THREADS, 1) {
    if (blockIdx.y >= count_of(args.batch, COUNT_OF_SPANS)) {
        return;
    }
    const Span span = args.batch.spans[blockIdx.y];
    if (span.row_count < MIN_CHUNKED_ROWS) {
        return pdl_wait_and_trigger(args.batch);
    }
    const DeltaHead head(args);
    const u32 state_thread = (blockIdx.z * VALUE_WARPS + value_warp()) * 32 + threadIdx.x % 32;
    const StatePlace<WARP_KEY_TILES> place(head, key_warp() * WARP_KEY_TILES, state_thread);
    WarpState state;
    place.load(state, span);
    pdl_wait_and_trigger(args.batch);

    Shared& memory = *(Shared*)shared;
    const u32 last_row = span.first_row + span.row_count - 1;
    const u32 chunk_count = div_ceil(span.row_count, 16);
    auto fetch = [&](u32 chunk) {
        if (chunk < chunk_count) {
            memory.stages[chunk % STAGES].fetch(head, span.first_row + 16 * chunk, last_row,
                                                find_chunk(head, span, chunk));
        }
        cp_async_commit();
    };
    for (int chunk = 0; chunk < STAGES - 1; chunk++) {
        fetch(chunk);
    }
    for (u32 chunk = 0; chunk < chunk_count; chunk++) {
        const Inputs& inputs = memory.stages[chunk % STAGES];
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        UNROLL
        for (int is_query = MAMBA2; is_query < 2; is_query++) {
            times_state(inputs.keys_and_queries[is_query], state).store_share(memory.shares[is_query]);
        }
        fetch(chunk + STAGES - 1);
        __syncthreads();

        const TokenMatrix deltas = find_deltas(inputs, memory.shares[0]);
        update_state(state, inputs, deltas);
        if (key_warp() == 0) {
            TokenMatrix results = find_results(inputs, memory.shares[1], deltas, head.skip);
            const u32 first_row = span.first_row + 16 * chunk;
            float* out = args.out + head.output_index(first_row) + blockIdx.z * BLOCK_VALUE_DIMS;
            UNROLL
            for (int i = 0; i < 8; i++) {
                if (first_row + TokenMatrix::token(i) <= last_row) {
                    out[TokenMatrix::token(i) * head.value_heads * VALUE_DIM + TokenMatrix::dimension(i)] = results[i];
                }
            }
        }
    }
    place.store(state, span.state);
}
