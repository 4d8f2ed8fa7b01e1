// Scores the whole blocks of keys for a group of rows: the sum over the query heads of `relu(query · key)`.
//
// Layout: see `index_cache.wgsl`.
// Grid: x runs over groups. The threads along y take the blocks of keys in turn, and each multiplies its key by all of
// the group's queries.
// Order: the dimensions in turn, and then the heads.

#include "indexer/index_cache.wgsl"

fn add_products(q: vec4<f32>, k: vec4<f32>, sum: f32) -> f32 {
    return fma(q.w, k.w, fma(q.z, k.z, fma(q.y, k.y, fma(q.x, k.x, sum))));
}

@compute @workgroup_size(THREADS)
fn main_kernel(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let group = find_group(block.x);
    let whole_blocks = (group.position + group.row_count) / BLOCK_LEN;
    if group.row_count == 0u || whole_blocks <= KEPT_BLOCKS {
        return;
    }
    // A row that the group lacks repeats its last one.
    #for r GROUP_ROWS
        let queries_$r = (group.first_row + min($r, group.row_count - 1u)) * HEADS * HEAD_VECTORS;
    #end

    for (var scored = block.y * THREADS + thread; scored < whole_blocks; scored += grid.y * THREADS) {
        let key = find_index_key(group, (scored + 1u) * BLOCK_LEN - 1u);
        #for r GROUP_ROWS
            #for h HEADS
                var dot_$r_$h = 0.0;
            #end
        #end
        for (var i = 0u; i < HEAD_VECTORS; i++) {
            let k = index_key_vectors[key + i * PAGE_BLOCKS];
            #for r GROUP_ROWS
                #for h HEADS
                    dot_$r_$h =
                        add_products(load_vector(args.queries, queries_$r + $h * HEAD_VECTORS + i), k, dot_$r_$h);
                #end
            #end
        }
        #for r GROUP_ROWS
            var score_$r = 0.0;
            #for h HEADS
                score_$r += max(dot_$r_$h, 0.0);
            #end
            store_float(args.scores, (block.x * GROUP_ROWS + $r) * args.max_blocks + scored, score_$r);
        #end
    }
}
