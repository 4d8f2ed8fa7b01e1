// Flash attention over the paged cache. With DECODING, each span is one row, whose key and value are stored here too.
//
// Grid: x runs over blocks of 16 · QUERY_WARPS queries of a span (a row has GROUP), y over key/value heads, z over
// splits of the keys. Keys come in tiles of KEYS, and tiles in segments. KEY_WARPS warps share each tile.
// Order: a warp takes its keys of a segment in turn; the warps are merged in turn, and then the segments, by this block
// or by the last of the splits to finish. With FIXED_TILES in a segment, none of that depends on the batch.
//
// A value's exponent is added to its score, so that the weights stay within f16; the total takes it out again.

constexpr int QUERIES = 16 * QUERY_WARPS, TILE_BLOCKS = KEYS / 16, BLOCKS = TILE_BLOCKS / KEY_WARPS, QUADS = PADDED / 4;
constexpr float NO_PEAK = -1e30f;

struct Shared {
    union {
        Block tiles[STAGES][TILE_BLOCKS];
        // With several key warps: each one's results, then its peak and total.
        float4 results[KEY_WARPS][KEY_WARPS > 1 ? 16 : 1][QUADS + 1];
    };
    Vectors queries[QUERY_WARPS];
    float query_scales[QUERIES];
    u16 fresh[2][PADDED];  // when decoding: the row's key and value, and their scale and exponent
    float fresh_scales[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "");

// Four dimensions of a query's result so far.
struct Merged {
    float4 sum = {0, 0, 0, 0};
    float peak = NO_PEAK, total = 0;

