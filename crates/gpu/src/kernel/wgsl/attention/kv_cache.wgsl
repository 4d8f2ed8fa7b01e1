// The layout of the paged KV cache. Each layer has a buffer of its own, which is an array of pages.
//
// A page has PAGE_TOKENS positions. A KV head's share of it holds, in order:
// - the keys, as [piece of 16 bytes][position], so that neighbouring threads load neighbouring keys;
// - the values, as [position][dimension], but with VALUES_ARE_KEYS there are none;
// - an f32 scale for each key, and then one for each value.
//
// A vector is f16 within ±256, so that it cannot overflow. With KV_INT8 each number is a signed byte instead: whole
// 127ths of the vector's greatest magnitude. The stored numbers are always finite. If a vector was not, its scale is
// not finite either.
//
// PADDED_DIM is HEAD_DIM, padded with zeros to a multiple of 16.

#include "common/prelude.wgsl"

@group(0) @binding(5) var<storage, read_write> kv_cache: array<u32>;
@group(0) @binding(6) var<storage, read_write> kv_cache_vectors: array<vec4<u32>>;

const PAGE_TOKENS = 64u;
// The size of one key or value, in words and in pieces of 16 bytes.
const KV_WORDS = PADDED_DIM / (2u + 2u * KV_INT8);
const KV_PIECES = KV_WORDS / 4u;
// These count words from the start of a KV head's share of a page.
const VALUES_START = PAGE_TOKENS * KV_WORDS;
const SCALES_START = (2u - VALUES_ARE_KEYS) * VALUES_START;

// Looks a position up in the span's block table. Returns the first word of a KV head's share of its page.
fn find_page(span: Span, kv_head: u32, position: u32) -> u32 {
    let block_table = select(span.block_table, span.window_block_table, args.kv_cache.windowed == 1u);
    let page = word(args.batch.words, block_table + 2u * (position / PAGE_TOKENS));
    return page * (args.kv_cache.page_bytes.x / 4u) + kv_head * (SCALES_START + 2u * PAGE_TOKENS);
}
