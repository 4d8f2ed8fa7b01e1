// Flash attention over the paged KV cache, with grouped-query attention (GQA). It normalises and rotates the queries
// first, and multiplies the result by any gate. `kv_cache.cuh` has the layout of the cache.
//
// Grid: x runs over blocks of BLOCK_QUERIES queries of a span, in which each row has GQA_GROUP queries. y runs over
// KV heads, and z over the splits of the keys, as in flash decoding. Keys come in tiles, and tiles in segments, which
// are dealt to the splits in turn.
//
// Order: a warp takes its keys of a segment in turn. The warps are merged in turn, and then the segments, by the one
// block that has them all or else by the last of the splits to finish.
//
// Constants:
//   HEAD_DIM, ROPE_PAIRS, HEAD_LANES, KV_INT8, VALUES_ARE_KEYS
//                        See `head_vector.cuh` and `kv_cache.cuh`.
//   GQA_GROUP            the query heads of each KV head
//   DECODING             A block's queries are of one row. Unless SPARSE, that row is a whole span, and this kernel
//                        also writes its key and value to the KV cache.
//   SPARSE, BLOCK_LEN, KEPT_BLOCKS
//                        See `sparse.cuh`. A key's position is then its index among those that the row sees.
//   BIDIRECTIONAL        whether a query also sees rows after its own, as many as the batch metadata says
//   SOFTCAPPED           whether the scores go through `softcap · tanh(score / softcap)`
//   HAS_SINKS            whether each query head has a sink, which joins the softmax's sum last
//   TILE_KEYS            the keys in a tile
//   STAGES               the tiles in the cp.async pipeline
//   QUERY_WARPS          the warps that have different queries, 16 each
//   BLOCK_QUERIES        the queries of those warps; fewer than 16 where a few wide heads must spread over the GPU
//   USES_WGMMA           whether the matmuls are those of `attention_wgmma.cuh`
//   KEY_WARPS            the warps that have the same queries, and share each tile's keys
//   VALUE_WARPS          the warps that have the same queries and keys, and share the results' dimensions
//   MIN_SEGMENT_TILES    the fewest tiles that are worth a segment
//   FIXED_SEGMENT_TILES  Unless it is 0, a segment has so many tiles, and then the order does not depend on the batch.

#include "attention/attention_shape.cuh"
#include "attention/head_vector.cuh"
#include "attention/sparse.cuh"
#include "common/batch.cuh"
#include "common/cp_async.cuh"
#include "common/pdl.cuh"

constexpr bool STORES_KV = DECODING && !SPARSE;
// The order of `args.sources`, which begins with the keys.
constexpr u32 VALUE_SOURCE = 1;
constexpr u32 QUERY_SOURCE = 2;

// Four dimensions of a query's result over some of its keys. Both sums are relative to the greatest score.
struct PartialResult {
    float4 sum = {0, 0, 0, 0};
    float max_score = NO_MAX_SCORE;
    float weight_sum = 0;

    // Takes in the result over some other keys.
    INLINE void merge(float4 other_sum, float other_max_score, float other_weight_sum) {
        const float new_max_score = fmaxf(max_score, other_max_score);
        const float factor = fast_exp2(max_score - new_max_score);
        const float other_factor = fast_exp2(other_max_score - new_max_score);
        auto mix = [&](float x, float other) { return fmaf(x, factor, __fmul_rn(other, other_factor)); };
        sum = {mix(sum.x, other_sum.x), mix(sum.y, other_sum.y), mix(sum.z, other_sum.z), mix(sum.w, other_sum.w)};
        weight_sum = mix(weight_sum, other_weight_sum);
        max_score = new_max_score;
    }
};

KERNEL(THREADS, BLOCKS_PER_SM) {
#include "attention/attention_prologue.inc"

    // This thread's pieces of the results over the block's segments so far, if it is the only split.
    PartialResult merged[THREAD_PIECES];
    // The index of the group of blocks that differ only in their split, and that group's results as
    // [segment][query][piece]. After a query's pieces come its greatest score and its softmax sum.
    const u32 split_group = blockIdx.y * gridDim.x + blockIdx.x;
    float4* partials = args.partials + (u64)split_group * args.max_segments * MERGED_QUERIES * (RESULT_PIECES + 1);

    for (u32 segment = blockIdx.z; segment < segments; segment += splits) {
        if (segment != blockIdx.z) {
            __syncthreads();
            start_segment(segment);
        }
        // The state of this warp's online softmax. The sums are relative to the greatest scores so far.
        // `sums` are the weighted values, with an accumulator for each 8 dimensions. With KV_INT8, `sum_offsets` is
        // what the bytes' offset has added to each. `weight_sums` is this lane's share of the denominators.
        float sums[WARP_DIMS / 8][4] = {};
        float sum_offsets[4] = {};
        float max_scores[2] = {NO_MAX_SCORE, NO_MAX_SCORE};
        float weight_sums[2] = {};
#include "attention/attention_main_loop.inc"

#include "attention/attention_segment_end.inc"
    }

#include "attention/attention_epilogue.inc"
}