    INLINE void add(float4 x, float other_peak, float other_total) {
        const float top = fmaxf(peak, other_peak), keep = exp2_fast(peak - top), take = exp2_fast(other_peak - top);
        auto mix = [&](float old, float x) { return fmaf(old, keep, __fmul_rn(x, take)); };
        sum = {mix(sum.x, x.x), mix(sum.y, x.y), mix(sum.z, x.z), mix(sum.w, x.w)}, total = mix(total, other_total), peak = top;
    }
};

KERNEL(THREADS, RESIDENT) {
    Shared& memory = *(Shared*)shared;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, kv_head = blockIdx.y, heads = GROUP * a.kv_cache.kv_heads;
    const u32 query_warp = warp / KEY_WARPS, key_warp = warp % KEY_WARPS;

    u32 first_query;
    Span span;
    if (DECODING) {
        constexpr u32 EACH = (GROUP + QUERIES - 1) / QUERIES;
        if (blockIdx.x / EACH >= count_of(a.batch, COUNT_OF_TOKENS)) return;
        span = a.batch.spans[blockIdx.x / EACH], first_query = blockIdx.x % EACH * QUERIES;
    } else {
        // The last queries see the most keys, so they start first.
        span = locate(a.batch, gridDim.x - 1 - blockIdx.x, GROUP, QUERIES, first_query);
        if (first_query >= span.row_count * GROUP) return await_inputs(a.batch);
    }
    const u32 queries = min(QUERIES, span.row_count * GROUP - first_query);
    auto position_of = [&](u32 query) { return span.position + (first_query + min(query, queries - 1)) / GROUP; };
    auto first_seen = [&](u32 position) { return position + 1 - min(position + 1, a.window); };
    const u32 last_key = position_of(queries - 1), first_tile = first_seen(position_of(0)) / KEYS, end_tile = last_key / KEYS + 1;
    const u32 length = FIXED_TILES ? FIXED_TILES : max((end_tile - first_tile + gridDim.z - 1) / gridDim.z, LEAST_TILES);
    const u32 origin = FIXED_TILES ? first_tile / length * length : first_tile, segments = (end_tile - origin + length - 1) / length;
    const u32 splits = min(segments, gridDim.z);
    if (blockIdx.z >= splits) return;

    u32 begin, end;
    auto fetch = [&](u32 tile) {
        if (tile < end) {
            const Block* from = kv_block(a.kv_cache, a.batch, span, kv_head, tile * KEYS);
            UNROLL for (int b = 0; b < TILE_BLOCKS; b++)
                if (tile * KEYS + b / BLOCKS * BLOCKS * 16 <= last_key)
                    copy_bytes<sizeof(Block), THREADS>(shared_address(&memory.tiles[(tile - begin) % STAGES][b]) + 16 * threadIdx.x,
                        (const u8*)(from + b) + 16 * threadIdx.x, threadIdx.x);
        }
        commit_copies();
    };
    auto open = [&](u32 segment) {
        begin = max(first_tile, origin + segment * length), end = min(end_tile, origin + (segment + 1) * length);
        UNROLL for (int i = 0; i < STAGES; i++) fetch(begin + i);
    };

    Block* fresh = nullptr;
    if (DECODING) {
        open(blockIdx.z);
        if ((segments - 1) % splits == blockIdx.z) fresh = kv_block(a.kv_cache, a.batch, span, kv_head, last_key);
        const float* gain = a.sources[threadIdx.x / 32 % 2 * 2].norm.weight;
        if (gain && 32 * lane < HEAD_DIM) prefetch(gain + 32 * lane);
    }
    await_inputs(a.batch);
    if (!DECODING) open(blockIdx.z);

    constexpr u32 ENTRIES = DECODING ? 2 : 0;
    for (u32 item = threadIdx.x / TEAM; item / (32 / TEAM) * (32 / TEAM) < ENTRIES + queries; item += THREADS / TEAM) {
        const bool is_entry = DECODING && item < 2;
        const u32 query = first_query + min(item - ENTRIES, queries - 1);
        const Head head(a.sources[is_entry ? item : 2], span.first_row + query / GROUP, is_entry ? a.kv_cache.kv_heads : heads,
            is_entry ? kv_head : kv_head * GROUP + query % GROUP, is_entry);
        if (DECODING) head.store_entry(is_entry && first_query == 0 ? fresh : nullptr, last_key % 16);
        if (is_entry) {
            UNROLL for (int i = 0; i < Head::COUNT; i++) memory.fresh[item][head.dimension(i)] = Entries::encode(head.x[i]);
            if (threadIdx.x % TEAM == 0) memory.fresh_scales[item] = item == 1 && head.finite ? head.exponent : head.scale();
        } else if (item - ENTRIES < queries) {
            head.store(memory.queries[(item - ENTRIES) / 16], (item - ENTRIES) % 16);
            if (threadIdx.x % TEAM == 0) memory.query_scales[item - ENTRIES] = head.scale() * (SOFTCAPPED ? a.scale / a.softcap : a.scale * LOG2_E);
        }
    }
    __syncthreads();

    // This lane's two queries, and the positions that they see.
    u32 own[2], lowest[2], highest[2];
    float query_scales[2];
    UNROLL for (int r = 0; r < 2; r++) {
        own[r] = 16 * query_warp + lane / 4 + 8 * r;
        highest[r] = position_of(own[r]), lowest[r] = first_seen(highest[r]);
        query_scales[r] = own[r] < queries ? memory.query_scales[own[r]] * (BYTE_CACHE ? 0x1p24f : 1) : 0;
    }
    float score_offsets[4] = {};
    UNROLL for (int s = 0; s < BYTE_CACHE * PADDED / 16; s++) {
        u32 q[4];
        memory.queries[query_warp].load<false>(q, s), mma(score_offsets, q, OFFSETS, OFFSETS);
    }
    const u32 warp_low = position_of(16 * query_warp), warp_high = position_of(16 * query_warp + 15);
    auto place = [&](u32 query, u32 dimension) {
        query += first_query;
        return ((u64)(span.first_row + query / GROUP) * heads + kv_head * GROUP + query % GROUP) * HEAD_DIM + dimension;
    };
    constexpr int HELD = DECODING ? least(GROUP, 16) : 16, OWNED = KEY_WARPS > 1 ? div_ceil(HELD * QUADS, THREADS) : 1;
    Merged merged[OWNED];
    const u32 unit = blockIdx.y * gridDim.x + blockIdx.x;
    float4* partials = a.partials + (u64)unit * a.max_segments * HELD * (QUADS + 1);

    for (u32 segment = blockIdx.z; segment < segments; segment += splits) {
        if (segment != blockIdx.z) __syncthreads(), open(segment);
        float sums[PADDED / 8][4] = {}, sum_offsets[4] = {}, peaks[2] = {NO_PEAK, NO_PEAK}, totals[2] = {};
        for (u32 tile = begin; tile < end; tile++) {
            Block* blocks = memory.tiles[(tile - begin) % STAGES];
            await_copies<STAGES - 1>();
            __syncthreads();
            if (DECODING && tile == end_tile - 1) {
                Block& block = blocks[last_key % KEYS / 16];
                for (u32 d = threadIdx.x; d < PADDED; d += THREADS)
                    block.keys.at(last_key % 16, d) = memory.fresh[0][d], block.values.at(last_key % 16, d) = memory.fresh[1][d];
                if (threadIdx.x == 0) {
                    const float exponent = memory.fresh_scales[1];
                    block.key_scales[last_key % 16] = exponent == exponent ? memory.fresh_scales[0] : exponent;
                    block.value_exponents[last_key % 16] = exponent == exponent ? exponent : 0;
                }
                __syncthreads();
            }
            blocks += key_warp * BLOCKS;
            const u32 first_key = tile * KEYS + key_warp * BLOCKS * 16, end_key = first_key + BLOCKS * 16;
            if (first_key <= warp_high && end_key > first_seen(warp_low) && 16 * query_warp < queries) {
                float scores[2 * BLOCKS][4];
                UNROLL for (int n = 0; n < 8 * BLOCKS; n++) scores[n / 4][n % 4] = BYTE_CACHE ? -score_offsets[n % 4] : 0;
                UNROLL for (int s = 0; s < PADDED / 16; s++) {
                    u32 q[4], k[4];
                    memory.queries[query_warp].load<false>(q, s);
                    UNROLL for (int b = 0; b < BLOCKS; b++) {
                        blocks[b].keys.load<false>(k, s);
                        mma(scores[2 * b], q, k[0], k[2]), mma(scores[2 * b + 1], q, k[1], k[3]);
                    }
                }
                float2 exponents[2 * BLOCKS];
                UNROLL for (int n = 0; n < 2 * BLOCKS; n++) {
                    const float2 scales = ((const float2*)blocks[n / 2].key_scales)[n % 2 * 4 + lane % 4];
                    exponents[n] = ((const float2*)blocks[n / 2].value_exponents)[n % 2 * 4 + lane % 4];
                    UNROLL for (int i = 0; i < 4; i++) {
                        const float score = __fmul_rn(scores[n][i], i % 2 ? scales.y : scales.x), exponent = i % 2 ? exponents[n].y : exponents[n].x;
                        scores[n][i] = SOFTCAPPED ? fmaf(tanhf(score * query_scales[i / 2]), a.softcap * LOG2_E, exponent) : fmaf(score, query_scales[i / 2], exponent);
                    }
                }
                if (end_key > warp_low + 1 || first_key < first_seen(warp_high)) {
                    UNROLL for (int n = 0; n < 2 * BLOCKS; n++) UNROLL for (int i = 0; i < 4; i++) {
                        const u32 key = first_key + 8 * n + lane % 4 * 2 + i % 2;
                        if (key < lowest[i / 2] || key > highest[i / 2]) scores[n][i] = MINUS_INFINITY;
                    }
                }
                float keep[2];
                UNROLL for (int r = 0; r < 2; r++) {
                    float peak = peaks[r];
                    UNROLL for (int n = 0; n < 2 * BLOCKS; n++) peak = fmaxf(peak, fmaxf(scores[n][2 * r], scores[n][2 * r + 1]));
                    peak = lanes_max<4>(peak);
                    keep[r] = exp2_fast(peaks[r] - peak), peaks[r] = peak, totals[r] = __fmul_rn(totals[r], keep[r]);
                }
                if (__any_sync(NONE, keep[0] != 1 || keep[1] != 1)) {
                    UNROLL for (int n = 0; n < PADDED / 2; n++) sums[n / 4][n % 4] *= keep[n % 4 / 2];
                    UNROLL for (int i = 0; i < 4; i++) sum_offsets[i] *= keep[i / 2];
                }
                UNROLL for (int b = 0; b < BLOCKS; b++) {
                    u32 weights[4], v[4];
                    UNROLL for (int i = 0; i < 4; i++) {
                        const int n = 2 * b + i / 2, r = i % 2;
                        const float first = exp2_fast(scores[n][2 * r] - peaks[r]), second = exp2_fast(scores[n][2 * r + 1] - peaks[r]);
                        totals[r] = fmaf(first, exp2_fast(-exponents[n].x), fmaf(second, exp2_fast(-exponents[n].y), totals[r]));
                        weights[i] = pack(first, second);
                    }
                    if (BYTE_CACHE) mma(sum_offsets, weights, OFFSETS, OFFSETS);
                    UNROLL for (int s = 0; s < PADDED / 16; s++) {
                        blocks[b].values.load<true>(v, s);
                        mma(sums[2 * s], weights, v[0], v[1]), mma(sums[2 * s + 1], weights, v[2], v[3]);
                    }
                }
            }
            __syncthreads();
            fetch(tile + STAGES);
        }

        UNROLL for (int n = 0; n < BYTE_CACHE * PADDED / 2; n++) sums[n / 4][n % 4] = __fsub_rn(sums[n / 4][n % 4], sum_offsets[n % 4]) * 0x1p24f;
        UNROLL for (int r = 0; r < 2; r++) {
            const float total = lanes_sum<4>(totals[r]);
            if (own[r] >= queries) continue;
            if (KEY_WARPS > 1) {
                float2* results = (float2*)memory.results[key_warp][own[r]];
                UNROLL for (int n = 0; n < PADDED / 8; n++) results[4 * n + lane % 4] = {sums[n][2 * r], sums[n][2 * r + 1]};
                if (lane % 4 == 0) results[2 * QUADS] = {peaks[r], total};
                continue;
            }
            const u64 at = place(own[r], lane % 4 * 2);
            const float inverse = 1 / total;
            auto real = [&](int n) { return PADDED == HEAD_DIM || n / 2 * 8 + lane % 4 * 2 + n % 2 < HEAD_DIM; };
            UNROLL for (int n = 0; n < PADDED / 4; n++) sums[n / 2][2 * r + n % 2] *= a.gate && real(n) ? inverse * a.gate[at + n / 2 * 8 + n % 2] : inverse;
            UNROLL for (int n = 0; n < PADDED / 4; n += 2) {
                const float2 pair = {sums[n / 2][2 * r], sums[n / 2][2 * r + 1]};
                if (HEAD_DIM % 2 == 0 && real(n)) *(float2*)(a.out + at + 4 * n) = pair;
                if (HEAD_DIM % 2 == 1 && real(n)) a.out[at + 4 * n] = pair.x;
                if (HEAD_DIM % 2 == 1 && real(n + 1)) a.out[at + 4 * n + 1] = pair.y;
            }
        }
        if (KEY_WARPS == 1) return;
        __syncthreads();
        UNROLL for (int i = 0; i < OWNED; i++) {
            const u32 query = (threadIdx.x + i * THREADS) / QUADS, quad = (threadIdx.x + i * THREADS) % QUADS;
            if (query >= queries) break;
            Merged warps;
            UNROLL for (int w = 0; w < KEY_WARPS; w++) {
                const float4* results = memory.results[w][query];
                warps.add(results[quad], results[QUADS].x, results[QUADS].y);
            }
            if (splits == 1) {
                merged[i].add(warps.sum, warps.peak, warps.total);
            } else {
                float4* to = partials + (segment * HELD + query) * (QUADS + 1);
                __stcg(to + quad, warps.sum);
                if (quad == 0) __stcg(to + QUADS, float4{warps.peak, warps.total, 0, 0});
            }
        }
    }

    if (splits > 1 && !is_last_block(a.counters + unit, splits)) return;
    // Loads are apart from all else, so that they are in flight together. A thread with no query repeats the last.
    auto query_of = [&](int i) { return min((threadIdx.x + i * THREADS) / QUADS, queries - 1); };
    auto quad_of = [&](int i) { return (threadIdx.x + i * THREADS) % QUADS; };
    float gates[OWNED][4];
    UNROLL for (int i = 0; i < OWNED; i++) UNROLL for (int c = 0; c < 4; c++)
        gates[i][c] = a.gate && 4 * quad_of(i) + c < HEAD_DIM ? a.gate[place(query_of(i), 4 * quad_of(i)) + c] : 1;
    constexpr int TOGETHER = OWNED == 1 ? 17 : div_ceil(12, OWNED);
    for (u32 first = 0; splits > 1 && first < segments; first += TOGETHER) {
        float4 sums[OWNED][TOGETHER];
        float2 tails[OWNED][TOGETHER];
        UNROLL for (int i = 0; i < OWNED; i++) UNROLL for (int n = 0; n < TOGETHER; n++) {
            const float4* from = partials + (min(first + n, segments - 1) * HELD + query_of(i)) * (QUADS + 1);
            sums[i][n] = __ldcg(from + quad_of(i)), tails[i][n] = __ldcg((const float2*)(from + QUADS));
        }
        UNROLL for (int n = 0; n < TOGETHER; n++) UNROLL for (int i = 0; i < OWNED; i++)
            if (first + n < segments) merged[i].add(sums[i][n], tails[i][n].x, tails[i][n].y);
    }
    UNROLL for (int i = 0; i < OWNED; i++) {
        if (threadIdx.x + i * THREADS >= queries * QUADS) break;
        const float inverse = 1 / merged[i].total, sum[4] = {merged[i].sum.x, merged[i].sum.y, merged[i].sum.z, merged[i].sum.w};
        float* out = a.out + place(query_of(i), 4 * quad_of(i));
        UNROLL for (int c = 0; c < 4; c++) if (4 * quad_of(i) + c < HEAD_DIM) out[c] = sum[c] * inverse * gates[i][c];
    }
}
