// Computes `x · scale · gate + plus` for each residual stream of STREAM_COLS numbers, and the RMSNorm of that.
//
// Layout: `x` has one stream in a row, `gates` a number for each stream, and the others all streams side by side.
// Grid: x runs over rows, and y over streams.
// Order: a thread sums every THREADS-th column in turn, and then the threads are added as in `reduce.wgsl`.

#include "common/batch.wgsl"
#include "common/reduce.wgsl"

fn result_at(row: u32, start: u32, factor: f32, column: u32) -> f32 {
    let x = load_float_or(args.x, row * STREAM_COLS + column, 0.0);
    return fma(x, factor, load_float_or(args.plus, start + column, 0.0));
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let row = block.x;
    let stream = block.y;
    if row >= as_uniform(thread, count_of(args.count_index)) {
        return;
    }
    let start = (row * args.streams + stream) * STREAM_COLS;
    let factor = load_float_or(args.scales, stream, 0.0) * load_float_or(args.gates, row * args.streams + stream, 1.0);
    var sum_of_squares = 0.0;
    for (var column = thread; column < STREAM_COLS; column += THREADS) {
        let result = result_at(row, start, factor, column);
        sum_of_squares = fma(result, result, sum_of_squares);
    }
    let inverse_rms = inverseSqrt(block_reduce_sum(thread, sum_of_squares) / f32(STREAM_COLS) + args.norm.epsilon);
    for (var column = thread; column < STREAM_COLS; column += THREADS) {
        let result = result_at(row, start, factor, column);
        if args.out.x != 0u {
            store_float(args.out, start + column, result);
        }
        if args.normed.x != 0u {
            let weight = load_float(args.norm.weight, stream * STREAM_COLS + column);
            store_float(args.normed, start + column, result * inverse_rms * weight);
        }
    }
}
