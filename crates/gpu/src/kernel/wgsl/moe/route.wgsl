// The MoE router: chooses each token's `top_k` of the EXPERTS from its scores. Of equal experts, that with the lower
// number wins. With GROUPS, it chooses only among the KEPT_GROUPS whose two best experts have the greatest sum.
//
// Layout: a row of the result has the experts' numbers, best first and as floats, and then their weights.
// Grid: a block for each token. A thread takes every THREADS-th expert.
// Order: a thread sums its experts in turn, and then the threads are added as in `reduce.wgsl`.

#include "common/activation.wgsl"
#include "common/batch.wgsl"
#include "common/reduce.wgsl"

// The experts are chosen by these, which come from `sort_key`.
var<workgroup> keys: array<u32, EXPERTS>;

fn weight_of(score: f32, max_score: f32, softmax_sum: f32) -> f32 {
    return select(exp(score - max_score) / softmax_sum, times_sigmoid(1.0, score), args.sigmoid == 1u);
}

// This undoes `sort_key`.
fn value_of_key(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7FFFFFFFu, key >> 31u == 1u));
}

#if GROUPS
    const GROUP_EXPERTS = EXPERTS / GROUPS;
    var<workgroup> group_keys: array<u32, GROUPS>;

    // Zeroes the keys of the experts outside the kept groups. The whole block must call this.
    fn keep_best_groups(thread: u32) {
        for (var group = thread; group < GROUPS; group += THREADS) {
            var best = 0u;
            var second = 0u;
            for (var member = 0u; member < GROUP_EXPERTS; member++) {
                let key = keys[group * GROUP_EXPERTS + member];
                second = max(second, min(key, best));
                best = max(best, key);
            }
            group_keys[group] = sort_key(value_of_key(best) + value_of_key(second));
        }
        workgroupBarrier();
        for (var expert = thread; expert < EXPERTS; expert += THREADS) {
            let group = expert / GROUP_EXPERTS;
            let key = group_keys[group];
            var rank = 0u;
            for (var other = 0u; other < GROUPS; other++) {
                rank += u32(group_keys[other] > key || (group_keys[other] == key && other < group));
            }
            if rank >= KEPT_GROUPS {
                keys[expert] = 0u;
            }
        }
        workgroupBarrier();
    }
#end

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let token = block.x;
    if token >= as_uniform(thread, count_of(args.count_index)) {
        return;
    }
    let scores_start = token * EXPERTS;
    var max_key = 0u;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let score = load_float(args.scores, scores_start + expert);
        max_key = max(max_key, select(sort_key(score), NONE, max_abs_bits(vec4(score)) >= INFINITY_BITS));
    }
    max_key = block_reduce_max(thread, max_key);
    // A score that is not finite makes this NaN, and so the weights, so that the fault reaches the logits.
    let max_score = value_of_key(max_key);
    var softmax_sum = 0.0;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        softmax_sum += exp(load_float(args.scores, scores_start + expert) - max_score);
    }
    softmax_sum = block_reduce_sum(thread, softmax_sum);
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let score = load_float(args.scores, scores_start + expert);
        let biased_weight = weight_of(score, max_score, softmax_sum) + load_float_or(args.bias, expert, 0.0);
        keys[expert] = sort_key(select(score, biased_weight, args.bias.x != 0u));
    }
    workgroupBarrier();
    #if GROUPS
        keep_best_groups(thread);
    #end

    // An expert's rank is the number of those that beat it.
    var ranks: array<u32, (EXPERTS + THREADS - 1u) / THREADS>;
    var chosen_sum = 0.0;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            let other_key = keys[other];
            rank += u32(other_key > key) | (u32(other_key == key) & u32(other < expert));
        }
        ranks[expert / THREADS] = rank;
        if rank < args.top_k {
            chosen_sum += weight_of(load_float(args.scores, scores_start + expert), max_score, softmax_sum);
        }
    }
    chosen_sum = block_reduce_sum(thread, chosen_sum);

    let out_start = token * 2u * args.top_k;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let rank = ranks[expert / THREADS];
        if rank >= args.top_k {
            continue;
        }
        let weight = weight_of(load_float(args.scores, scores_start + expert), max_score, softmax_sum);
        let scale = args.scale * load_float_or(args.expert_scales, expert, 1.0);
        let scaled = weight * scale / select(1.0, chosen_sum, args.renormalize == 1u);
        store_float(args.out, out_start + rank, f32(expert));
        store_float(args.out, out_start + args.top_k + rank, select(scaled, max_score, max_key == NONE));
    }
}
