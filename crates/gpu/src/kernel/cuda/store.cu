// Normalises and rotates a step's keys, and writes them and the values to the cache. Grid: a team for each of them.

struct Args { Frame frame; Source sources[2]; Cache cache; };

KERNEL(THREADS, 1) {
    const u32 team = (blockIdx.x * THREADS + threadIdx.x) / TEAM, kv_head = team / 2 % a.cache.kv_heads;
    const u32 wanted = team / 2 / a.cache.kv_heads, index = min(wanted, a.frame.count(0) - 1);
    const Row row = a.frame.row(index);
    Block* block = a.cache.at(a.frame, a.frame.spans[row.span], kv_head, row.position);
    await_inputs(a.frame);
    Head(a.sources[team % 2], index, a.cache.kv_heads, kv_head, true).store_entry(wanted == index ? block : nullptr, row.position % 16);
}
