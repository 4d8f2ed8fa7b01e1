// Normalises rows and takes them to the basis in which a matrix is stored: a permutation with sign flips, and then the
// Walsh-Hadamard transform of each BLOCK_LEN columns. With `restores`, it takes an embedding's rows the other way.
//
// Grid: x runs over the rows of the result, and y over their runs of RUN_COLS columns.
// Order: that of `norm.wgsl`. The butterflies' distance grows from 1.
// Constants: BLOCK_LEN, and RUN_COLS, which is a multiple of it.

#include "common/batch.wgsl"
#include "common/norm.wgsl"

const NEGATED = 0x80000000u;

var<workgroup> run: array<f32, RUN_COLS>;

fn flip_sign(x: f32, source: u32) -> f32 {
    return select(x, -x, (source & NEGATED) != 0u);
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let row = block.x;
    if row >= as_uniform(thread, count_of(args.count_index)) * args.choices {
        return;
    }
    let first_column = block.y * RUN_COLS;
    let input_start = row / args.copies * args.width;
    let expert = u32(load_float_or(args.route, row / args.choices * args.choices + row, 0.0));
    let first_source = expert * args.width;
    let stats = norm_stats(thread, input_start, args.width);

    for (var place = thread; place < RUN_COLS; place += THREADS) {
        let column = min(first_column + place, args.width - 1u);
        let source = select(word(args.sources, first_source + column), column, args.restores != 0u);
        let input = source & ~NEGATED;
        let scaled = (load_float(args.x, input_start + input) - stats.x) * stats.y;
        let normed = scaled * load_float_or(args.norm.weight, input, 1.0) + load_float_or(args.norm.bias, input, 0.0);
        run[place] = flip_sign(normed, source);
    }
    for (var distance = 1u; distance < BLOCK_LEN; distance *= 2u) {
        workgroupBarrier();
        for (var i = 0u; i < RUN_COLS / 2u / THREADS; i++) {
            let pair = i * THREADS + thread;
            let place = pair / distance * distance + pair;
            let first = run[place];
            let second = run[place + distance];
            run[place] = first + second;
            run[place + distance] = first - second;
        }
    }
    workgroupBarrier();

    for (var place = thread; place < min(RUN_COLS, args.width - first_column); place += THREADS) {
        let column = first_column + place;
        let destination = select(column, word(args.sources, first_source + column), args.restores != 0u);
        let value = flip_sign(run[place] * args.scale, destination);
        store_float(args.out, row * args.width + (destination & ~NEGATED), value);
    }
}
