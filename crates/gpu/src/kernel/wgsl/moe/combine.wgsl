// Adds up the results of each token's experts, times the router's weights.
//
// Layout: the input is [token][`top_k`][`width`].
// Grid: x runs over tokens, and y over columns, a thread for each.
// Order: the experts in the order in which the router chose them, and then `plus`.

#include "common/batch.wgsl"

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let token = block.x;
    let column = block.y * THREADS + thread;
    if token >= count_of(args.count_index) || column >= args.width {
        return;
    }
    var sum = 0.0;
    for (var k = 0u; k < args.top_k; k++) {
        let weight = load_float(args.route, (2u * token + 1u) * args.top_k + k);
        sum = fma(weight, load_float(args.x, (token * args.top_k + k) * args.width + column), sum);
    }
    let index = token * args.width + column;
    store_float(args.out, index, sum + load_float_or(args.plus, index, 0.0));
}
