// Adds its expert's bias to each row of `x`. With `up`, it does the same for that, and the result is their clamped
// SwiGLU: `gate · sigmoid(alpha · gate) · (up + 1)`, with the gate held below `limit`, and the up within ±`limit`.
//
// Layout: the inputs are [token][`choices`][`width`], and the biases [expert][`width`].
// Grid: x runs over rows, which are the choices of each token, and y over runs of THREAD_COLS · THREADS columns.

#include "common/activation.wgsl"
#include "common/batch.wgsl"

const THREAD_COLS = 4u;

// A number that is not finite passes through, which WGSL's own `clamp` does not promise.
fn clamp_finite(x: f32, low: f32, high: f32) -> f32 {
    return select(clamp(x, low, high), x, max_abs_bits(vec4(x)) >= INFINITY_BITS);
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let row = block.x;
    if row >= count_of(args.count_index) * args.choices {
        return;
    }
    let expert = u32(load_float_or(args.route, row / args.choices * 2u * args.choices + row % args.choices, 0.0));
    for (var i = 0u; i < THREAD_COLS; i++) {
        let column = (block.y * THREAD_COLS + i) * THREADS + thread;
        if column >= args.width {
            break;
        }
        let index = row * args.width + column;
        let bias_index = expert * args.width + column;
        var result = load_float(args.x, index) + load_float_or(args.bias, bias_index, 0.0);
        if args.up.x != 0u {
            let up = load_float(args.up, index) + load_float_or(args.up_bias, bias_index, 0.0);
            let gate = clamp_finite(result, -3e38, args.limit);
            result = times_sigmoid(gate, args.alpha * gate) * (clamp_finite(up, -args.limit, args.limit) + 1.0);
        }
        store_float(args.out, index, result);
    }
}
