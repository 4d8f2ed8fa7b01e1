// Computes `(activation(norm(x)) · times + plus) · scale`, where no matmul can take that in. It can also read only some
// columns of `x`, or gather its rows: those whose logits are wanted, or the hidden states that an MTP head starts from.
//
// Layout: all are rows of `args.width` numbers, but `times` has one for each `args.times_run` of them, and `x` has
// `args.x_width`.
// Grid: x runs over rows, and y over a row's runs of columns. A norm spans one run.
// Order: that of `norm.wgsl`.

#include "common/activation.wgsl"
#include "common/batch.wgsl"
#include "common/norm.wgsl"

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let row = block.x;
    if row >= as_uniform(thread, count_of(args.count_index)) * args.choices {
        return;
    }
    var input_row = row;
    if args.gather == GATHER_OUTPUTS {
        input_row = word(args.batch.outputs, input_row);
    }
    if args.gather == GATHER_MTP_HIDDEN {
        let span = span_at(row_at(input_row).span);
        input_row += span.mtp_hidden_row - span.first_row;
    }

    let first_column = block.y * args.run;
    let columns = min(args.run, args.width - first_column);
    let input_start = input_row * args.x_width + args.x_start + first_column;
    let stats = norm_stats(thread, input_start, columns);
    for (var column = 4u * thread; column < columns; column += 4u * THREADS) {
        let x = load_four(args.x, input_start, column, columns);
        let normed = normalize_four(x, stats, column, columns);
        let first_index = row * args.width + first_column + column;
        for (var i = 0u; i < min(4u, columns - column); i++) {
            let index = first_index + i;
            let times = load_float_or(args.times, index / args.times_run, 1.0);
            let activated = activate(args.activation_kind, args.activation_constant, normed[i]);
            let plus = load_float_or(args.plus, index, 0.0);
            store_float(args.out, index, fma(activated, times, plus) * args.scale);
        }
    }
}
