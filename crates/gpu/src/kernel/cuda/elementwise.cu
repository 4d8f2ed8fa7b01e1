// Computes `(activation(norm(x)) · times + plus) · scale`, where no matmul can take that in. It can also read only some
// columns of `x`, or gather its rows: those whose logits are wanted, or the hidden states that an MTP head starts from.
//
// Grid: x runs over rows, and y over a row's runs of columns. A norm spans one run.
// Order: a thread sums its columns in turn, then the lanes are added, and then the warps.

#include "common/activation.cuh"
#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"

KERNEL(THREADS, 1) {
    const bool is_idle = blockIdx.x >= count_of(args.batch, args.count_index) * args.choices;
    const u32 row = blockIdx.x;
    const u32 first_column = blockIdx.y * args.run;
    u32 input_row = args.gather == GATHER_OUTPUTS && !is_idle ? args.batch.outputs[row] : row;
    if (args.gather == GATHER_MTP_HIDDEN && !is_idle) {
        const Span& span = args.batch.spans[row_at(args.batch, row).span];
        input_row += span.mtp_hidden_row - span.first_row;
    }
    if (args.norm.weight && 32 * threadIdx.x < args.run) {
        prefetch_to_l2(args.norm.weight + 32 * threadIdx.x);
    }
    pdl_wait_and_trigger(args.batch);
    if (is_idle) {
        return;
    }

    const float* x = args.x + (u64)input_row * args.x_width + args.x_start + first_column;
    const u32 columns = min(args.run, args.width - first_column);
    float mean = 0;
    float inverse_rms = 1;
    if (args.norm.kind == LAYER) {
        for (u32 i = threadIdx.x; i < columns; i += THREADS) {
            mean += x[i];
        }
        mean = block_reduce_sum<THREADS>(mean, (float*)shared) / columns;
    }
    if (args.norm.kind != NO_NORM) {
        float sum_of_squares = 0;
        UNROLL_BY(4)
        for (u32 i = threadIdx.x; i < columns; i += THREADS) {
            sum_of_squares = fmaf(x[i] - mean, x[i] - mean, sum_of_squares);
        }
        sum_of_squares = block_reduce_sum<THREADS>(sum_of_squares, (float*)shared + 32);
        inverse_rms = rsqrtf(sum_of_squares / columns + args.norm.epsilon);
    }

    for (u32 i = threadIdx.x; i < columns; i += THREADS) {
        const u64 index = (u64)row * args.width + first_column + i;
        const float normed = args.norm.kind == NO_NORM ? x[i]
                                                       : fmaf((x[i] - mean) * inverse_rms, args.norm.weight[i],
                                                              args.norm.bias ? args.norm.bias[i] : 0);
        const float activated = activate(args.activation, normed);
        // A buffer has fewer than 2^31 numbers, so the division can be of 32 bits.
        const float times = args.times ? args.times[args.times_run == 1 ? index : (u32)index / args.times_run] : 1;
        const float plus = args.plus ? args.plus[index] : 0;
        args.out[index] = fmaf(activated, times, plus) * args.scale;
    }
}
