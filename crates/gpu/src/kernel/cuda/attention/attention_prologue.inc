// The prologue of `attention.cu`. It finds the block's queries and keys, and starts fetching those keys. Then it
// normalises and rotates the queries, and writes them to shared memory in f16. When decoding, it does the same for the
// row's key and value.

// 1. The block's queries. A span's lie as [row][GQA_GROUP]. From here on, a `query` counts from the block's first.

Shared& memory = *(Shared*)shared;
const u32 warp = threadIdx.x / 32;
const u32 lane = threadIdx.x % 32;
const u32 kv_head = blockIdx.y;
const u32 query_heads = GQA_GROUP * args.kv_cache.kv_heads;
const u32 query_warp = warp / KEY_WARPS % QUERY_WARPS;
const u32 key_warp = warp % KEY_WARPS;
// The first dimension of the results that this warp sums.
const u32 warp_dimension = warp / (KEY_WARPS * QUERY_WARPS) % VALUE_WARPS * WARP_DIMS;

u32 first_query;
Span span;
SparseKeys sparse_keys(0, 0, nullptr);
if (DECODING) {
    constexpr u32 ROW_BLOCKS = div_ceil(GQA_GROUP, BLOCK_QUERIES);
    if (blockIdx.x / ROW_BLOCKS >= count_of(args.batch, COUNT_OF_TOKENS)) {
        return;
    }
    if (SPARSE) {
        // The row becomes a span of its own.
        const Row row = row_at(args.batch, blockIdx.x / ROW_BLOCKS);
        span = args.batch.spans[row.span];
        span.first_row = blockIdx.x / ROW_BLOCKS;
        span.row_count = 1;
        sparse_keys = SparseKeys(span.first_row, row.position, args.selection);
        span.position = sparse_keys.last;
    } else {
        span = args.batch.spans[blockIdx.x / ROW_BLOCKS];
    }
    first_query = blockIdx.x % ROW_BLOCKS * BLOCK_QUERIES;
} else {
    // The last queries see the most keys, so they start first. A spare block may thus be the grid's first, which must
    // reach a PDL wait.
    span = find_span(args.batch, gridDim.x - 1 - blockIdx.x, GQA_GROUP, BLOCK_QUERIES, first_query);
    if (first_query >= span.row_count * GQA_GROUP) {
        return pdl_wait_and_trigger(args.batch);
    }
}
const u32 span_queries = span.row_count * GQA_GROUP;
const u32 query_count = min(BLOCK_QUERIES, span_queries - first_query);
// A query that the block lacks has the position of its last one.
auto position_of = [&](u32 query) { return span.position + (first_query + min(query, query_count - 1)) / GQA_GROUP; };
// The first position in the sliding window of a query at `position`.
auto window_start = [&](u32 position) { return position + 1 - min(position + 1, args.window); };
// The last position that such a query sees.
auto last_visible = [&](u32 position) {
    const u32 row = span.first_row + position - span.position;
    return BIDIRECTIONAL ? position + min(row_at(args.batch, row).rows_ahead, args.max_ahead) : position;
};

// 2. The keys that those queries see, and the cp.async pipeline that brings them from the KV cache.

const u32 last_key = last_visible(position_of(query_count - 1));
const u32 first_tile = window_start(position_of(0)) / TILE_KEYS;
const u32 end_tile = last_key / TILE_KEYS + 1;
// Segment i has `segment_tiles` tiles from `origin_tile + i · segment_tiles` on, as far as the queries see them.
const u32 segment_tiles = FIXED_SEGMENT_TILES
                              ? FIXED_SEGMENT_TILES
                              : max((end_tile - first_tile + gridDim.z - 1) / gridDim.z, MIN_SEGMENT_TILES);
const u32 origin_tile = FIXED_SEGMENT_TILES ? first_tile / segment_tiles * segment_tiles : first_tile;
const u32 segments = (end_tile - origin_tile + segment_tiles - 1) / segment_tiles;
// The blocks along z that have a segment.
const u32 splits = min(segments, gridDim.z);
if (blockIdx.z >= splits) {
    return;
}

// The tiles of the current segment.
u32 segment_begin;
u32 segment_end;
// Starts copying a tile, if the segment has it, as one group of copies. A warp's share of the tile is left out if it
// lies wholly past the last key.
auto fetch_tile = [&](u32 tile) {
    Tile& stage = memory.tiles[(tile - segment_begin) % STAGES];
#if USES_WGMMA
    if (tile < segment_end) {
        stage.fetch(find_kv_block(args.kv_cache, args.batch, span, kv_head, tile * TILE_KEYS));
    }
#else
    if (SPARSE && tile < segment_end) {
        for (u32 b = warp; b < TILE_KV_BLOCKS; b += THREADS / 32) {
            sparse_keys.gather(stage.blocks[b], tile * TILE_KEYS + 16 * b, args.kv_cache, args.batch, span, kv_head);
        }
    } else if (tile < segment_end) {
        const KvBlock* source = find_kv_block(args.kv_cache, args.batch, span, kv_head, tile * TILE_KEYS);
        UNROLL
        for (int b = 0; b < TILE_KV_BLOCKS; b++) {
            if (tile * TILE_KEYS + b / WARP_KV_BLOCKS * WARP_KV_BLOCKS * 16 <= last_key) {
                const u32 destination = shared_address(&stage.blocks[b]) + 16 * threadIdx.x;
                cp_async_bytes<sizeof(KvBlock), THREADS>(destination, (const u8*)(source + b) + 16 * threadIdx.x,
                                                         threadIdx.x);
            }
        }
    }
#endif
    cp_async_commit();
};
auto start_segment = [&](u32 segment) {
    segment_begin = max(first_tile, origin_tile + segment * segment_tiles);
    segment_end = min(end_tile, origin_tile + (segment + 1) * segment_tiles);
    UNROLL
    for (int i = 0; i < STAGES - REFILLS_LATE; i++) {
        fetch_tile(segment_begin + i);
    }
};

