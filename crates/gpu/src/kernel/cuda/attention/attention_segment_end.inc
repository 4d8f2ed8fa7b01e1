// What `attention.cu` does with the `sums` of a finished segment. Without MERGES there is only one segment, so each
// warp writes its own results and the kernel ends. Otherwise they are merged by way of shared memory.
{
    // With KV_INT8, the bytes' offset and their factor of 2^−24 are taken out.
    UNROLL
    for (int i = 0; i < KV_INT8 * WARP_DIMS / 2; i++) {
        sums[i / 4][i % 4] = __fsub_rn(sums[i / 4][i % 4], sum_offsets[i % 4]) * 0x1p24f;
    }
    UNROLL
    for (int r = 0; r < 2; r++) {
        const float weight_sum = warp_reduce_sum<4>(weight_sums[r]);
        if (lane_queries[r] >= query_count) {
            continue;
        }
        if (MERGES) {
            float2* results = (float2*)memory.results[key_warp][lane_queries[r]];
            UNROLL
            for (int n = 0; n < WARP_DIMS / 8; n++) {
                results[warp_dimension / 2 + 4 * n + lane % 4] = {sums[n][2 * r], sums[n][2 * r + 1]};
            }
            if (lane % 4 == 0 && warp_dimension == 0) {
                results[2 * RESULT_PIECES] = {max_scores[r], weight_sum};
            }
            continue;
        }

        const u32 lane_dimension = warp_dimension + lane % 4 * 2;
        const u64 index = output_index(lane_queries[r], lane_dimension);
        const float inverse = 1 / softmax_sum(lane_queries[r], max_scores[r], weight_sum);
        // `i` counts the lane's dimensions, of which it has two in each eight.
        auto exists = [&](int i) { return PADDED_DIM == HEAD_DIM || i / 2 * 8 + lane_dimension + i % 2 < HEAD_DIM; };
        UNROLL
        for (int i = 0; i < WARP_DIMS / 4; i++) {
            sums[i / 2][2 * r + i % 2] *=
                args.gate && exists(i) ? inverse * args.gate[index + i / 2 * 8 + i % 2] : inverse;
        }
        UNROLL
        for (int i = 0; i < WARP_DIMS / 4; i += 2) {
            const float2 pair = {sums[i / 2][2 * r], sums[i / 2][2 * r + 1]};
            if (HEAD_DIM % 2 == 0 && exists(i)) {
                *(float2*)(args.out + index + 4 * i) = pair;
            }
            if (HEAD_DIM % 2 == 1 && exists(i)) {
                args.out[index + 4 * i] = pair.x;
            }
            if (HEAD_DIM % 2 == 1 && exists(i + 1)) {
                args.out[index + 4 * i + 1] = pair.y;
            }
        }
    }
    if (!MERGES) {
        return;
    }
    __syncthreads();

    // The pieces of the results, as [query][piece], are dealt to the threads in turn. A block that is the only split
    // goes on to merge them with its earlier segments, and any other writes them to `partials`.
    UNROLL
    for (int i = 0; i < THREAD_PIECES; i++) {
        const u32 query = (threadIdx.x + i * THREADS) / RESULT_PIECES;
        const u32 piece = (threadIdx.x + i * THREADS) % RESULT_PIECES;
        if (query >= query_count) {
            break;
        }
        PartialResult result;
        UNROLL
        for (int w = 0; w < KEY_WARPS; w++) {
            const float4* pieces = memory.results[w][query];
            result.merge(pieces[piece], pieces[RESULT_PIECES].x, pieces[RESULT_PIECES].y);
        }
        if (splits == 1) {
            merged[i].merge(result.sum, result.max_score, result.weight_sum);
        } else {
            float4* pieces = partials + (segment * MERGED_QUERIES + query) * (RESULT_PIECES + 1);
            __stcg(pieces + piece, result.sum);
            if (piece == 0) {
                __stcg(pieces + RESULT_PIECES, float4{result.max_score, result.weight_sum, 0, 0});
            }
        }
    }
}
