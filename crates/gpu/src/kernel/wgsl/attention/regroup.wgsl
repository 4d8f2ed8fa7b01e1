// Copies heads. Each head of the result is the same head of `x` from `x_start` on, and then that of any `tail`. With no
// `x` it writes the route of heads instead: for each token every head's index, and then as many weights of 1.
//
// Layout: all are [token][head][dimension], whether a token has one row or a routed row for each head.
// Grid: x runs over tokens, and y over runs of THREAD_COLS · THREADS of a token's numbers.

#include "common/batch.wgsl"

const THREAD_COLS = 4u;

// The number at an index of the result.
fn load_regrouped(index: u32) -> f32 {
    let front_dim = args.x_dim - args.x_start;
    let head = index / (front_dim + args.tail_dim);
    let dim = index % (front_dim + args.tail_dim);
    if dim < front_dim {
        return load_float(args.x, head * args.x_dim + args.x_start + dim);
    }
    return load_float(args.tail, head * args.tail_dim + dim - front_dim);
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    if block.x >= count_of(COUNT_OF_TOKENS) {
        return;
    }
    for (var i = 0u; i < THREAD_COLS; i++) {
        let column = (block.y * THREAD_COLS + i) * THREADS + thread;
        if column >= args.width {
            break;
        }
        let index = block.x * args.width + column;
        if args.x.x != 0u {
            store_float(args.out, index, load_regrouped(index));
        } else {
            store_float(args.out, index, select(1.0, f32(column), column < args.width / 2u));
        }
    }
}
