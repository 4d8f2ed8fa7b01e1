// The MoE router: chooses each token's `top_k` of the EXPERTS from its scores. A row of the result has their numbers,
// best first and as floats, and then their weights. Of equal experts, that with the lower number wins.
//
// Grid: a warp for each token. Lane n holds experts n, n + 32 and so on.
// Order: a lane sums its experts in turn, and then the lanes are added.

#include "common/batch.cuh"
#include "common/math.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"

constexpr int LANE_EXPERTS = (EXPERTS + 31) / 32;

KERNEL(THREADS, 1) {
    const u32 token = (blockIdx.x * THREADS + threadIdx.x) / 32;
    const u32 lane = threadIdx.x % 32;
    const u32 token_count = count_of(args.batch, args.count_index);
    pdl_wait_and_trigger(args.batch);
    if (token >= token_count) {
        return;
    }

    float scores[LANE_EXPERTS];
    float weights[LANE_EXPERTS];
    float max_score = MINUS_INFINITY;
    float softmax_sum = 0;
    float chosen_sum = 0;
    // The experts are chosen by these. A key is 0 if its expert is already chosen, or does not exist.
    u32 keys[LANE_EXPERTS];
    bool all_finite = true;
    auto exists = [&](int i) { return lane + 32 * i < EXPERTS; };
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; i++) {
        scores[i] = exists(i) ? args.scores[token * EXPERTS + lane + 32 * i] : MINUS_INFINITY;
        max_score = fmaxf(max_score, scores[i]);
        all_finite &= !exists(i) || isfinite(scores[i]);
    }
    max_score = warp_reduce_max(max_score);
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; i++) {
        weights[i] = expf(scores[i] - max_score);
        softmax_sum += weights[i];
    }
    softmax_sum = warp_reduce_sum(softmax_sum);
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; i++) {
        weights[i] = args.sigmoid ? 1 / (1 + expf(-scores[i])) : weights[i] / softmax_sum;
        const float merit = args.bias && exists(i) ? weights[i] + args.bias[lane + 32 * i] : scores[i];
        // The keys have the order of the floats. Adding 0 turns −0 into +0, so that the two tie.
        const u32 bits = __float_as_uint(merit + 0.0f);
        keys[i] = exists(i) ? max(bits >> 31 ? ~bits : bits | 0x80000000, 1u) : 0;
    }

    float* out = args.out + token * 2 * args.top_k;
    for (u32 k = 0; k < args.top_k; k++) {
        // A key is in the high word, and its expert's inverted number in the low one.
        u64 best = 0;
        UNROLL
        for (int i = 0; i < LANE_EXPERTS; i++) {
            best = max(best, (u64)keys[i] << 32 | ~(lane + 32 * i));
        }
        const u32 expert = ~(u32)warp_reduce_max(best);
        UNROLL
        for (int i = 0; i < LANE_EXPERTS; i++) {
            if (expert == lane + 32 * i) {
                keys[i] = 0;
                chosen_sum += weights[i];
                out[k] = expert;
                out[args.top_k + k] = weights[i];
            }
        }
    }

    chosen_sum = warp_reduce_sum(chosen_sum);
    // A score that is not finite makes the weights NaN, so that the fault reaches the logits.
    const float factor = !__all_sync(FULL_WARP, all_finite) ? QUIET_NAN
                         : args.renormalize                 ? args.scale / chosen_sum
                                                            : args.scale;
    __syncwarp();
    for (u32 k = lane; k < args.top_k; k += 32) {
        out[args.top_k + k] *= factor;
    }
}
