// What `attention.wgsl` and `merge.wgsl` share: the results of segments of keys, and how they are merged.
//
// Segments have SEGMENT_KEYS positions, counted from the start of the sequence. Whichever kernel merges them does so in
// their order, so the result does not depend on how many blocks shared them.
//
// `args.partials` is [row][query head][segment][PADDED_DIM + 4]. Each entry has the sum of the weighted values, then
// the greatest score, then the sum of the weights, and two numbers of padding.
//
// With HAS_SINKS, each query head's sink joins the sum of the weights last.

#include "common/math.wgsl"
#include "common/prelude.wgsl"

// Stands for −∞ as the greatest of no scores.
const LOWEST_SCORE = -1e30;

// The online softmax of one dimension of one query: x is the sum of the weighted values, y the greatest score, and z
// the sum of the weights. Scores are in base 2, and a weight is 2^(score − y).
alias SoftmaxState = vec3<f32>;

// The first position in the sliding window of a query at this one.
fn first_visible(position: u32) -> u32 {
    return position + 1u - min(position + 1u, args.window);
}

fn merge_softmax(old: SoftmaxState, next: SoftmaxState) -> SoftmaxState {
    let max_score = max(old.y, next.y);
    let sums = fma(old.xz, vec2(exp2(old.y - max_score)), next.xz * exp2(next.y - max_score));
    return SoftmaxState(sums.x, max_score, sums.y);
}

// Where an entry of `args.partials` begins. `segment` counts from the first that the row sees.
fn partial_start(row: u32, query_head: u32, segment: u32) -> u32 {
    return ((row * args.kv_cache.kv_heads * GQA_GROUP + query_head) * args.max_segments + segment) * (PADDED_DIM + 4u);
}

// Stores one number of the attention's result, times its gate, unless the dimension is padding.
fn store_output(row: u32, query_head: u32, dim: u32, merged: SoftmaxState) {
    let index = (row * args.kv_cache.kv_heads * GQA_GROUP + query_head) * HEAD_DIM + dim;
    var weight_sum = merged.z;
    #if HAS_SINKS
        // The `max` keeps compilers from fusing the product with the subtraction in only one of the two kernels, which
        // would change the bits. The exponent is capped so that the sum stays finite.
        let sink = max(load_float(args.sinks, query_head) * LOG2_E, LOWEST_SCORE);
        weight_sum += exp2(min(sink - merged.y, 120.0));
    #end
    if dim < HEAD_DIM {
        store_float(args.out, index, merged.x / weight_sum * load_float_or(args.gate, index, 1.0));
    }
}
