// RoPE by itself, for a value that is not only the queries or the keys of one attention. Dimension i of a head rotates
// with dimension i + `pairs`, as in GPT-NeoX.
//
// Grid: x runs over rows, and y over columns, a thread for each.

#include "common/batch.cuh"
#include "common/pdl.cuh"

KERNEL(THREADS, 1) {
    const u64 row = blockIdx.x;
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    const u32 row_count = count_of(args.batch, COUNT_OF_TOKENS);
    pdl_wait_and_trigger(args.batch);
    if (row >= row_count || column >= args.width) {
        return;
    }
    const u64 index = row * args.width + column;
    const u32 dimension = column % args.head_dim;
    float result = args.x[index];
    if (dimension < 2 * args.pairs) {
        const float2 cos_sin = args.cos_sin[row * args.pairs + dimension % args.pairs];
        const float partner = dimension < args.pairs ? -args.x[index + args.pairs] : args.x[index - args.pairs];
        result = fmaf(partner, cos_sin.y, result * cos_sin.x);
    }
    args.out[index] = result;
}
