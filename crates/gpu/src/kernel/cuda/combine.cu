// The weighted sum of each token's routed rows, in the order of choice. Grid: x runs over rows, y over columns.

KERNEL(THREADS, 1) {
    const u64 row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x, count = count_of(a.batch, a.count_index);
    await_inputs(a.batch);
    if (row >= count || column >= a.width) return;
    const float plus = a.plus ? a.plus[row * a.width + column] : 0;
    float sum = 0;
    _Pragma("unroll 8") for (u32 k = 0; k < a.top_k; k++) sum = fmaf(a.route[(2 * row + 1) * a.top_k + k], a.x[(row * a.top_k + k) * a.width + column], sum);
    a.out[row * a.width + column] = sum + plus;
}
