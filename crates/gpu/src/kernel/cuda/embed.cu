// Looks rows up in a table, decoding in f32. Grid: x runs over rows, y over a row's groups of 32 columns, a thread each.

// A token with this bit is the one picked for that output of the step before.
constexpr u32 PICKED = 0x80000000;

#if !PLAIN
template <int R> INLINE void decode(const Args& a, u32 row, u32 first, float (&x)[32]) {
    using L = Layout0;
    const Matrix<L> matrix(a.table, a.rows, a.cols);
    const Header header = matrix.headers(row / 16)[row % 16];
    const Chunk<L> chunk(matrix.chunk(row / 16, first / 128), matrix.factors(first / 128), row % 8 * 4 + first % 128 / 32);
    UNROLL for (int c = 0; c < 32; c++) {
        if constexpr (L::SCALES == FLOATS) {
            x[c] = unpack(chunk.words[16 * R + c / 2], c % 2);
        } else {
            const float2 s = chunk.scale(R, c / 16, {header.a, header.b});
            x[c] = fmaf(((chunk.codes(R, c / 2) >> c % 2 * 16 & 0xFFFF) >> chunk.place(c / 2)) - L::OFFSET, s.x, s.y) * 0x1p-24f;
            if (L::COLUMN_FACTORS) x[c] *= unpack(chunk.factors[c / 2], c % 2);
        }
        x[c] = fmaf(x[c], header.factor, matrix.outliers(row, [&](u32 column) { return column == first + c; }));
    }
}
#endif

KERNEL(THREADS, 1) {
    const u32 first = 32 * (blockIdx.y * THREADS + threadIdx.x);
    if (blockIdx.x >= count_of(a.batch, COUNT_OF_TOKENS) || first >= a.cols) return;
    const Row row = row_at(a.batch, blockIdx.x);
    const u32 token = row.token & PICKED ? a.sampled[row.token & ~PICKED] : row.token;
    // A failed pick is no token. The host discards this step once it learns of that.
    const u32 entry = min(a.by_position ? row.position : token, a.rows - 1);
    float x[32];
#if PLAIN
    UNROLL for (int c = 0; c < 32; c++) x[c] = first + c < a.cols ? ((const float*)a.table)[(u64)entry * a.cols + first + c] : 0;
#else
    if (entry % 16 < 8) decode<0>(a, entry, first, x); else decode<1>(a, entry, first, x);
#endif
    await_inputs(a.batch);
    float* out = a.out + (u64)blockIdx.x * a.cols + first;
    UNROLL for (int c = 0; c < 32; c++) x[c] *= a.scale;
    UNROLL for (int c = 0; c < 32; c++) {
        if (first + c >= a.cols) break;
        if (a.cols % 4 != 0) out[c] = x[c];
        else if (c % 4 == 0) *(float4*)(out + c) = {x[c], x[c + 1], x[c + 2], x[c + 3]};
    }
}
