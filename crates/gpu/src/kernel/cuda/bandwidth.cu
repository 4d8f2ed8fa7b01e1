// Only reads memory, so that the host can measure the memory bandwidth.
//
// Grid: a block for each 128 · THREADS bytes.

#include "common/prelude.cuh"

constexpr int LOADS_PER_THREAD = 8;

KERNEL(THREADS, 1) {
    uint4* first = args.memory + (u64)blockIdx.x * LOADS_PER_THREAD * THREADS + threadIdx.x;
    u32 bits = 0;
    UNROLL
    for (int i = 0; i < LOADS_PER_THREAD; i++) {
        const uint4 x = __ldcs(first + i * THREADS);
        bits |= x.x | x.y | x.z | x.w;
    }
    // The memory is zero, so this never happens; but the compiler must keep the loads.
    if (bits) {
        first->x = bits;
    }
}
