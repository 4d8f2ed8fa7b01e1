// Sums `x · scale · gate` over the residual streams.
//
// Layout: `x` and `gates` have all streams side by side in a row.
// Grid: x runs over rows, and y over columns, a thread for each.
// Order: the streams in turn.

#include "common/batch.wgsl"

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let row = block.x;
    let column = block.y * THREADS + thread;
    if row >= count_of(args.count_index) || column >= args.width {
        return;
    }
    var sum = 0.0;
    for (var stream = 0u; stream < args.streams; stream++) {
        let index = (row * args.streams + stream) * args.width + column;
        let scaled = load_float(args.x, index) * load_float(args.scales, stream);
        sum = fma(scaled, load_float_or(args.gates, index, 1.0), sum);
    }
    store_float(args.out, row * args.width + column, sum);
}
