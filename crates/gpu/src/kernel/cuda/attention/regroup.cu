// Copies heads. Each head of the result is the same head of `x` from `x_start` on, and then that of any `tail`. With no
// `x` it writes the route of heads instead: for each token every head's index, and then as many weights of 1.
//
// Layout: all are [token][head][dimension], whether a token has one row or a routed row for each head.
// Grid: x runs over tokens, and y over runs of THREAD_COLS · THREADS of a token's numbers.

#include "common/batch.cuh"
#include "common/pdl.cuh"

constexpr int THREAD_COLS = 4;

KERNEL(THREADS, 1) {
    const u32 token_count = count_of(args.batch, COUNT_OF_TOKENS);
    pdl_wait_and_trigger(args.batch);
    if (blockIdx.x >= token_count) {
        return;
    }
    const u32 front_dim = args.x_dim - args.x_start;
    const u32 head_dim = front_dim + args.tail_dim;
    auto column_of = [&](int i) { return (blockIdx.y * THREAD_COLS + i) * THREADS + threadIdx.x; };

    // The loads come before any store, so that they are in flight together.
    float results[THREAD_COLS];
    UNROLL
    for (int i = 0; i < THREAD_COLS; i++) {
        const u32 column = min(column_of(i), args.width - 1);
        if (args.x) {
            // A buffer has fewer than 2^31 numbers.
            const u32 head = (blockIdx.x * args.width + column) / head_dim;
            const u32 dimension = column % head_dim;
            results[i] = dimension < front_dim ? args.x[head * args.x_dim + args.x_start + dimension]
                                               : args.tail[head * args.tail_dim + dimension - front_dim];
        } else {
            results[i] = column < args.width / 2 ? column : 1;
        }
    }
    UNROLL
    for (int i = 0; i < THREAD_COLS; i++) {
        if (column_of(i) < args.width) {
            args.out[blockIdx.x * args.width + column_of(i)] = results[i];
        }
    }
}
