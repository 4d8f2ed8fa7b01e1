// Samples a token from each row of logits: penalties, temperature, top-k, top-p, min-p, and then a draw in the order of
// the ids. If any logit is not finite, the token is NONE.
//
// Nothing is sorted. A token's gap is how far its logit lies below the greatest, and top-k and top-p each become a
// bound on the gap. A radix select finds that bound, from histograms of the gap's bits, and then the drawn id likewise.
//
// Layout: the logits are [output][`args.width`], so a row need not begin on a whole vector.
// Grid: a block for each row.
// Order: in the histograms, probabilities are whole multiples of 2^−31, so that their sums do not depend on any order.
// For the softmax's divisor, a thread sums its vectors in turn, and then the threads are added as in `reduce.wgsl`.

#include "common/batch.wgsl"
#include "common/math.wgsl"
#include "common/reduce.wgsl"

// Where a row of logits begins, and whether this block has changed any of them.
struct LogitsRow {
    start: u32,
    is_penalized: bool,
}

// A row's softmax, and the filters that are known so far.
struct Distribution {
    row: LogitsRow,
    max_logit: f32,
    // log2(e) / temperature. A token's weight is 2^(−gap · gap_factor), which is 1 for the likeliest.
    gap_factor: f32,
    // Turns a weight into a probability times 2^31.
    weight_factor: f32,
    // The bits of the greatest gap that is kept.
    max_gap: u32,
    min_p: f32,
}

// Each pass of the radix select finds one digit.
const DIGIT_BITS = 11u;
const BINS = 2048u;

// The three selections, in the order in which they run. The first two find a gap, and the last finds an id.
const TOP_K = 0u;
const TOP_P = 1u;
const DRAW = 2u;

var<workgroup> histogram: array<atomic<u32>, BINS>;
// The sum of each 32 bins.
var<workgroup> coarse_histogram: array<u32, 64>;
// The bin that a pass chose, and the amount that was still to be reached within it.
var<workgroup> chosen_bin: vec2<u32>;

// Loads eight aligned vectors, THREADS apart. The first has the logits of the ids from `offset − row.start % 4` on, and
// `offset` is a multiple of 4. Places outside the row get the least f32.
fn load_logits(row: LogitsRow, offset: u32) -> array<vec4<f32>, 8> {
    #for v 8
        let index_$v = min(row.start / 4u + offset / 4u + $v * THREADS, (row.start + args.width - 1u) / 4u);
    #end
    var logits: array<vec4<f32>, 8>;
    // Penalties are written through `heap`, and so must be read through it. One branch holds all the loads, so that
    // they are in flight together.
    if row.is_penalized {
        #for v 8
            logits[$v] = load_four_singly(args.logits, 4u * index_$v, 0u, 4u);
        #end
    } else {
        #for v 8
            logits[$v] = load_vector(args.logits, index_$v);
        #end
    }
    #for v 8
        let ids_$v = vec4(offset + 4u * $v * THREADS - row.start % 4u) + vec4(0u, 1u, 2u, 3u);
        logits[$v] = select(vec4(-3.4028234e38), logits[$v], ids_$v < vec4(args.width));
    #end
    return logits;
}

// Returns a token's probability times 2^31, or 0 if its weight is under `min_weight`.
fn probability_of(distribution: Distribution, gap: u32, min_weight: f32) -> u32 {
    let weight = exp2(-bitcast<f32>(gap) * distribution.gap_factor);
    return select(0u, u32(round(weight * distribution.weight_factor)), weight >= min_weight);
}

