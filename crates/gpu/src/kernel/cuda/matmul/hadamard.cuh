// Takes a row that lies in a block's registers to a Hadamard basis: sign flips, and then the Walsh-Hadamard transform
// of each HADAMARD_LEN columns. With it, `gemv.cu` and `prepare.cu` need no launch of `transform.cu` before them.
//
// The transform is a butterfly for each bit of the column's index, in any order. So it does not matter which of those
// bits choose a lane and which a register, if each warp has consecutive columns and all warps have them alike.

#include "common/prelude.cuh"

// The word that has a bit for each of the 32 columns around this one, which is set where the sign is flipped.
INLINE u32 load_signs(const u32* signs, u32 column, u32 width) {
    return column < width ? signs[column / 32] : 0;
}

// Flips the signs of four neighbouring columns, and multiplies them by `scale`.
INLINE void flip_and_scale(float (&x)[4], u32 signs, u32 first_column, float scale) {
    UNROLL
    for (int c = 0; c < 4; c++) {
        x[c] *= signs >> first_column % 32 & 1 << c ? -scale : scale;
    }
}

// The transform, not normalised, of the columns of one warp. Each thread has so many VECTORS of four.
template <int VECTORS>
INLINE void hadamard_within_warp(float (*x)[4]) {
    UNROLL
    for (int distance = 1; distance < 4 * VECTORS; distance *= 2) {
        UNROLL
        for (int pair = 0; pair < 2 * VECTORS; pair++) {
            const int i = pair / distance * distance + pair;
            float& first = x[i / 4][i % 4];
            float& second = x[(i + distance) / 4][(i + distance) % 4];
            const float difference = first - second;
            first += second;
            second = difference;
        }
    }
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
        const float own_sign = threadIdx.x & distance ? -1 : 1;
        UNROLL
        for (int i = 0; i < 4 * VECTORS; i++) {
            float& value = x[i / 4][i % 4];
            value = fmaf(value, own_sign, __shfl_xor_sync(FULL_WARP, value, distance));
        }
    }
}

// The same for each LEN columns among those of the block, all of whose threads must call this. `exchange` is shared
// memory for all their vectors.
template <int LEN, int VECTORS>
INLINE void hadamard(float (*x)[4], float4* exchange) {
    constexpr u32 SHARING_WARPS = LEN / (128 * VECTORS);
    static_assert(SHARING_WARPS > 0 && THREADS / 32 % SHARING_WARPS == 0, "a Hadamard block must be whole warps");
    hadamard_within_warp<VECTORS>(x);
    if (SHARING_WARPS == 1) {
        return;
    }

    // Other warps may still be reading what the last call left.
    __syncthreads();
    UNROLL
    for (int i = 0; i < VECTORS; i++) {
        exchange[i * THREADS + threadIdx.x] = {x[i][0], x[i][1], x[i][2], x[i][3]};
    }
    __syncthreads();
    // The entry in row i and column j of a Hadamard matrix is −1 where i and j have an odd number of bits in common.
    const u32 own = threadIdx.x / 32 % SHARING_WARPS;
    auto sign_of = [&](u32 warp) { return __popc(own & warp) % 2 ? -1.0f : 1.0f; };
    UNROLL
    for (int i = 0; i < 4 * VECTORS; i++) {
        x[i / 4][i % 4] *= sign_of(own);
    }
    // Unrolled, this loop would hold all its loads in registers at once, and so halve the blocks that fit an SM.
    UNROLL_BY(1)
    for (u32 distance = 1; distance < SHARING_WARPS; distance++) {
        const float sign = sign_of(own ^ distance);
        UNROLL
        for (int i = 0; i < VECTORS; i++) {
            const float4 other = exchange[i * THREADS + (threadIdx.x ^ 32 * distance)];
            x[i][0] = fmaf(sign, other.x, x[i][0]);
            x[i][1] = fmaf(sign, other.y, x[i][1]);
            x[i][2] = fmaf(sign, other.z, x[i][2]);
            x[i][3] = fmaf(sign, other.w, x[i][3]);
        }
    }
}
