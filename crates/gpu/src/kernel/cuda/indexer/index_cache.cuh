// What the kernels of sparse attention's indexer share: the layout of its keys, and the groups of rows.
//
// Each position of a page has a vector in f32. That of a block's last position is the block's key, and the others are
// the keys of their tokens as they were projected. They lie as [position in its block][4 dimensions][block][4], so that
// neighbouring threads load the keys of neighbouring blocks.
//
// Constants:
//   HEADS, HEAD_DIM  the query heads, and the size of each and of a key
//   ROPE_PAIRS       the pairs of a head's numbers that RoPE rotates
//   BLOCK_LEN        the positions in a block
//   KEPT_BLOCKS      the blocks that a row selects, if it has more
//   GROUP_ROWS       the consecutive rows of a span that are scored together

#include "common/batch.cuh"

constexpr u32 PAGE_TOKENS = 64;
constexpr u32 PAGE_BLOCKS = PAGE_TOKENS / BLOCK_LEN;
// The vectors of four in a head.
constexpr u32 HEAD_VECTORS = HEAD_DIM / 4;

// The first four dimensions at a position. Each further four lie PAGE_BLOCKS entries on.
INLINE float4* find_index_key(const Args& args, const Span& span, u32 position) {
    u8* page = ((u8* const*)(args.batch.words + span.block_table))[position / PAGE_TOKENS];
    __builtin_assume(__isGlobal(page));
    const u32 block = position % PAGE_TOKENS / BLOCK_LEN;
    return (float4*)(page + args.kv_cache.start) + position % BLOCK_LEN * HEAD_VECTORS * PAGE_BLOCKS + block;
}

// One of the launch's groups of rows, as a span of its own. A spare group has no rows.
INLINE Span find_group(const Args& args, u32 group) {
    group += args.first_group;
    Span span;
    u32 rows_before;
    if (GROUP_ROWS == 1) {
        const u32 row = min(group, count_of(args.batch, COUNT_OF_TOKENS) - 1);
        span = args.batch.spans[row_at(args.batch, row).span];
        rows_before = group - span.first_row;
    } else {
        span = find_span(args.batch, group, 1, GROUP_ROWS, rows_before);
    }
    span.first_row += rows_before;
    span.position += rows_before;
    span.row_count = min(span.row_count - min(rows_before, span.row_count), (u32)GROUP_ROWS);
    return span;
}
