// The main loop of `attention.cu`: the online softmax of each warp's 16 queries over the tiles of one segment. It
// updates `sums`, `sum_offsets`, `max_scores` and `weight_sums`.
//
// Each value was stored with a scale of its own. Its exponent is added to its key's score, so that the softmax weights
// undo that scale and still fit f16. The softmax's sum takes the exponent out again.
for (u32 tile = segment_begin; tile < segment_end; tile++) {
    Tile& stage = memory.tiles[(tile - segment_begin) % STAGES];
    cp_async_wait<STAGES - REFILLS_LATE - 1>();
#if USES_WGMMA
    fence_async_proxy();
    __syncthreads();
#else
    __syncthreads();
    if (STORES_KV && tile == end_tile - 1) {
        // The last tile may have been fetched before the row's own key and value were in the KV cache.
        KvBlock& block = stage.blocks[last_key % TILE_KEYS / 16];
        for (u32 dimension = threadIdx.x; dimension < PADDED_DIM; dimension += THREADS) {
            block.keys.at(last_key % 16, dimension) = memory.new_kv[0][dimension];
            block.values.at(last_key % 16, dimension) = memory.new_kv[1][dimension];
        }
        if (threadIdx.x == 0) {
            // As in the cache, a value that is not finite passes its NaN on to the key's scale.
            const float exponent = memory.new_kv_scales[1];
            block.key_scales[last_key % 16] = exponent == exponent ? memory.new_kv_scales[0] : exponent;
            block.value_exponents[last_key % 16] = exponent == exponent ? exponent : 0;
        }
        __syncthreads();
    }
#endif

    // A warp that multiplies by itself skips its keys of the tile if none of its queries sees any.
    const auto* blocks = stage.blocks + key_warp * WARP_KV_BLOCKS;
    const u32 first_key = tile * TILE_KEYS + key_warp * WARP_KV_BLOCKS * 16;
    const u32 end_key = first_key + WARP_KV_BLOCKS * 16;
    if (USES_WGMMA
        || (first_key <= warp_last_key && end_key > window_start(warp_first_position)
            && 16 * query_warp < query_count)) {
        // 1. Q · Kᵀ of the vectors as they are stored, with an accumulator for each 8 keys.
        float scores[2 * WARP_KV_BLOCKS][4];
        UNROLL
        for (int i = 0; i < 8 * WARP_KV_BLOCKS; i++) {
            scores[i / 4][i % 4] = KV_INT8 ? -score_offsets[i % 4] : 0;
        }
#if USES_WGMMA
        start_adding_scores(scores, memory.queries[query_warp / 4], stage);
        if (REFILLS_LATE) {
            fetch_tile(tile + STAGES - 1);
        }
        wait_for_sums(scores);
#else
        UNROLL
        for (int step = 0; step < PADDED_DIM / 16; step++) {
            u32 q[4];
            u32 k[4];
            memory.queries[query_warp].load_fragment<false>(q, step);
            UNROLL
            for (int b = 0; b < WARP_KV_BLOCKS; b++) {
                blocks[b].keys.load_fragment<false>(k, step);
                mma_f16(scores[2 * b], q, k[0], k[2]);
                mma_f16(scores[2 * b + 1], q, k[1], k[3]);
            }
        }
#endif

        // 2. The scales of the keys and the queries, any softcap, and the values' exponents.
        float2 exponents[2 * WARP_KV_BLOCKS];
        UNROLL
        for (int n = 0; n < 2 * WARP_KV_BLOCKS; n++) {
            const float2 key_scales = ((const float2*)blocks[n / 2].key_scales)[n % 2 * 4 + lane % 4];
            exponents[n] = ((const float2*)blocks[n / 2].value_exponents)[n % 2 * 4 + lane % 4];
            UNROLL
            for (int i = 0; i < 4; i++) {
                const float score = __fmul_rn(scores[n][i], i % 2 ? key_scales.y : key_scales.x);
                const float exponent = i % 2 ? exponents[n].y : exponents[n].x;
                scores[n][i] = SOFTCAPPED ? fmaf(tanhf(score * query_scales[i / 2]), args.softcap * LOG2_E, exponent)
                                          : fmaf(score, query_scales[i / 2], exponent);
            }
        }

        // 3. The causal mask and the sliding window, unless all of the warp's queries see all of its keys.
        if (end_key > warp_last_common_key + 1 || first_key < window_start(warp_last_position)) {
            UNROLL
            for (int n = 0; n < 2 * WARP_KV_BLOCKS; n++) {
                UNROLL
                for (int i = 0; i < 4; i++) {
                    const u32 key = first_key + 8 * n + lane % 4 * 2 + i % 2;
                    if (key < first_keys[i / 2] || key > last_keys[i / 2]) {
                        scores[n][i] = MINUS_INFINITY;
                    }
                }
            }
        }

        // 4. The greatest scores rise to cover this tile, and what has been summed is scaled down to suit.
        float factors[2];
        UNROLL
        for (int r = 0; r < 2; r++) {
            float max_score = max_scores[r];
            UNROLL
            for (int n = 0; n < 2 * WARP_KV_BLOCKS; n++) {
                max_score = fmaxf(max_score, fmaxf(scores[n][2 * r], scores[n][2 * r + 1]));
            }
            max_score = warp_reduce_max<4>(max_score);
            factors[r] = fast_exp2(max_scores[r] - max_score);
            max_scores[r] = max_score;
            weight_sums[r] = __fmul_rn(weight_sums[r], factors[r]);
        }
        if (__any_sync(FULL_WARP, factors[0] != 1 || factors[1] != 1)) {
            UNROLL
            for (int i = 0; i < WARP_DIMS / 2; i++) {
                sums[i / 4][i % 4] *= factors[i % 4 / 2];
            }
            UNROLL
            for (int i = 0; i < 4; i++) {
                sum_offsets[i] *= factors[i / 2];
            }
        }

        // 5. The scores become the weights P, and P · V is added to the sums.
        u32 weights[WARP_KV_BLOCKS][4];
        UNROLL
        for (int b = 0; b < WARP_KV_BLOCKS; b++) {
            UNROLL
            for (int i = 0; i < 4; i++) {
                const int n = 2 * b + i / 2;
                const int r = i % 2;
                const float first = fast_exp2(scores[n][2 * r] - max_scores[r]);
                const float second = fast_exp2(scores[n][2 * r + 1] - max_scores[r]);
                weight_sums[r] =
                    fmaf(first, fast_exp2(-exponents[n].x), fmaf(second, fast_exp2(-exponents[n].y), weight_sums[r]));
                weights[b][i] = pack_half2(first, second);
            }
#if !USES_WGMMA
            if (KV_INT8) {
                mma_f16(sum_offsets, weights[b], INT8_OFFSETS, INT8_OFFSETS);
            }
            UNROLL
            for (int step = 0; step < WARP_DIMS / 16; step++) {
                u32 v[4];
                blocks[b].values.load_fragment<true>(v, warp_dimension / 16 + step);
                mma_f16(sums[2 * step], weights[b], v[0], v[1]);
                mma_f16(sums[2 * step + 1], weights[b], v[2], v[3]);
            }
#endif
        }
#if USES_WGMMA
        add_values(sums, weights, stage, warp_dimension);
#endif
    }
    if (!REFILLS_LATE) {
        __syncthreads();
        fetch_tile(tile + STAGES);
    }
}
