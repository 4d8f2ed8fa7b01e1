// Writes the features of images' tokens over their rows of `x`, or adds them to those. Other rows stay as they are.
//
// Grid: x runs over rows, and y over columns, a thread for each.

#include "common/batch.wgsl"

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let column = block.y * THREADS + thread;
    if block.x >= count_of(COUNT_OF_TOKENS) || column >= args.width {
        return;
    }
    let features = row_at(block.x).image_features;
    if features == 0u {
        return;
    }
    let feature = load_float(args.batch.words, features + args.start + column);
    let index = block.x * args.width + column;
    store_float(args.x, index, select(load_float(args.x, index) + feature, feature, args.start == 0u));
}
