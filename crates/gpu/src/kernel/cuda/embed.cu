// Looks rows up in an embedding table, and dequantises them in f32.
//
// Grid: x runs over rows, and y over a row's groups of 32 columns, a thread for each.
// Constants: with F32_TABLE the table is plain f32, and otherwise it is a repacked matrix of `Layout0`.

#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "matmul/dequantize.cuh"

// A token with this bit is not an id, but the index of an output of the step before. It stands for what was sampled
// there.
constexpr u32 SAMPLED = 0x80000000;

#if !F32_TABLE
// Dequantises 32 columns of a row, which are half of one lane's fragment. R is 1 for the last 8 rows of a tile.
template <int R>
INLINE void dequantize_group(const Args& args, u32 row, u32 first_column, float (&x)[32]) {
    using L = Layout0;
    const Matrix<L> matrix(args.table, args.rows, args.cols);
    const RowHeader header = matrix.headers(row / 16)[row % 16];
    const float2 scaling = {header.scale, header.ladder_step};
    const WeightFragment<L> fragment(matrix.chunk(row / 16, first_column / 128),
                                     matrix.column_factors(first_column / 128), L::grid_table(), {scaling, scaling},
                                     row % 8 * 4 + first_column % 128 / 32);
    UNROLL
    for (int c = 0; c < 32; c++) {
        if constexpr (L::SCALES == SCALES_FLOATS) {
            x[c] = unpack_half(fragment.words[16 * R + c / 2], c % 2);
        } else {
            const float2 group = fragment.scale_and_minimum(R, c / 16, scaling);
            const u32 code = (fragment.code_pair(R, c / 2) >> c % 2 * 16 & 0xFFFF) >> fragment.code_shift(c / 2);
            if constexpr (L::FLOAT_CODES) {
                x[c] = unpack_half(fragment.float_pair(R, c / 2), c % 2) * group.x;
            } else {
                x[c] = fmaf(code - fragment.offset(R), group.x, group.y) * 0x1p-24f;
            }
            if (L::COLUMN_FACTORS) {
                x[c] *= unpack_half(fragment.column_factors[c / 2], c % 2);
            }
        }
        auto one_hot = [&](u32 column) { return column == first_column + c; };
        x[c] = fmaf(x[c], header.result_factor, matrix.dot_outliers(row, one_hot));
    }
}
#endif

KERNEL(THREADS, 1) {
    const u32 first_column = 32 * (blockIdx.y * THREADS + threadIdx.x);
    if (blockIdx.x >= count_of(args.batch, COUNT_OF_TOKENS) || first_column >= args.cols) {
        return;
    }
    const Row row = row_at(args.batch, blockIdx.x);
    const u32 token = row.token & SAMPLED ? args.sampled[row.token & ~SAMPLED] : row.token;
    // If the sampling failed, the token is NONE. The host discards this step once it learns of that.
    const u32 table_row = min(args.by_position ? row.position : token, args.rows - 1);
    float x[32];
#if F32_TABLE
    UNROLL
    for (int c = 0; c < 32; c++) {
        x[c] = first_column + c < args.cols ? ((const float*)args.table)[(u64)table_row * args.cols + first_column + c]
                                            : 0;
    }
#else
    if (table_row % 16 < 8) {
        dequantize_group<0>(args, table_row, first_column, x);
    } else {
        dequantize_group<1>(args, table_row, first_column, x);
    }
#endif

    pdl_wait_and_trigger(args.batch);
    float* out = args.out + (u64)blockIdx.x * args.cols + first_column;
    UNROLL
    for (int c = 0; c < 32; c++) {
        x[c] *= args.scale;
    }
    UNROLL
    for (int c = 0; c < 32; c++) {
        if (first_column + c >= args.cols) {
            break;
        }
        if (args.cols % 4 != 0) {
            out[c] = x[c];
        } else if (c % 4 == 0) {
            *(float4*)(out + c) = {x[c], x[c + 1], x[c + 2], x[c + 3]};
        }
    }
}
