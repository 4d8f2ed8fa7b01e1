// The cosine and sine of each rotated pair at each row's position. Grid: a block a row.

KERNEL(THREADS, 1) {
    await_inputs(a.batch);
    if (blockIdx.x >= count_of(a.batch, COUNT_OF_TOKENS)) return;
    for (u32 i = threadIdx.x; i < a.pairs; i += THREADS) {
        float sine, cosine;
        sincosf(row_at(a.batch, blockIdx.x).position * a.frequencies[i], &sine, &cosine);
        a.cos_sin[blockIdx.x * a.pairs + i] = {cosine * a.magnitude, sine * a.magnitude};
    }
}
