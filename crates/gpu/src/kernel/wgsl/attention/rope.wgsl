// RoPE by itself, for a value that is not only the queries or the keys of one attention.
//
// Layout: dimension i of a head rotates with dimension i + `args.pairs`, and the dimensions after those are copied.
// Grid: x runs over rows, and y over columns, a thread for each.

#include "common/batch.wgsl"

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let row = block.x;
    let column = block.y * THREADS + thread;
    if row >= count_of(COUNT_OF_TOKENS) || column >= args.width {
        return;
    }
    let index = row * args.width + column;
    let dim = column % args.head_dim;
    var result = load_float(args.x, index);
    if dim < 2u * args.pairs {
        let pair = row * args.pairs + dim % args.pairs;
        let is_first = dim < args.pairs;
        let partner = load_float(args.x, select(index - args.pairs, index + args.pairs, is_first));
        let sine = load_float(args.cos_sin, 2u * pair + 1u);
        let cosine = load_float(args.cos_sin, 2u * pair);
        result = fma(partner, select(sine, -sine, is_first), result * cosine);
    }
    store_float(args.out, index, result);
}
