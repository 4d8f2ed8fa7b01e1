// The cosine and sine of each rotated pair at each row's position. Grid: a block a row.

struct Args { Frame frame; const float* frequencies; float2* turns; u32 half; float magnitude; };

KERNEL(THREADS, 1) {
    await_inputs(a.frame);
    if (blockIdx.x >= a.frame.count(0)) return;
    for (u32 i = threadIdx.x; i < a.half; i += THREADS) {
        float sine, cosine;
        sincosf(a.frame.row(blockIdx.x).position * a.frequencies[i], &sine, &cosine);
        a.turns[blockIdx.x * a.half + i] = {cosine * a.magnitude, sine * a.magnitude};
    }
}
