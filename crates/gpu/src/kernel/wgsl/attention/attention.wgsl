// Attention over the paged KV cache, with an online softmax as in FlashAttention. It also applies the norm and
// RoPE to the queries. With GQA, each row has GQA_GROUP queries for a KV head, and a block's queries share their loads.
//
// Layout: `kv_cache.wgsl` has that of the KV cache, and `segments.wgsl` that of the partial results.
//
// Grid: x runs over blocks of QUERIES queries of a span, y over KV heads, and z over splits, which take the segments of
// keys in turn. With more than one split (split-K, as in flash-decoding), `merge.wgsl` follows.
// A block is four quarters of PAGE_TOKENS lanes, and takes a page at a time. For the scores, each lane has one key, and
// each quarter a quarter of its dimensions. For the values, each quarter has 16 positions, and each lane two of every
// 128 dimensions.
//
// Order: the pages of a segment in turn, then the quarters, and then the segments in turn. That does not depend on the
// batch.
//
// Constants, beside those of `head_vector.wgsl`:
//   DECODING     whether a block's queries are of one row
//   STORES_KV    whether that row is a whole span, whose key and value this kernel also stores
//   SPARSE       See `sparse.wgsl`. A key's position is then its index among those that the row sees.
//   BIDIRECTIONAL  whether a query also sees rows after its own, as many as the batch metadata says
//   SOFTCAPPED   whether the scores go through a softcap
//   KEY_PIECES   the pieces of 16 bytes that a thread loads of its key
//   VALUE_PAIRS  the pairs of dimensions that a thread loads of each value
//   OUTPUT_DIMS  the dimensions of each result that a thread merges and stores

#include "attention/head_vector.wgsl"
#include "attention/segments.wgsl"
#include "attention/sparse.wgsl"
#include "common/activation.wgsl"
#include "common/batch.wgsl"

// With STORES_KV, the first two of `heads` are the new key and value. The queries follow.
const NEW_KV_HEADS = 2u * STORES_KV;
// The index of the queries in `args.sources`, after the keys and the values.
const QUERY_SOURCE = 2u;
// Where the sums of the weights lie in `quarter_sums`.
const WEIGHT_SUMS = 4u * PADDED_DIM;

// For a page, each quarter's share of the scores, as [query][quarter][key]. At the end of a segment it holds one
// query's weighted values, as [quarter][dimension], and then each quarter's sum of the weights.
var<workgroup> quarter_sums: array<f32, max(QUERIES * THREADS, 4u * PADDED_DIM + 4u)>;
// A page's scores, and then their weights, as [query][key].
var<workgroup> scores: array<f32, QUERIES * PAGE_TOKENS>;
// The greatest of each 16 scores.
var<workgroup> score_maxima: array<f32, QUERIES * 4u>;
var<workgroup> value_scales: array<f32, PAGE_TOKENS>;

