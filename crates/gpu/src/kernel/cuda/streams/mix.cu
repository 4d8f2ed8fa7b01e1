// Sums `x · scale · gate` over the residual streams.
//
// Grid: x runs over rows, and y over columns, a thread for each.
// Order: the streams in turn.

#include "common/batch.cuh"
#include "common/pdl.cuh"

KERNEL(THREADS, 1) {
    const u64 row = blockIdx.x;
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    const bool is_idle = row >= count_of(args.batch, args.count_index) || column >= args.width;
    pdl_wait_and_trigger(args.batch);
    if (is_idle) {
        return;
    }
    float sum = 0;
    UNROLL_BY(4)
    for (u32 stream = 0; stream < args.streams; stream++) {
        const u64 index = (row * args.streams + stream) * args.width + column;
        sum = fmaf(args.x[index] * args.scales[stream], args.gates ? args.gates[index] : 1, sum);
    }
    args.out[row * args.width + column] = sum;
}
