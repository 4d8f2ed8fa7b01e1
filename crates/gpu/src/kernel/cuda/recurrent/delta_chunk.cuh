// The chunked form of the gated delta rule. It takes 16 tokens at once, as matmuls in TF32, which cannot overflow:
//     Δ = (I + A)⁻¹ · β(V − E·K·S)      O = E·Q·S + (Q·Kᵀ ⊙ M)·Δ      S = E[last]·S + Kᵀ·M[last]·Δ
// M[i][j] is the decay from token j to token i, and E[i] that from before the chunk. A is β(K·Kᵀ ⊙ M) below the
// diagonal, and zero elsewhere. For Mamba-2, Δ is simply β·V, and skip·V is added to O.
//
// `delta_chunks.cu` works out all that does not depend on S, for all chunks at once. Then `delta_scan.cu` takes S
// through them. A span's last chunk is padded with tokens that repeat its last row, but have no decay and a β of 0.
// KEY_DIM is a multiple of 8, and VALUE_DIM one of 16.

#include "recurrent/delta_head.cuh"

// What the first kernel hands to the second, as [chunk][value head]. The scan reads keys and queries as they are, so
// the factors include their scales.
struct __align__(16) Chunk {
    // (I + A)⁻¹ and Q·Kᵀ ⊙ M, rounded to TF32. The rows are padded against bank conflicts.
    float overlaps[2][16][24];
    float betas[16];
    // E, for the keys and for the queries.
    float factors[2][16];
    // M[last], for the keys.
    float update_factors[16];
    // E by itself.
    float decays[16];
};

// Where one of a span's chunks is. A span that takes this form has at least 8 rows for each.
INLINE Chunk* find_chunk(const DeltaHead& head, const Span& span, u32 index) {
    return head.args.chunks + (span.first_row / 8 + index) * head.value_heads + head.value_head;
}

// Rounds to the 11 bits that TF32 keeps, by Veltkamp's splitting. `cvt` takes more instructions.
INLINE float to_tf32(float x) {
    return fmaf(x, -8192, __fmul_rn(x, 8193));
}

INLINE float2 to_tf32(float2 pair) {
    return {to_tf32(pair.x), to_tf32(pair.y)};
}

// The left operand of a matmul, of 16 × 8. It is laid out as an accumulator is, so that one result can feed the next.
struct Tf32Matrix {
    float entries[4];

    INLINE Tf32Matrix(const float (&x)[4]) : entries{to_tf32(x[0]), to_tf32(x[1]), to_tf32(x[2]), to_tf32(x[3])} {}
};

// Computes c += a · b, where `b` is 8 × 8 and is rounded already. To suit the layout of `a`, lane 4g + t gives rows 2t
// and 2t + 1 of column g of `b`.
INLINE void mma_tf32(float (&c)[4], const Tf32Matrix& a, float2 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(__float_as_uint(a.entries[0])), "r"(__float_as_uint(a.entries[2])), "r"(__float_as_uint(a.entries[1])),
          "r"(__float_as_uint(a.entries[3])), "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
}

// Loads columns 2t and 2t + 1 of a row's `tile` of 8 columns.
INLINE float2 load_pair(const float* row, int tile) {
    return *(const float2*)(row + 8 * tile + 2 * (threadIdx.x % 4));
}
