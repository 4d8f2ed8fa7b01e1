// For each residual stream, the sigmoid of the signed square root of `x · gates / sqrt(width)`.
//
// Grid: x runs over rows, and y over streams.
// Order: a thread sums its columns in turn, then the lanes are added, and then the warps.

#include "common/activation.cuh"
#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"

constexpr float LEAST_MAGNITUDE = 1e-6f;

KERNEL(THREADS, 1) {
    const bool is_idle = blockIdx.x >= count_of(args.batch, args.count_index);
    pdl_wait_and_trigger(args.batch);
    if (is_idle) {
        return;
    }
    const u64 index = (u64)blockIdx.x * args.streams + blockIdx.y;
    float dot = 0;
    UNROLL_BY(8)
    for (u32 column = threadIdx.x; column < args.width; column += THREADS) {
        dot = fmaf(args.x[index * args.width + column], args.gates[index * args.width + column], dot);
    }
    const float score = block_reduce_sum<THREADS>(dot, (float*)shared) * rsqrtf((float)args.width);
    // A score of 0 or NaN stays as it is.
    const float root = sqrtf(fmaxf(fabsf(score), LEAST_MAGNITUDE));
    if (threadIdx.x == 0) {
        args.out[index] = times_sigmoid(1.0f, score > 0 ? root : score < 0 ? -root : score);
    }
}
