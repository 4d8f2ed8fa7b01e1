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

#include "common/batch.wgsl"

@group(0) @binding(5) var<storage, read_write> index_keys: array<f32>;
@group(0) @binding(6) var<storage, read_write> index_key_vectors: array<vec4<f32>>;

const PAGE_TOKENS = 64u;
const PAGE_BLOCKS = PAGE_TOKENS / BLOCK_LEN;
// The vectors of four in a head.
const HEAD_VECTORS = HEAD_DIM / 4u;

// The index of the first vector of four at a position. Each further one lies PAGE_BLOCKS on.
fn find_index_key(span: Span, position: u32) -> u32 {
    let page = word(args.batch.words, span.block_table + 2u * (position / PAGE_TOKENS));
    let within_page = position % BLOCK_LEN * HEAD_VECTORS * PAGE_BLOCKS + position % PAGE_TOKENS / BLOCK_LEN;
    return page * (args.kv_cache.page_bytes.x / 16u) + within_page;
}

// One of the launch's groups of rows, as a span of its own. A spare group has no rows.
fn find_group(launch_group: u32) -> Span {
    let group = args.first_group + launch_group;
    var span_and_row: vec2<u32>;
    if GROUP_ROWS == 1u {
        let index = row_at(min(group, count_of(COUNT_OF_TOKENS) - 1u)).span;
        span_and_row = vec2(index, group - span_at(index).first_row);
    } else {
        span_and_row = find_span(group, 1u, GROUP_ROWS);
    }
    var span = span_at(span_and_row.x);
    let rows_before = span_and_row.y;
    span.first_row += rows_before;
    span.position += rows_before;
    span.row_count = min(span.row_count - min(rows_before, span.row_count), GROUP_ROWS);
    return span;
}
