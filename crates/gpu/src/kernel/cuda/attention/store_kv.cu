// Normalises and rotates a step's keys, and writes them and the values to the KV cache. A decode step does not need
// this kernel, because there `attention.cu` does it.
//
// Grid: HEAD_LANES lanes for each vector, in the order [row][KV head][key or value]. y continues x.

#include "attention/head_vector.cuh"
#include "common/batch.cuh"
#include "common/pdl.cuh"

KERNEL(THREADS, 1) {
    const u32 vector = ((blockIdx.y * gridDim.x + blockIdx.x) * THREADS + threadIdx.x) / HEAD_LANES;
    const u32 kv_head = vector / 2 % args.kv_cache.kv_heads;
    // Lanes past the last row must still take part in the shuffles. They repeat that row, and write nothing.
    const u32 grid_row = vector / 2 / args.kv_cache.kv_heads;
    const u32 row_index = min(grid_row, count_of(args.batch, COUNT_OF_TOKENS) - 1);
    const Row row = row_at(args.batch, row_index);
    KvBlock* block = find_kv_block(args.kv_cache, args.batch, args.batch.spans[row.span], kv_head, row.position);
    pdl_wait_and_trigger(args.batch);
    HeadVector(args.sources[vector % 2], row_index, args.kv_cache.kv_heads, kv_head, /*is_kv=*/true)
        .store_to_cache(grid_row == row_index ? block : nullptr, row.position % 16);
}
