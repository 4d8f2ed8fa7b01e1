// Reductions over the lanes of a warp, the threads of a block, and the blocks of a grid.

#include "common/prelude.cuh"

// Sums over each WIDTH neighbouring lanes, all of which get the result. Whole warps must call this.
template <int WIDTH = 32, class T>
INLINE T warp_reduce_sum(T x) {
    UNROLL
    for (int offset = WIDTH / 2; offset > 0; offset /= 2) {
        x += __shfl_xor_sync(FULL_WARP, x, offset);
    }
    return x;
}

template <int WIDTH = 32, class T>
INLINE T warp_reduce_max(T x) {
#if SM_ARCH >= 80
    // For u32 there is one instruction.
    if constexpr (WIDTH == 32 && sizeof(T) == 4 && T(-1) > 0) {
        return __reduce_max_sync(FULL_WARP, x);
    }
#endif
    UNROLL
    for (int offset = WIDTH / 2; offset > 0; offset /= 2) {
        x = max(x, __shfl_xor_sync(FULL_WARP, x, offset));
    }
    return x;
}

// Sums over each WIDTH neighbouring threads, which is a power of two. The whole block must call this. Each such team
// passes its own 32 words of shared memory as `scratch`, and must not use them again before another barrier.
template <int WIDTH>
INLINE float block_reduce_sum(float x, float* scratch) {
    x = warp_reduce_sum(x);
    if (threadIdx.x % 32 == 0) {
        scratch[threadIdx.x % WIDTH / 32] = x;
    }
    __syncthreads();
    return warp_reduce_sum<WIDTH / 32>(scratch[threadIdx.x % (WIDTH / 32)]);
}

// WIDTH is the size of the block, and `scratch` is as for `block_reduce_sum`.
template <int WIDTH, class T>
INLINE T block_reduce_max(T x, T* scratch) {
    x = warp_reduce_max(x);
    if (threadIdx.x % 32 == 0) {
        scratch[threadIdx.x / 32] = x;
    }
    __syncthreads();
    return warp_reduce_max(scratch[threadIdx.x % (WIDTH / 32)]);
}

// Returns true in the last of `block_count` blocks to get here, which then sees what the others wrote. The counter must
// start at 0, and is left at 0 for the next launch.
INLINE bool is_last_block(u32* counter, u32 block_count) {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(counter, block_count - 1) == block_count - 1;
        __threadfence();
    }
    return __syncthreads_or(is_last);
}
