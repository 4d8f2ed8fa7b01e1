// The epilogue of `attention.cu`, with MERGES. The last split to finish merges the `partials` of all segments
// into `merged`. Then it divides by the softmax's sum, applies any gate, and writes the results.
//
// The loads come before all else, so that they are in flight together.

if (splits > 1 && !is_last_block(args.counters + split_group, splits)) {
    return;
}
// `i` counts this thread's pieces. A thread that has no query repeats the last one.
auto query_of = [&](int i) { return min((threadIdx.x + i * THREADS) / RESULT_PIECES, query_count - 1); };
auto piece_of = [&](int i) { return (threadIdx.x + i * THREADS) % RESULT_PIECES; };
float gates[THREAD_PIECES][4];
UNROLL
for (int i = 0; i < THREAD_PIECES; i++) {
    UNROLL
    for (int c = 0; c < 4; c++) {
        gates[i][c] =
            args.gate && 4 * piece_of(i) + c < HEAD_DIM ? args.gate[output_index(query_of(i), 4 * piece_of(i)) + c] : 1;
    }
}

constexpr int LOADED_SEGMENTS = THREAD_PIECES == 1 ? 17 : div_ceil(12, THREAD_PIECES);
for (u32 first = 0; splits > 1 && first < segments; first += LOADED_SEGMENTS) {
    float4 sums[THREAD_PIECES][LOADED_SEGMENTS];
    // The greatest score and the softmax sum.
    float2 statistics[THREAD_PIECES][LOADED_SEGMENTS];
    UNROLL
    for (int i = 0; i < THREAD_PIECES; i++) {
        UNROLL
        for (int n = 0; n < LOADED_SEGMENTS; n++) {
            const u32 segment = min(first + n, segments - 1);
            const float4* pieces = partials + (segment * MERGED_QUERIES + query_of(i)) * (RESULT_PIECES + 1);
            sums[i][n] = __ldcg(pieces + piece_of(i));
            statistics[i][n] = __ldcg((const float2*)(pieces + RESULT_PIECES));
        }
    }
    UNROLL
    for (int n = 0; n < LOADED_SEGMENTS; n++) {
        UNROLL
        for (int i = 0; i < THREAD_PIECES; i++) {
            if (first + n < segments) {
                merged[i].merge(sums[i][n], statistics[i][n].x, statistics[i][n].y);
            }
        }
    }
}

UNROLL
for (int i = 0; i < THREAD_PIECES; i++) {
    if (threadIdx.x + i * THREADS >= query_count * RESULT_PIECES) {
        break;
    }
    const float inverse = 1 / softmax_sum(query_of(i), merged[i].max_score, merged[i].weight_sum);
    const float sums[4] = {merged[i].sum.x, merged[i].sum.y, merged[i].sum.z, merged[i].sum.w};
    float* out = args.out + output_index(query_of(i), 4 * piece_of(i));
    UNROLL
    for (int c = 0; c < 4; c++) {
        if (4 * piece_of(i) + c < HEAD_DIM) {
            out[c] = sums[c] * inverse * gates[i][c];
        }
    }
}
