// Only reads memory, to time the bus. Grid: a block for each 128 · THREADS bytes.

KERNEL(THREADS, 1) {
    uint4* own = a.memory + (u64)blockIdx.x * 8 * THREADS + threadIdx.x;
    u32 bits = 0;
    UNROLL for (int i = 0; i < 8; i++) {
        const uint4 x = __ldcs(own + i * THREADS);
        bits |= x.x | x.y | x.z | x.w;
    }
    // The memory is zero, so this never happens; but the compiler must keep the loads.
    if (bits) own->x = bits;
}
