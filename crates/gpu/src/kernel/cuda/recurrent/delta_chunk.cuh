// The chunked form of the gated delta rule. It takes 16 tokens at once, as matmuls in TF32, which cannot overflow:
//     Δ = (I + A)⁻¹ · β(V − E·K·S)      O = E·Q·S + (Q·Kᵀ ⊙ M)·Δ      S = E[last]·S + Kᵀ·M[last]·Δ
// M[i][j] is the decay from token j to token i, and E[i] that from before the chunk. A is β(K·Kᵀ ⊙ M) below the
// diagonal, and zero elsewhere. SM 7.5 lacks TF32, and must not even compile this.
// For Mamba-2, Δ is simply β·V, and skip·V is added to O.

#include "recurrent/delta_state.cuh"

#if CHUNKED
// The bits of an f32 that TF32 keeps.
constexpr u32 TF32_MASK = 0xFFFFE000;

INLINE u32 to_tf32(float x) {
    u32 rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
    return rounded;
}

// Computes c += a · b, where `a` is 16 × 8 and `b` is 8 × 8. `a` is laid out as an accumulator is, so that one result
// can feed the next matmul. To suit that, lane 4g + t gives rows 2t and 2t + 1 of column g of `b`.
INLINE void mma_tf32(float (&c)[4], const float (&a)[4], float2 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(to_tf32(a[0])), "r"(to_tf32(a[2])), "r"(to_tf32(a[1])), "r"(to_tf32(a[3])), "r"(to_tf32(b.x)),
          "r"(to_tf32(b.y)));
}

// Loads columns 2t and 2t + 1 of a row's `tile` of 8 columns.
INLINE float2 load_pair(const float* row, int tile, u32 t) {
    return *(const float2*)(row + 8 * tile + 2 * t);
}

// Writes A and Q·Kᵀ ⊙ M to `overlaps`. Each half of each matrix is a task for one warp.
INLINE void compute_overlaps(Shared& memory, u32 warp, u32 g, u32 t) {
    // Mamba-2 needs no A.
    for (u32 task = warp + (MAMBA2 ? 2 : 0); task < 4; task += WARPS) {
        const u32 of_queries = task / 2;
        const u32 half = task % 2;
        // Nearly orthogonal vectors cancel, and the norm magnifies what is left. So what TF32 misses is added back.
        auto residue = [](float x) { return x - __uint_as_float(to_tf32(x) & TF32_MASK); };
        float dots[4] = {};
        float corrections[2][4] = {};
        UNROLL
        for (int k = 0; k < KEY_TILES; k++) {
            const float2 upper = load_pair(memory.keys_and_queries[16 * of_queries + g], k, t);
            const float2 lower = load_pair(memory.keys_and_queries[16 * of_queries + g + 8], k, t);
            const float2 key = load_pair(memory.keys_and_queries[8 * half + g], k, t);
            mma_tf32(dots, {upper.x, upper.y, lower.x, lower.y}, key);
            mma_tf32(corrections[0], {residue(upper.x), residue(upper.y), residue(lower.x), residue(lower.y)}, key);
            mma_tf32(corrections[1], {upper.x, upper.y, lower.x, lower.y}, {residue(key.x), residue(key.y)});
        }
        const float* log_decays = memory.cumulative_log_decays;
        UNROLL
        for (int c = 0; c < 4; c++) {
            const u32 i = g + c / 2 * 8;
            const u32 j = 8 * half + 2 * t + c % 2;
            const float beta = of_queries ? 1 : memory.betas[i];
            // The queries' matrix includes its diagonal.
            memory.overlaps[of_queries][i][j] = j < i + of_queries ? (dots[c] + corrections[0][c] + corrections[1][c])
                                                                         * beta * __expf(log_decays[i] - log_decays[j])
                                                                   : 0;
        }
    }
}

