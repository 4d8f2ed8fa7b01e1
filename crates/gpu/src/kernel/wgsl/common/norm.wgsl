// RMSNorm or LayerNorm of a row of `args.x`, as `args.norm` describes it.
//
// Order: a thread sums every THREADS-th vector of four in turn, and then the threads are added as in `reduce.wgsl`.

#include "common/math.wgsl"
#include "common/prelude.wgsl"
#include "common/reduce.wgsl"

// x is the mean to subtract, which is 0 for RMSNorm. y is the factor to multiply by: 1 / rms, or 1 with no norm.
alias NormStats = vec2<f32>;

// The whole block must call this.
fn norm_stats(thread: u32, row_start: u32, width: u32) -> NormStats {
    var mean = 0.0;
    if args.norm.kind == LAYER {
        for (var column = 4u * thread; column < width; column += 4u * THREADS) {
            mean += sum_of_four(load_four(args.x, row_start, column, width));
        }
        mean = block_reduce_sum(thread, mean) / f32(width);
    }
    if args.norm.kind == NO_NORM {
        return NormStats(0.0, 1.0);
    }
    var sum_of_squares = 0.0;
    for (var column = 4u * thread; column < width; column += 4u * THREADS) {
        let x = select(vec4<f32>(), load_four(args.x, row_start, column, width) - mean, are_within(column, width));
        sum_of_squares += dot(x, x);
    }
    let mean_square = block_reduce_sum(thread, sum_of_squares) / f32(width);
    return NormStats(mean, inverseSqrt(mean_square + args.norm.epsilon));
}

// Normalises the four numbers that `load_four` gave for this column. Those past the width stay zeros.
fn normalize_four(x: vec4<f32>, stats: NormStats, column: u32, width: u32) -> vec4<f32> {
    if args.norm.kind == NO_NORM {
        return x;
    }
    let scaled = (x - stats.x) * stats.y * load_four(args.norm.weight, 0u, column, width);
    if args.norm.bias.x == 0u {
        return scaled;
    }
    return scaled + load_four(args.norm.bias, 0u, column, width);
}
