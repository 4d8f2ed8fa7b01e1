// Adds up the results of each token's experts, times the router's weights.
//
// Grid: x runs over tokens, and y over columns, a thread for each.
// Order: the experts in the order in which the router chose them, and then `plus`.

#include "common/batch.cuh"
#include "common/pdl.cuh"

// The results of so many experts are loaded together.
constexpr int LOADED_EXPERTS = 8;

KERNEL(THREADS, 1) {
    const u32 token = blockIdx.x;
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    const u32 token_count = count_of(args.batch, args.count_index);
    pdl_wait_and_trigger(args.batch);
    if (token >= token_count || column >= args.width) {
        return;
    }
    // A buffer has fewer than 2^31 numbers.
    const float plus = args.plus ? args.plus[token * args.width + column] : 0;
    float sum = 0;
    for (u32 first = 0; first < args.top_k; first += LOADED_EXPERTS) {
        float weights[LOADED_EXPERTS];
        float x[LOADED_EXPERTS];
        UNROLL
        for (int i = 0; i < LOADED_EXPERTS; i++) {
            const u32 k = first + i;
            weights[i] = k < args.top_k ? args.route[(2 * token + 1) * args.top_k + k] : 0;
            x[i] = k < args.top_k ? args.x[(token * args.top_k + k) * args.width + column] : 0;
        }
        UNROLL
        for (int i = 0; i < LOADED_EXPERTS; i++) {
            sum = fmaf(weights[i], x[i], sum);
        }
    }
    args.out[token * args.width + column] = sum + plus;
}
