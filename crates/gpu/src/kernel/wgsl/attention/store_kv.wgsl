// Normalises and rotates a step's keys, and writes them and the values to the KV cache. It is not needed before an
// `attention.wgsl` with DECODING, which does that itself.
//
// Layout: see `kv_cache.wgsl`.
// Grid: a team of HEAD_LANES threads for each vector, in the order [row][KV head][key or value]. y continues x.
// Order: that of `head_vector.wgsl`.

#include "attention/head_vector.wgsl"
#include "common/batch.wgsl"

@compute @workgroup_size(THREADS)
fn main_kernel(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let vector = ((block.y * grid.x + block.x) * THREADS + thread) / HEAD_LANES;
    let kv_head = vector / 2u % args.kv_cache.kv_heads;
    // Teams past the last row must still take part in the barriers. They repeat that row, and write nothing.
    let grid_row = vector / 2u / args.kv_cache.kv_heads;
    let row_index = min(grid_row, count_of(COUNT_OF_TOKENS) - 1u);
    let head_start = (row_index * args.kv_cache.kv_heads + kv_head) * HEAD_DIM;
    load_heads(thread, args.sources[vector % 2u], row_index, head_start);
    let row = row_at(row_index);
    if grid_row == row_index {
        store_to_cache(thread, find_page(span_at(row.span), kv_head, row.position), row.position % PAGE_TOKENS);
    }
}