// When decoding, this is where the row's key and value belong. It is null except in the split with the last segment.
KvBlock* new_kv_block = nullptr;
if (STORES_KV) {
    // Earlier steps wrote all that is needed from the KV cache, so fetching can start before the PDL wait.
    start_segment(blockIdx.z);
    if ((segments - 1) % splits == blockIdx.z) {
        new_kv_block = find_kv_block(args.kv_cache, args.batch, span, kv_head, last_key);
    }
    // The even warps prefetch the keys' norm weight, and the odd ones the queries'. Each lane takes a cache line.
    const float* norm_weight = args.sources[threadIdx.x / 32 % 2 * QUERY_SOURCE].norm.weight;
    if (norm_weight && 32 * lane < HEAD_DIM) {
        prefetch_to_l2(norm_weight + 32 * lane);
    }
}
pdl_wait_and_trigger(args.batch);
if (!STORES_KV) {
    start_segment(blockIdx.z);
}

// 3. The block's vectors go to shared memory: any key and value, and then the queries. Whole warps run each turn.

constexpr u32 KV_VECTORS = STORES_KV ? 2 : 0;
constexpr int WARP_VECTORS = 32 / HEAD_LANES;
for (u32 vector = threadIdx.x / HEAD_LANES; vector / WARP_VECTORS * WARP_VECTORS < KV_VECTORS + query_count;
     vector += THREADS / HEAD_LANES) {
    const bool is_kv = STORES_KV && vector < 2;
    const u32 span_query = first_query + min(vector - KV_VECTORS, query_count - 1);
    const HeadSource& source = args.sources[is_kv ? vector : QUERY_SOURCE];
    const u32 row = span.first_row + span_query / GQA_GROUP;
    const u32 heads = is_kv ? args.kv_cache.kv_heads : query_heads;
    const u32 head_index = is_kv ? kv_head : kv_head * GQA_GROUP + span_query % GQA_GROUP;
    const HeadVector head(source, row, heads, head_index, is_kv);
    if (STORES_KV) {
        head.store_to_cache(is_kv && first_query == 0 ? new_kv_block : nullptr, last_key % 16);
    }
    if (is_kv) {
        UNROLL
        for (int i = 0; i < HeadVector::LANE_DIMS; i++) {
            memory.new_kv[vector][head.dimension(i)] = KvVectors::encode(head.x[i]);
        }
        if (threadIdx.x % HEAD_LANES == 0) {
            memory.new_kv_scales[vector] =
                vector == VALUE_SOURCE && head.is_finite ? head.exponent : head.scale_or_nan();
        }
    } else if (vector - KV_VECTORS < query_count) {
        head.store(memory.queries[(vector - KV_VECTORS) / MMA_QUERIES], (vector - KV_VECTORS) % MMA_QUERIES);
        if (threadIdx.x % HEAD_LANES == 0) {
            // The softmax works in base 2. With a softcap, that factor is applied after the tanh.
            memory.query_scales[vector - KV_VECTORS] =
                head.scale_or_nan() * (SOFTCAPPED ? args.scale / args.softcap : args.scale * LOG2_E);
        }
    }
}
__syncthreads();

// 4. This lane's two queries. Scores and sums are `mma` accumulators, so lane 4g + t holds the warp's queries g and
// g + 8, which `r` counts.

u32 lane_queries[2];
// The first and the last position that each one sees.
u32 first_keys[2];
u32 last_keys[2];
// These multiply the scores. They are 0 for a query that the block lacks.
float query_scales[2];
UNROLL
for (int r = 0; r < 2; r++) {
    lane_queries[r] = 16 * query_warp + lane / 4 + 8 * r;
    last_keys[r] = last_visible(position_of(lane_queries[r]));
    first_keys[r] = window_start(position_of(lane_queries[r]));
    query_scales[r] =
        lane_queries[r] < query_count ? memory.query_scales[lane_queries[r]] * (KV_INT8 ? 0x1p24f : 1) : 0;
}
// With KV_INT8: what the offset of the keys' bytes adds to each score.
float score_offsets[4] = {};
UNROLL
for (int step = 0; step < KV_INT8 * PADDED_DIM / 16; step++) {
    u32 q[4];
    memory.queries[query_warp].load_fragment<false>(q, step);
    mma_f16(score_offsets, q, INT8_OFFSETS, INT8_OFFSETS);
}
const u32 warp_first_position = position_of(16 * query_warp);
const u32 warp_last_position = position_of(16 * query_warp + 15);
// The last key that all of the warp's queries see, and the last that any of them sees.
const u32 warp_last_common_key = last_visible(warp_first_position);
const u32 warp_last_key = last_visible(warp_last_position);
// The index of a result in `out` and in `gate`, which lie as [row][query head][dimension].
auto output_index = [&](u32 query, u32 dimension) {
    query += first_query;
    const u64 row = span.first_row + query / GQA_GROUP;
    return (row * query_heads + kv_head * GQA_GROUP + query % GQA_GROUP) * HEAD_DIM + dimension;
};
// The denominator of a query's softmax: the sum of its keys' weights, and the weight of any sink.
auto softmax_sum = [&](u32 query, float max_score, float weight_sum) {
    if (!HAS_SINKS) {
        return weight_sum;
    }
    const float sink = args.sinks[kv_head * GQA_GROUP + (first_query + query) % GQA_GROUP];
    return __fadd_rn(weight_sum, fast_exp2(fmaf(sink, LOG2_E, -max_score)));
};
