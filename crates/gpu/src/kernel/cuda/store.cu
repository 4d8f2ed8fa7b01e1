// Normalises and rotates a step's keys, and writes them and the values to the cache. Grid: a team for each of them.

KERNEL(THREADS, 1) {
    const u32 team = (blockIdx.x * THREADS + threadIdx.x) / TEAM, kv_head = team / 2 % a.kv_cache.kv_heads;
    const u32 wanted = team / 2 / a.kv_cache.kv_heads, index = min(wanted, count_of(a.batch, COUNT_OF_TOKENS) - 1);
    const Row row = row_at(a.batch, index);
    Block* block = kv_block(a.kv_cache, a.batch, a.batch.spans[row.span], kv_head, row.position);
    await_inputs(a.batch);
    Head(a.sources[team % 2], index, a.kv_cache.kv_heads, kv_head, true).store_entry(wanted == index ? block : nullptr, row.position % 16);
}
