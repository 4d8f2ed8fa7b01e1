// For each residual stream, the sigmoid of the signed square root of `x · gates / sqrt(width)`.
//
// Layout: `x` and `gates` have all streams side by side in a row.
// Grid: x runs over rows, and y over streams.
// Order: a thread sums every THREADS-th column in turn, and then the threads are added as in `reduce.wgsl`.

#include "common/activation.wgsl"
#include "common/batch.wgsl"
#include "common/reduce.wgsl"

const LEAST_MAGNITUDE = 1e-6;

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    if block.x >= as_uniform(thread, count_of(args.count_index)) {
        return;
    }
    let index = block.x * args.streams + block.y;
    let start = index * args.width;
    var sum = 0.0;
    for (var column = thread; column < args.width; column += THREADS) {
        sum = fma(load_float(args.x, start + column), load_float(args.gates, start + column), sum);
    }
    let score = block_reduce_sum(thread, sum) * inverseSqrt(f32(args.width));
    let root = sign(score) * sqrt(max(abs(score), LEAST_MAGNITUDE));
    let is_finite = max_abs_bits(vec4(score)) < INFINITY_BITS;
    if thread == 0u {
        store_float(args.out, index, select(score, times_sigmoid(1.0, root), is_finite));
    }
}
