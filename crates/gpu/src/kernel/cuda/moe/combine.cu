// Adds up the results of each token's experts, times the router's weights.
//
// Grid: x runs over tokens, and y over columns, a thread for each.
// Order: the experts in the order in which the router chose them, and then `plus`.

#include "common/batch.cuh"
#include "common/pdl.cuh"

KERNEL(THREADS, 1) {
    const u64 token = blockIdx.x;
    const u64 column = blockIdx.y * THREADS + threadIdx.x;
    const u64 token_count = count_of(args.batch, args.count_index);
    pdl_wait_and_trigger(args.batch);
    if (token >= token_count || column >= args.width) {
        return;
    }
    const float plus = args.plus ? args.plus[token * args.width + column] : 0;
    float sum = 0;
    UNROLL_BY(8)
    for (u32 k = 0; k < args.top_k; k++) {
        const float weight = args.route[(2 * token + 1) * args.top_k + k];
        sum = fmaf(weight, args.x[(token * args.top_k + k) * args.width + column], sum);
    }
    args.out[token * args.width + column] = sum + plus;
}
