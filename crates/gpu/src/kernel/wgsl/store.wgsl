// Normalises and rotates a step's keys, and writes them and the values to the cache. Grid: a team for each of them.

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let team = (block.x * THREADS + thread) / TEAM;
    let kv_head = team / 2u % a.kv_cache.kv_heads;
    let wanted = team / 2u / a.kv_cache.kv_heads;
    let index = min(wanted, count_of(COUNT_OF_TOKENS) - 1u);
    load_heads(thread, a.sources[team % 2u], index, (index * a.kv_cache.kv_heads + kv_head) * HEAD_DIM);
    let row = row_at(index);
    if wanted == index { store_entry(thread, page_start(span_at(row.span), kv_head, row.position), row.position % PAGE); }
}
