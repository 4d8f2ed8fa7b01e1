// RoPE by itself, for a value that is not only the queries or the keys of one attention.
// Grid: x runs over rows and y over columns. A thread makes one number.

KERNEL(THREADS, 1) {
    const u64 row = blockIdx.x;
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    const u32 row_count = count_of(a.batch, COUNT_OF_TOKENS);
    await_inputs(a.batch);
    if (row >= row_count || column >= a.width) return;
    const u64 index = row * a.width + column;
    const u32 dimension = column % a.head_dim;
    float result = a.x[index];
    if (dimension < 2 * a.pairs) {
        const float2 cos_sin = a.cos_sin[row * a.pairs + dimension % a.pairs];
        const float partner = dimension < a.pairs ? -a.x[index + a.pairs] : a.x[index - a.pairs];
        result = fmaf(partner, cos_sin.y, result * cos_sin.x);
    }
    a.out[index] = result;
}