// Returns the least key such that the tokens with keys up to it reach a goal. The whole block must call this.
// - TOP_K: the keys are gaps, and the goal is `top_k` tokens.
// - TOP_P: the keys are gaps, and the goal is this `fraction` of the probability that is left.
// - DRAW: the keys are ids, and the goal is this `fraction` of the probability that min-p leaves.
fn radix_select(thread: u32, distribution: Distribution, selection: u32, top_k: u32, fraction: f32) -> u32 {
    // The digits found so far, and the amount that is still to be reached among the keys that begin with them.
    var prefix = 0u;
    var remaining = 0u;
    for (var digit = select(3u, 2u, selection == DRAW); digit > 0u; digit--) {
        let shift = DIGIT_BITS * (digit - 1u);
        for (var bin = thread; bin < BINS; bin += THREADS) {
            atomicStore(&histogram[bin], 0u);
        }
        workgroupBarrier();
        for (var offset = 4u * thread; offset < args.width + 3u; offset += 32u * THREADS) {
            let logits = load_logits(distribution.row, offset);
            #for v 8
                let logits_$v = logits[$v];
                for (var i = 0u; i < 4u; i++) {
                    let id = offset + 4u * $v * THREADS + i - distribution.row.start % 4u;
                    let gap = bitcast<u32>(distribution.max_logit - logits_$v[i]) & 0x7FFFFFFFu;
                    let key = select(gap, id, selection == DRAW) >> shift;
                    if id >= args.width || gap > distribution.max_gap || key >> DIGIT_BITS != prefix {
                        continue;
                    }
                    let min_weight = select(0.0, distribution.min_p, selection == DRAW);
                    let amount = select(probability_of(distribution, gap, min_weight), 1u, selection == TOP_K);
                    if amount > 0u {
                        atomicAdd(&histogram[key % BINS], amount);
                    }
                }
            #end
        }
        workgroupBarrier();
        if thread < 64u {
            var sum = 0u;
            for (var i = 0u; i < 32u; i++) {
                sum += atomicLoad(&histogram[32u * thread + (i + thread) % 32u]);
            }
            coarse_histogram[thread] = sum;
        }
        workgroupBarrier();

        // One thread walks to the bin that reaches the goal, 32 bins at a time and then one by one.
        if thread == 0u {
            // The first pass sees every token, and so can set the goal.
            if remaining == 0u {
                var total = 0u;
                for (var i = 0u; i < 64u; i++) {
                    total += coarse_histogram[i];
                }
                let goal = select(u32(ceil(fraction * f32(total))), top_k, selection == TOP_K);
                remaining = clamp(goal, 1u, max(total, 1u));
            }
            var bin = 0u;
            for (; bin < BINS - 32u && coarse_histogram[bin / 32u] < remaining; bin += 32u) {
                remaining -= coarse_histogram[bin / 32u];
            }
            for (; bin < BINS - 1u && atomicLoad(&histogram[bin]) < remaining; bin++) {
                remaining -= atomicLoad(&histogram[bin]);
            }
            chosen_bin = vec2(bin, remaining);
        }
        workgroupBarrier();
        prefix = prefix * BINS + chosen_bin.x;
    }
    return prefix;
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let row = block.x;
    if row >= as_uniform(thread, count_of(COUNT_OF_OUTPUTS)) {
        return;
    }
    let row_start = row * args.width;
    let params = load_sample_params(args.params, SAMPLE_PARAMS_WORDS * row);
    let logits_row = LogitsRow(row_start, params.penalized_count > 0u);

    // The penalties change the logits in place. Each raw logit waits in the place of its token's count, and is put back
    // at the end.
    for (var i = thread; i < params.penalized_count; i += THREADS) {
        let entry = params.penalized_start + 2u * i;
        let token = word(args.batch.words, entry);
        let count = word(args.batch.words, entry + 1u);
        let logit = load_float(args.logits, row_start + min(token, args.width - 1u));
        store_float(args.batch.words, entry + 1u, logit);
        if token >= args.width || max_abs_bits(vec4(logit)) >= INFINITY_BITS {
            continue;
        }
        let scaled = select(logit / params.repetition_penalty, logit * params.repetition_penalty, logit < 0.0);
        let presence = select(0.0, params.presence_penalty, count > 0u);
        let penalized = scaled - presence - f32(count) * params.frequency_penalty;
        store_float(args.logits, row_start + token, clamp(penalized, -3.4e38, 3.4e38));
    }
    storageBarrier();

    // The argmax is the greedy token. `best` has the `sort_key` of this thread's greatest logit, and its id.
    var best = vec2<u32>();
    var max_abs = 0u;
    for (var offset = 4u * thread; offset < args.width + 3u; offset += 32u * THREADS) {
        let logits = load_logits(logits_row, offset);
        #for v 8
            let logits_$v = logits[$v];
            max_abs = max(max_abs, max_abs_bits(logits_$v));
            let greatest_$v = max(max(logits_$v.x, logits_$v.y), max(logits_$v.z, logits_$v.w));
            if sort_key(greatest_$v) > best.x {
                let first_of_zw = select(3u, 2u, logits_$v.z == greatest_$v);
                let first_of_yzw = select(first_of_zw, 1u, logits_$v.y == greatest_$v);
                let first = select(first_of_yzw, 0u, logits_$v.x == greatest_$v);
                best = vec2(sort_key(greatest_$v), offset + 4u * $v * THREADS + first - row_start % 4u);
            }
        #end
    }
    let best_key = block_reduce_max(thread, select(best.x, NONE, max_abs >= INFINITY_BITS));
    // Of equal logits, that with the least id wins, whose inverse is the greatest.
    let best_id = ~block_reduce_max(thread, select(0u, ~best.y, best.x == best_key));
    var token = select(best_id, NONE, best_key == NONE);

    if as_uniform(thread, u32(params.temperature >= 1.2e-38 && best_key != NONE)) == 1u {
        let max_logit = load_float(args.logits, row_start + token);
        let gap_factor = min(LOG2_E / params.temperature, 3e38);
        var distribution = Distribution(logits_row, max_logit, gap_factor, 0.0, INFINITY_BITS, params.min_p);
        var weight_sum = 0.0;
        for (var id = 4u * thread; id < args.width; id += 4u * THREADS) {
            var logits: vec4<f32>;
            if logits_row.is_penalized {
                logits = load_four_singly(args.logits, row_start, id, args.width);
            } else {
                logits = load_four(args.logits, row_start, id, args.width);
            }
            let weights = exp2((logits - distribution.max_logit) * distribution.gap_factor);
            weight_sum += sum_of_four(select(vec4<f32>(), weights, are_within(id, args.width)));
        }
        distribution.weight_factor = 2147483648.0 / block_reduce_sum(thread, weight_sum);

        // Until the draw, which comes last, `token` holds a gap.
        let is_wanted = vec3(params.top_k > 0u && params.top_k < args.width, params.top_p < 1.0, true);
        for (var selection = TOP_K; selection <= DRAW; selection++) {
            if as_uniform(thread, u32(is_wanted[selection])) == 0u {
                continue;
            }
            let fraction = select(params.top_p, f32(params.random) / 4294967296.0, selection == DRAW);
            token = radix_select(thread, distribution, selection, params.top_k, fraction);
            distribution.max_gap = token;
        }
    }
    if thread == 0u {
        heap[args.sampled.x / 4u + row] = token;
    }
    storageBarrier();

    // The raw logits are put back, since the host may still read them.
    for (var i = thread; i < params.penalized_count; i += THREADS) {
        let entry = params.penalized_start + 2u * i;
        let penalized_token = word(args.batch.words, entry);
        if penalized_token < args.width {
            store_float(args.logits, row_start + penalized_token, load_float(args.batch.words, entry + 1u));
        }
    }
}