// One warp replaces A by (I + A)⁻¹. Each lane solves for one column, by forward substitution.
INLINE void invert_overlaps(Shared& memory) {
    float column[16];
    UNROLL
    for (int i = 0; i < 16; i++) {
        column[i] = i == threadIdx.x % 16;
        UNROLL
        for (int j = 0; j < i; j++) {
            column[i] = fmaf(-memory.overlaps[0][i][j], column[j], column[i]);
        }
    }
    __syncwarp();
    UNROLL
    for (int i = 0; i < 16; i++) {
        if (threadIdx.x % 32 < 16) {
            memory.overlaps[0][i][threadIdx.x % 16] = column[i];
        }
    }
}

// Takes a whole chunk. The whole block must call this.
INLINE void chunked_step(Shared& memory, State& state, float skip) {
    const u32 warp = threadIdx.x / 32;
    const u32 g = threadIdx.x % 32 / 4;
    const u32 t = threadIdx.x % 4;
    compute_overlaps(memory, warp, g, t);
    __syncthreads();
    if (!MAMBA2 && warp == WARPS - 1) {
        invert_overlaps(memory);
    }

    // All that follows is transposed, as value dimensions by tokens, so a matrix takes two accumulators. `i` counts a
    // lane's eight entries of one. `products` starts as K·S and Q·S, and becomes β(V − E·K·S) and O.
    float products[4][4] = {};
    float deltas[2][4] = {};
    UNROLL
    for (int k = 0; k < KEY_TILES; k++) {
        UNROLL
        for (int n = MAMBA2 ? 2 : 0; n < 4; n++) {
            mma_tf32(products[n], state[k], load_pair(memory.keys_and_queries[8 * n + g], k, t));
        }
    }
    auto token = [&](int i) { return i / 4 * 8 + 2 * t + i % 2; };
    auto value = [&](int i) -> float& { return memory.values[token(i)][16 * warp + g + i % 4 / 2 * 8]; };
    UNROLL
    for (int i = 0; i < 8; i++) {
        const float decay = __expf(memory.cumulative_log_decays[token(i)]);
        if (MAMBA2) {
            deltas[i / 4][i % 4] = memory.betas[token(i)] * value(i);
        } else {
            products[i / 4][i % 4] = memory.betas[token(i)] * (value(i) - decay * products[i / 4][i % 4]);
        }
        products[2 + i / 4][i % 4] *= decay;
    }
    __syncthreads();

    // These give Δ and then O. Both overlaps are lower triangular, so a quarter of each is skipped.
    UNROLL
    for (int n = 0; n < 2 && !MAMBA2; n++) {
        UNROLL
        for (int k = 0; k <= n; k++) {
            mma_tf32(deltas[n], products[k], load_pair(memory.overlaps[0][8 * n + g], k, t));
        }
    }
    UNROLL
    for (int n = 0; n < 2; n++) {
        UNROLL
        for (int k = 0; k <= n; k++) {
            mma_tf32(products[2 + n], deltas[k], load_pair(memory.overlaps[1][8 * n + g], k, t));
        }
    }
    UNROLL
    for (int i = 0; i < 8; i++) {
        value(i) = MAMBA2 ? fmaf(skip, value(i), products[2 + i / 4][i % 4]) : products[2 + i / 4][i % 4];
        deltas[i / 4][i % 4] *= __expf(memory.cumulative_log_decays[15] - memory.cumulative_log_decays[token(i)]);
    }

    const float chunk_decay = expf(memory.cumulative_log_decays[15]);
    UNROLL
    for (int n = 0; n < KEY_TILES; n++) {
        UNROLL
        for (int c = 0; c < 4; c++) {
            state[n][c] *= chunk_decay;
        }
        UNROLL
        for (int k = 0; k < 2; k++) {
            const float2 keys = {memory.keys_and_queries[8 * k + 2 * t][8 * n + g],
                                 memory.keys_and_queries[8 * k + 2 * t + 1][8 * n + g]};
            mma_tf32(state[n], deltas[k], keys);
        }
    }
}
#endif