// Widens four signed bytes. This is cheaper than `unpack4x8snorm`, which also divides and clamps.
fn unpack_bytes(bytes: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(vec4(bytes) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

// The last position that a query at this position of a span sees.
fn last_visible(span: Span, position: u32) -> u32 {
    #if BIDIRECTIONAL
        return position + min(row_at(span.first_row + position - span.position).rows_ahead, args.max_ahead);
    #else
        return position;
    #end
}

@compute @workgroup_size(THREADS)
fn main_kernel(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    // The block finds its span, its queries, and the keys that they see. A span's queries are [row][GQA_GROUP].
    #if DECODING
        let span_and_query = vec2(
            block.x / div_ceil(GQA_GROUP, QUERIES),
            block.x % div_ceil(GQA_GROUP, QUERIES) * QUERIES,
        );
        if span_and_query.x >= as_uniform(thread, count_of(COUNT_OF_TOKENS)) {
            return;
        }
    #else
        let span_and_query = find_span(block.x, GQA_GROUP, QUERIES);
    #end
    #if SPARSE
        // The row becomes a span of its own.
        let own_row = row_at(span_and_query.x);
        var span = span_at(own_row.span);
        span.first_row = span_and_query.x;
        span.row_count = 1u;
        span.position = as_uniform(thread, last_seen_index(own_row.position));
    #else
        let span = uniform_span_at(thread, span_and_query.x);
    #end
    let first_query = as_uniform(thread, span_and_query.y);
    if first_query >= span.row_count * GQA_GROUP {
        return;
    }
    let last_query = min(first_query + QUERIES, span.row_count * GQA_GROUP) - 1u;
    let kv_head = block.y;
    let first_key = first_visible(span.position + first_query / GQA_GROUP);
    #if BIDIRECTIONAL
        let last_key = as_uniform(thread, last_visible(span, span.position + last_query / GQA_GROUP));
    #else
        let last_key = span.position + last_query / GQA_GROUP;
    #end
    let first_segment = first_key / SEGMENT_KEYS;
    let segment_count = last_key / SEGMENT_KEYS + 1u - first_segment;
    let split = block.z;
    if split >= segment_count {
        return;
    }

    // Each team loads a head. One past the last query repeats that.
    let team = thread / HEAD_LANES;
    let is_new_kv = team < NEW_KV_HEADS;
    let team_query = min(first_query + max(team, NEW_KV_HEADS) - NEW_KV_HEADS, last_query);
    let team_row = span.first_row + team_query / GQA_GROUP;
    let kv_index = team_row * args.kv_cache.kv_heads + kv_head;
    let head_index = select(kv_index * GQA_GROUP + team_query % GQA_GROUP, kv_index, is_new_kv);
    load_heads(thread, args.sources[select(QUERY_SOURCE, team, is_new_kv)], team_row, head_index * HEAD_DIM);
    #if STORES_KV
        // Only the split with the last segment reads the new key and value, so that one stores them.
        if is_new_kv && (segment_count - 1u) % grid.z == split {
            store_to_cache(thread, find_page(span, kv_head, last_key), last_key % PAGE_TOKENS);
        }
        storageBarrier();
    #end

    let lane = thread % PAGE_TOKENS;
    let quarter = thread / PAGE_TOKENS;
    var merged: array<SoftmaxState, QUERIES * OUTPUT_DIMS>;
    #for q QUERIES
        #for i OUTPUT_DIMS
            merged[$q * OUTPUT_DIMS + $i] = SoftmaxState(0.0, LOWEST_SCORE, 0.0);
        #end
    #end
    for (var segment = split; segment < segment_count; segment += grid.z) {
        #for q QUERIES
            var max_score_$q = LOWEST_SCORE;
            var weight_sum_$q = 0.0;
            #for pair VALUE_PAIRS
                var value_sum_$q_$pair = vec2<f32>();
            #end
        #end
        let end_key = min((first_segment + segment + 1u) * SEGMENT_KEYS, last_key + 1u);
        let start_key = max((first_segment + segment) * SEGMENT_KEYS, first_key / PAGE_TOKENS * PAGE_TOKENS);
        for (var page_key = start_key; page_key < end_key; page_key += PAGE_TOKENS) {
            // All loads from the page come first, so that they are in flight together.
            #if SPARSE
                let seen_key = seen_position(span.first_row, own_row.position, page_key + lane);
                let page = find_page(span, kv_head, seen_key);
                let slot = seen_key % PAGE_TOKENS;
                // Four values from a multiple of four on lie together.
                var value_runs: array<u32, 4>;
                #for run 4
                    let seen_$run =
                        seen_position(span.first_row, own_row.position, page_key + 16u * quarter + 4u * $run);
                    value_runs[$run] = find_page(span, kv_head, seen_$run) + (seen_$run % PAGE_TOKENS & ~3u) * KV_WORDS;
                #end
            #else
                let page = find_page(span, kv_head, page_key);
                let slot = lane;
            #end
            #for p KEY_PIECES
                let piece_$p = 4u * $p + quarter;
                let key_$p = kv_cache_vectors[page / 4u + min(piece_$p, KV_PIECES - 1u) * PAGE_TOKENS + slot];
            #end
            #for k 16
                #if SPARSE
                    let value_start_$k = value_runs[$k / 4] + VALUES_START + $k % 4u * KV_WORDS;
                #else
                    let value_start_$k = page + VALUES_START + (16u * quarter + $k) * KV_WORDS;
                #end
                #for pair VALUE_PAIRS
                    let value_word_$k_$pair = min((lane + $pair * PAGE_TOKENS) >> KV_INT8, KV_WORDS - 1u);
                    #if VALUES_ARE_KEYS
                        let key_piece_$k_$pair = value_word_$k_$pair / 4u * PAGE_TOKENS + 16u * quarter + $k;
                        let value_$k_$pair = kv_cache[page + 4u * key_piece_$k_$pair + value_word_$k_$pair % 4u];
                    #else
                        let value_$k_$pair = kv_cache[value_start_$k + value_word_$k_$pair];
                    #end
                #end
            #end
            let key_scale = bitcast<f32>(kv_cache[page + SCALES_START + slot]) * args.scale;
            let value_scale = bitcast<f32>(kv_cache[page + SCALES_START + PAGE_TOKENS + slot]);
            let key_position = page_key + lane;

            // Each thread multiplies its pieces of its key by each query.
            #for q QUERIES
            {
                const QUERY_START = (NEW_KV_HEADS + $q) * HEAD_VECTORS;
                var sum = vec4<f32>();
                #for p KEY_PIECES
                    if piece_$p < KV_PIECES {
                        #if KV_INT8
                            #for i 4
                                sum = fma(unpack_bytes(key_$p[$i]), heads[QUERY_START + 4u * piece_$p + $i], sum);
                            #end
                        #else
                            let index = QUERY_START + 2u * piece_$p;
                            let low = vec4(unpack2x16float(key_$p.x), unpack2x16float(key_$p.y));
                            sum = fma(low, heads[index], sum);
                            let high = vec4(unpack2x16float(key_$p.z), unpack2x16float(key_$p.w));
                            sum = fma(high, heads[index + 1u], sum);
                        #end
                    }
                #end
                quarter_sums[$q * THREADS + thread] = sum_of_four(sum);
            }
            #end
            workgroupBarrier();

            // The quarters' shares become scores. A masked position holds whatever an earlier sequence left there, so
            // its score and its value's scale are replaced, and never merely multiplied by zero.
            if quarter == 0u {
                value_scales[lane] = select(0.0, value_scale, key_position >= first_key && key_position <= last_key);
            }
            for (var query = quarter; query < QUERIES; query += 4u) {
                let index = query * THREADS + lane;
                let shares = vec4(
                    quarter_sums[index],
                    quarter_sums[index + PAGE_TOKENS],
                    quarter_sums[index + 2u * PAGE_TOKENS],
                    quarter_sums[index + 3u * PAGE_TOKENS],
                );
                var score = sum_of_four(shares) * key_scale;
                #if SOFTCAPPED
                    score = activate(SOFTCAP, args.softcap, score);
                #end
                let position = span.position + min(first_query + query, last_query) / GQA_GROUP;
                // A masked score is far below even LOWEST_SCORE, so that its weight is always 0.
                scores[query * PAGE_TOKENS + lane] = select(
                    2.0 * LOWEST_SCORE,
                    score * LOG2_E,
                    key_position >= first_visible(position) && key_position <= last_visible(span, position),
                );
            }
            workgroupBarrier();
            if thread < 4u * QUERIES {
                var max_score = LOWEST_SCORE;
                for (var i = 0u; i < 16u; i++) {
                    max_score = max(max_score, scores[16u * thread + (i + thread) % 16u]);
                }
                // Whole maxima make each rescaling exact, so it cannot matter which multiplications a compiler fuses.
                score_maxima[thread] = ceil(max_score);
            }
            workgroupBarrier();

            // The online softmax rescales the sums to the new maximum, and turns the scores into weights.
            #for q QUERIES
            {
                let first_max = max(score_maxima[4 * $q], score_maxima[4 * $q + 1]);
                let second_max = max(score_maxima[4 * $q + 2], score_maxima[4 * $q + 3]);
                let new_max = max(max_score_$q, max(first_max, second_max));
                let rescale = exp2(max_score_$q - new_max);
                max_score_$q = new_max;
                weight_sum_$q *= rescale;
                #for pair VALUE_PAIRS
                    value_sum_$q_$pair *= rescale;
                #end
                if quarter == $q % 4u {
                    scores[$q * PAGE_TOKENS + lane] = exp2(scores[$q * PAGE_TOKENS + lane] - new_max);
                }
            }
            #end
            workgroupBarrier();

            // Each quarter adds up its 16 values, times their weights.
            #for k 16
            {
                #for pair VALUE_PAIRS
                    #if KV_INT8
                        let unscaled_$pair = unpack_bytes(value_$k_$pair >> (16u * (lane % 2u))).xy;
                    #else
                        let unscaled_$pair = unpack2x16float(value_$k_$pair);
                    #end
                    let scaled_$pair = unscaled_$pair * value_scales[16u * quarter + $k];
                #end
                #for q QUERIES
                    let weight_$q = scores[$q * PAGE_TOKENS + 16u * quarter + $k];
                    weight_sum_$q += weight_$q;
                    #for pair VALUE_PAIRS
                        value_sum_$q_$pair = fma(scaled_$pair, vec2(weight_$q), value_sum_$q_$pair);
                    #end
                #end
            }
            #end
        }

        // For each query the quarters are added. The segment's result is merged here, or left for `merge.wgsl`.
        #for q QUERIES
            if first_query + $q <= last_query {
                #for pair VALUE_PAIRS
                    if lane + $pair * PAGE_TOKENS < PADDED_DIM / 2u {
                        let index = quarter * PADDED_DIM + 2u * (lane + $pair * PAGE_TOKENS);
                        quarter_sums[index] = value_sum_$q_$pair.x;
                        quarter_sums[index + 1u] = value_sum_$q_$pair.y;
                    }
                #end
                if lane == 0u {
                    quarter_sums[WEIGHT_SUMS + quarter] = weight_sum_$q;
                }
                workgroupBarrier();
                let weight_sum = sum_of_four(vec4(
                    quarter_sums[WEIGHT_SUMS],
                    quarter_sums[WEIGHT_SUMS + 1u],
                    quarter_sums[WEIGHT_SUMS + 2u],
                    quarter_sums[WEIGHT_SUMS + 3u],
                ));
                // Only blocks of one row are split, so the query is one of the first row's.
                let partial = partial_start(span.first_row, kv_head * GQA_GROUP + first_query + $q, segment);
                #for i OUTPUT_DIMS
                    if thread + $i * THREADS < PADDED_DIM {
                        const INDEX = $q * OUTPUT_DIMS + $i;
                        let dim = thread + $i * THREADS;
                        let value_sum = sum_of_four(vec4(
                            quarter_sums[dim],
                            quarter_sums[PADDED_DIM + dim],
                            quarter_sums[2u * PADDED_DIM + dim],
                            quarter_sums[3u * PADDED_DIM + dim],
                        ));
                        merged[INDEX] = merge_softmax(merged[INDEX], SoftmaxState(value_sum, max_score_$q, weight_sum));
                        if grid.z > 1u {
                            store_float(args.partials, partial + dim, value_sum);
                        }
                    }
                #end
                if grid.z > 1u && thread < 2u {
                    let max_or_sum = select(max_score_$q, weight_sum, thread == 1u);
                    store_float(args.partials, partial + PADDED_DIM + thread, max_or_sum);
                }
                workgroupBarrier();
            }
        #end
    }

    if grid.z > 1u {
        return;
    }
    #for q QUERIES
        #for i OUTPUT_DIMS
            if first_query + $q <= last_query {
                let row = span.first_row + (first_query + $q) / GQA_GROUP;
                let query_head = kv_head * GQA_GROUP + (first_query + $q) % GQA_GROUP;
                store_output(row, query_head, thread + $i * THREADS, merged[$q * OUTPUT_DIMS + $i]);
            }
        #end
    #end
}
