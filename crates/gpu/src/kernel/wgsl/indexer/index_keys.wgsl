// Stores each row's key for the indexer of sparse attention. A row that ends a block stores the mean of that block's
// keys in its place, after the norm and RoPE. It also normalises and rotates the queries.
//
// Layout: see `index_cache.wgsl`.
// Grid: x runs over rows. The first along y takes the key, and any further ones a query head each.
// Order: a block's keys in turn. For the norm a thread sums its dimensions in turn, and then the threads are added as
// in `reduce.wgsl`.

#include "common/reduce.wgsl"
#include "indexer/index_cache.wgsl"

// The vector after the norm's weights, and before its division.
var<workgroup> weighted: array<f32, HEAD_DIM>;

// Where one dimension of a position's vector is.
fn stored_index(span: Span, position: u32, dim: u32) -> u32 {
    return 4u * (find_index_key(span, position) + dim / 4u * PAGE_BLOCKS) + dim % 4u;
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let row = block.x;
    if row >= as_uniform(thread, count_of(COUNT_OF_TOKENS)) {
        return;
    }
    let span = span_at(row_at(row).span);
    let position = as_uniform(thread, row_at(row).position);
    let is_key = block.y == 0u;
    let source = args.sources[select(1u, 0u, is_key)];
    let start = select(row * HEADS + block.y - 1u, row, is_key) * HEAD_DIM;

    if is_key && (position + 1u) % BLOCK_LEN != 0u {
        for (var dim = thread; dim < HEAD_DIM; dim += THREADS) {
            index_keys[stored_index(span, position, dim)] = load_float(source.x, start + dim);
        }
        return;
    }

    let pooled_count = select(1u, BLOCK_LEN, is_key);
    var sum_of_squares = 0.0;
    for (var dim = thread; dim < HEAD_DIM; dim += THREADS) {
        var x = 0.0;
        for (var age = 0u; age < pooled_count; age++) {
            // The keys of this step's rows may not have been stored yet.
            if position - age >= span.position {
                x += load_float(source.x, start - age * HEAD_DIM + dim);
            } else {
                x += index_keys[stored_index(span, position - age, dim)];
            }
        }
        x /= f32(pooled_count);
        sum_of_squares = fma(x, x, sum_of_squares);
        weighted[dim] = x * load_float(source.norm.weight, dim);
    }
    let inverse_rms = inverseSqrt(block_reduce_sum(thread, sum_of_squares) / f32(HEAD_DIM) + source.norm.epsilon);

    for (var dim = thread; dim < HEAD_DIM; dim += THREADS) {
        var x = weighted[dim];
        if dim < 2u * ROPE_PAIRS {
            let pair = row * ROPE_PAIRS + dim % ROPE_PAIRS;
            let sine = load_float(source.cos_sin, 2u * pair + 1u);
            let partner = weighted[(dim + ROPE_PAIRS) % (2u * ROPE_PAIRS)];
            x = fma(x, load_float(source.cos_sin, 2u * pair), partner * select(sine, -sine, dim < ROPE_PAIRS));
        }
        if is_key {
            index_keys[stored_index(span, position, dim)] = x * inverse_rms;
        } else {
            store_float(args.queries, start + dim, x * inverse_rms);
        }
    }
}
