// Computes `x · scale · gate + plus` for each residual stream of STREAM_COLS numbers, and the RMSNorm of that.
//
// Grid: x runs over rows, and y over streams.
// Order: a thread sums its columns in turn, then the lanes are added, and then the warps.

#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"

constexpr int THREAD_COLUMNS = div_ceil(STREAM_COLS, THREADS);

KERNEL(THREADS, 1) {
    const u64 row = blockIdx.x;
    const u32 stream = blockIdx.y;
    const bool is_idle = row >= count_of(args.batch, args.count_index);
    auto column_of = [&](int i) { return threadIdx.x + i * THREADS; };
    float weights[THREAD_COLUMNS];
    UNROLL
    for (int i = 0; i < THREAD_COLUMNS; i++) {
        weights[i] =
            args.normed && column_of(i) < STREAM_COLS ? args.norm.weight[stream * STREAM_COLS + column_of(i)] : 0;
    }
    const float scale = args.x ? args.scales[stream] : 0;
    pdl_wait_and_trigger(args.batch);
    if (is_idle) {
        return;
    }

    const u64 start = (row * args.streams + stream) * STREAM_COLS;
    // The loads come before all else, so that they are in flight together.
    float x[THREAD_COLUMNS];
    float results[THREAD_COLUMNS];
    UNROLL
    for (int i = 0; i < THREAD_COLUMNS; i++) {
        x[i] = args.x && column_of(i) < STREAM_COLS ? args.x[row * STREAM_COLS + column_of(i)] : 0;
        results[i] = args.plus && column_of(i) < STREAM_COLS ? args.plus[start + column_of(i)] : 0;
    }
    const float factor = args.gates ? scale * args.gates[row * args.streams + stream] : scale;
    float sum_of_squares = 0;
    UNROLL
    for (int i = 0; i < THREAD_COLUMNS; i++) {
        results[i] = fmaf(x[i], factor, results[i]);
        sum_of_squares = fmaf(results[i], results[i], sum_of_squares);
    }
    const float inverse_rms =
        rsqrtf(block_reduce_sum<THREADS>(sum_of_squares, (float*)shared) / STREAM_COLS + args.norm.epsilon);
    UNROLL
    for (int i = 0; i < THREAD_COLUMNS; i++) {
        if (args.out && column_of(i) < STREAM_COLS) {
            args.out[start + column_of(i)] = results[i];
        }
        if (args.normed && column_of(i) < STREAM_COLS) {
            args.normed[start + column_of(i)] = results[i] * inverse_rms * weights[i];
        }
    }
}
