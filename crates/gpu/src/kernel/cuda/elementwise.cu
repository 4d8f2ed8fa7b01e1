// Computes `(activation(norm(x)) · times + plus) · scale`, where no matmul can take that in. It can also read only some
// columns of `x`, or gather its rows: those whose logits are wanted, or the hidden states that an MTP head starts from.
//
// Grid: x runs over rows, and y over a row's runs of RUN_COLS columns, TEAMS at a time. A norm spans one run, and a
// team of threads holds it in its registers. Order: a thread sums its columns in turn, then the lanes are added, and
// then the warps.

#include "common/activation.cuh"
#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"

constexpr int TEAM_THREADS = THREADS / TEAMS;
constexpr int THREAD_COLUMNS = div_ceil(RUN_COLS, TEAM_THREADS);

KERNEL(THREADS, 1) {
    const bool is_idle = blockIdx.x >= count_of(args.batch, args.count_index) * args.choices;
    const u32 row = blockIdx.x;
    const u32 team = threadIdx.x / TEAM_THREADS;
    const u32 first_column = (blockIdx.y * TEAMS + team) * RUN_COLS;
    u32 input_row = args.gather == GATHER_OUTPUTS && !is_idle ? args.batch.outputs[row] : row;
    if (args.gather == GATHER_MTP_HIDDEN && !is_idle) {
        const Span& span = args.batch.spans[row_at(args.batch, row).span];
        input_row += span.mtp_hidden_row - span.first_row;
    }
    // Calls `visit(i, column within the run)` for each of this thread's columns.
    auto for_each_column = [&](auto visit) {
        UNROLL
        for (int i = 0; i < THREAD_COLUMNS; i++) {
            const u32 column = threadIdx.x % TEAM_THREADS + i * TEAM_THREADS;
            if (column < RUN_COLS && first_column + column < args.width) {
                visit(i, column);
            }
        }
    };
    float norm_weights[THREAD_COLUMNS];
    for_each_column([&](int i, u32 column) { norm_weights[i] = args.norm.weight ? args.norm.weight[column] : 1; });
    pdl_wait_and_trigger(args.batch);
    if (is_idle) {
        return;
    }

    // A buffer has fewer than 2^31 numbers.
    const u32 start = row * args.width + first_column;
    float x[THREAD_COLUMNS] = {};
    float times[THREAD_COLUMNS];
    float plus[THREAD_COLUMNS];
    for_each_column([&](int i, u32 column) {
        x[i] = args.x[input_row * args.x_width + args.x_start + first_column + column];
        plus[i] = args.plus ? args.plus[start + column] : 0;
        times[i] = 1;
    });
    if (args.times) {
        for_each_column([&](int i, u32 column) { times[i] = args.times[(start + column) / args.times_run]; });
    }

    float* scratch = (float*)shared + 64 * team;
    if (args.norm.kind == LAYER) {
        float sum = 0;
        for_each_column([&](int i, u32) { sum += x[i]; });
        const float mean = block_reduce_sum<TEAM_THREADS>(sum, scratch) / RUN_COLS;
        for_each_column([&](int i, u32) { x[i] -= mean; });
    }
    if (args.norm.kind != NO_NORM) {
        float sum_of_squares = 0;
        for_each_column([&](int i, u32) { sum_of_squares = fmaf(x[i], x[i], sum_of_squares); });
        sum_of_squares = block_reduce_sum<TEAM_THREADS>(sum_of_squares, scratch + 32);
        const float inverse_rms = rsqrtf(fmaf(sum_of_squares, 1.0f / RUN_COLS, args.norm.epsilon));
        for_each_column([&](int i, u32 column) {
            x[i] = fmaf(x[i] * inverse_rms, norm_weights[i], args.norm.bias ? args.norm.bias[column] : 0);
        });
    }
    if (args.activation.kind != NO_ACTIVATION) {
        for_each_column([&](int i, u32) { x[i] = activate(args.activation, x[i]); });
    }
    for_each_column([&](int i, u32 column) { args.out[start + column] = fmaf(x[i], times[i], plus[i]) * args.scale; });
}
