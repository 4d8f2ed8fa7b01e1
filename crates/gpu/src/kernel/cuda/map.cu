// `activation(norm(x)) · times + plus`; also gathers the outputs' rows, or recalled ones.
// Grid: x runs over rows, y over a row's runs.

KERNEL(THREADS, 1) {
    const bool idle = blockIdx.x >= count_of(a.batch, a.count_index) * a.choices;
    const u32 row = blockIdx.x, first = blockIdx.y * a.run;
    u32 from = a.gather == GATHER_OUTPUTS && !idle ? a.batch.outputs[row] : row;
    if (a.gather == GATHER_MTP_HIDDEN && !idle) {
        const Span& span = a.batch.spans[row_at(a.batch, row).span];
        from += span.mtp_hidden_row - span.first_row;
    }
    if (a.norm.weight && 32 * threadIdx.x < a.run) prefetch(a.norm.weight + 32 * threadIdx.x);
    await_inputs(a.batch);
    if (idle) return;
    const float* x = a.x + (u64)from * a.width + first;
    const u32 run = min(a.run, a.width - first);
    float mean = 0, factor = 1;
    if (a.norm.kind == LAYER) {
        for (u32 i = threadIdx.x; i < run; i += THREADS) mean += x[i];
        mean = block_sum<THREADS>(mean, (float*)shared) / run;
    }
    if (a.norm.kind != NO_NORM) {
        float squares = 0;
        _Pragma("unroll 4") for (u32 i = threadIdx.x; i < run; i += THREADS) squares = fmaf(x[i] - mean, x[i] - mean, squares);
        factor = rsqrtf(block_sum<THREADS>(squares, (float*)shared + 32) / run + a.norm.epsilon);
    }
    for (u32 i = threadIdx.x; i < run; i += THREADS) {
        const u64 at = (u64)row * a.width + first + i;
        const float normed = a.norm.kind == NO_NORM ? x[i] : fmaf((x[i] - mean) * factor, a.norm.weight[i], a.norm.bias ? a.norm.bias[i] : 0);
        a.out[at] = fmaf(activate(a.activation, normed), a.times ? a.times[a.times_width == 1 ? row : at] : 1, a.plus ? a.plus[at] : 0);
    }
}
