// Adds its expert's bias to each row of `x`. With `up`, it does the same for that, and the result is their clamped
// SwiGLU: `gate · sigmoid(alpha · gate) · (up + 1)`, with the gate held below `limit`, and the up within ±`limit`.
//
// Grid: x runs over rows, which are the choices of each token, and y over runs of THREAD_COLS · THREADS columns.

#include "common/activation.cuh"
#include "common/batch.cuh"
#include "common/pdl.cuh"

constexpr int THREAD_COLS = 4;

KERNEL(THREADS, 1) {
    const u32 row = blockIdx.x;
    const u32 row_count = count_of(args.batch, args.count_index) * args.choices;
    pdl_wait_and_trigger(args.batch);
    if (row >= row_count) {
        return;
    }
    const u32 expert = args.route ? (u32)args.route[row / args.choices * 2 * args.choices + row % args.choices] : 0;
    auto column_of = [&](int i) { return (blockIdx.y * THREAD_COLS + i) * THREADS + threadIdx.x; };
    auto load_biased = [&](const float* x, const float* bias, int i) {
        const u32 column = min(column_of(i), args.width - 1);
        return x[(u64)row * args.width + column] + (bias ? bias[expert * args.width + column] : 0);
    };

    // The loads come before any store, so that they are in flight together.
    float results[THREAD_COLS];
    UNROLL
    for (int i = 0; i < THREAD_COLS; i++) {
        results[i] = load_biased(args.x, args.bias, i);
        if (args.up) {
            // Unlike `fminf`, a comparison lets a NaN through.
            const float up = load_biased(args.up, args.up_bias, i);
            const float clamped_up = up > args.limit ? args.limit : up < -args.limit ? -args.limit : up;
            const float gate = results[i] > args.limit ? args.limit : results[i];
            results[i] = times_sigmoid(gate, args.alpha * gate) * (clamped_up + 1);
        }
    }
    UNROLL
    for (int i = 0; i < THREAD_COLS; i++) {
        if (column_of(i) < args.width) {
            args.out[(u64)row * args.width + column_of(i)] = results[i];
        }
    }
}
