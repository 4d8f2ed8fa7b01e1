// The MoE router: chooses each token's `top_k` of the EXPERTS from its scores. A row of the result has their numbers,
// best first and as floats, and then their weights. Of equal experts, that with the lower number wins.
// With GROUPS, it chooses only among the KEPT_GROUPS whose two best experts have the greatest sum.
//
// Grid: a warp for each token. Lane n holds experts n, n + 32 and so on.
// Order: a lane sums its experts in turn, and then the lanes are added.

#include "common/batch.cuh"
#include "common/math.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"

constexpr int LANE_EXPERTS = (EXPERTS + 31) / 32;

// The keys have the order of the floats, and are not 0. Adding 0 turns −0 into +0, so that the two tie.
INLINE u32 key_of(float merit) {
    const u32 bits = __float_as_uint(merit + 0.0f);
    return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

#if GROUPS
INLINE float merit_of(u32 key) {
    return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key);
}

// Zeroes the keys of the experts outside the kept groups. Whole warps must call this.
INLINE void keep_best_groups(u32 (&keys)[LANE_EXPERTS], u32 lane) {
    auto group_of = [&](int i) { return (lane + 32 * i) / (EXPERTS / GROUPS); };
    // Lane n gets the key of group n.
    u32 group_key = 0;
    for (u32 group = 0; group < GROUPS; group++) {
        u32 lane_best = 0;
        u32 lane_second = 0;
        UNROLL
        for (int i = 0; i < LANE_EXPERTS; i++) {
            const u32 key = group_of(i) == group ? keys[i] : 0;
            lane_second = max(lane_second, min(key, lane_best));
            lane_best = max(lane_best, key);
        }
        const u32 best = warp_reduce_max(lane_best);
        // Several lanes may hold the best key, and only one of them gives it up.
        const u32 best_lane = warp_reduce_max(lane_best == best ? lane : 0u);
        const u32 second = warp_reduce_max(lane == best_lane ? lane_second : lane_best);
        if (lane == group) {
            group_key = key_of(merit_of(best) + merit_of(second));
        }
    }

    // A group's rank is the number of those that beat it.
    u32 rank = 0;
    for (u32 other = 0; other < GROUPS; other++) {
        const u32 other_key = __shfl_sync(FULL_WARP, group_key, other);
        rank += other_key > group_key || (other_key == group_key && other < lane);
    }
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; i++) {
        if (__shfl_sync(FULL_WARP, rank, group_of(i) % 32) >= KEPT_GROUPS) {
            keys[i] = 0;
        }
    }
}
#endif

KERNEL(THREADS, 1) {
    const u32 token = (blockIdx.x * THREADS + threadIdx.x) / 32;
    const u32 lane = threadIdx.x % 32;
    const u32 token_count = count_of(args.batch, args.count_index);
    auto exists = [&](int i) { return lane + 32 * i < EXPERTS; };
    float biases[LANE_EXPERTS];
    float expert_scales[LANE_EXPERTS];
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; i++) {
        biases[i] = args.bias && exists(i) ? args.bias[lane + 32 * i] : 0;
        expert_scales[i] = args.expert_scales && exists(i) ? args.expert_scales[lane + 32 * i] : 1;
    }
    pdl_wait_and_trigger(args.batch);
    if (token >= token_count) {
        return;
    }

    float scores[LANE_EXPERTS];
    float weights[LANE_EXPERTS];
    float max_score = MINUS_INFINITY;
    float softmax_sum = 0;
    float chosen_sum = 0;
    // The experts are chosen by these. A key is 0 if its expert is already chosen, is ruled out, or does not exist.
    u32 keys[LANE_EXPERTS];
    bool all_finite = true;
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
        const float merit = args.bias ? weights[i] + biases[i] : scores[i];
        keys[i] = exists(i) ? key_of(merit) : 0;
    }
#if GROUPS
    keep_best_groups(keys, lane);
#endif

    // The place of each expert among those that are chosen, or NONE.
    u32 ranks[LANE_EXPERTS];
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; i++) {
        ranks[i] = NONE;
    }
    for (u32 k = 0; k < args.top_k; k++) {
        u32 lane_key = 0;
        u32 lane_expert = 0;
        UNROLL
        for (int i = 0; i < LANE_EXPERTS; i++) {
            lane_expert = keys[i] > lane_key ? lane + 32 * i : lane_expert;
            lane_key = max(lane_key, keys[i]);
        }
        const u32 best_key = warp_reduce_max(lane_key);
        const u32 expert = ~warp_reduce_max(lane_key == best_key ? ~lane_expert : 0u);
        UNROLL
        for (int i = 0; i < LANE_EXPERTS; i++) {
            if (expert == lane + 32 * i) {
                keys[i] = 0;
                ranks[i] = k;
                chosen_sum += weights[i];
            }
        }
    }

    chosen_sum = warp_reduce_sum(chosen_sum);
    // A score that is not finite makes the weights NaN, so that the fault reaches the logits.
    const float factor = !__all_sync(FULL_WARP, all_finite) ? QUIET_NAN
                         : args.renormalize                 ? args.scale / chosen_sum
                                                            : args.scale;
    float* out = args.out + token * 2 * args.top_k;
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; i++) {
        if (ranks[i] != NONE) {
            out[ranks[i]] = lane + 32 * i;
            out[args.top_k + ranks[i]] = weights[i] * (factor * expert_scales[i]);
        }
    }
}
