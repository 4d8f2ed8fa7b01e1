// Picks a token from each row of logits: penalties, temperature, top-k, top-p, min-p, then a draw in the order of ids.
//
// Grid: a block a row. Each filter is a bound on a token's gap to the best, found from histograms of the gap's bits.
// Probabilities are whole multiples of 2^−31, so that their sums do not depend on any order.

// `unit` turns a weight into a probability, and `bound` is the greatest gap that is kept.
struct Search { start: u32, top: f32, cold: f32, unit: f32, bound: u32, min_p: f32 }

const BINS = 2048u;
const BY_COUNT = 0u;
const BY_MASS = 1u;
const BY_ID = 2u;

var<workgroup> bins: array<atomic<u32>, BINS>;
var<workgroup> sums: array<u32, 64>;
var<workgroup> chosen: vec2<u32>;

// The aligned vector that holds the tokens from `first − start % 4` on, with the least number outside the row.
fn scores_at(start: u32, first: u32) -> vec4<f32> {
    let x = vector_at(a.logits, min(start / 4u + first / 4u, (start + a.width - 1u) / 4u));
    return select(vec4(-3.4028234e38), x, vec4(first - start % 4u) + vec4(0u, 1u, 2u, 3u) < vec4(a.width));
}

fn share_of(search: Search, gap: u32, least: f32) -> u32 {
    let weight = exp2(-bitcast<f32>(gap) * search.cold);
    return select(0u, u32(round(weight * search.unit)), weight >= least);
}

// The least key such that the weights of the keys up to it reach `count`, or the share `part` of their total.
fn find(thread: u32, search: Search, by: u32, count: u32, part: f32) -> u32 {
    var prefix = 0u;
    var left = 0u;
    for (var digit = select(3u, 2u, by == BY_ID); digit > 0u; digit--) {
        let shift = 11u * (digit - 1u);
        for (var i = thread; i < BINS; i += THREADS) { atomicStore(&bins[i], 0u); }
        workgroupBarrier();
        for (var first = 4u * thread; first < a.width + 3u; first += 16u * THREADS) {
#for v 4
            let scores_$v = scores_at(search.start, first + 4u * $v * THREADS);
#end
#for v 4
            for (var i = 0u; i < 4u; i++) {
                let id = first + 4u * $v * THREADS + i - search.start % 4u;
                let gap = bitcast<u32>(search.top - scores_$v[i]) & 0x7FFFFFFFu;
                let key = select(gap, id, by == BY_ID) >> shift;
                if id >= a.width || gap > search.bound || key >> 11u != prefix { continue; }
                let weight = select(share_of(search, gap, select(0.0, search.min_p, by == BY_ID)), 1u, by == BY_COUNT);
                if weight > 0u { atomicAdd(&bins[key % BINS], weight); }
            }
#end
        }
        workgroupBarrier();
        if thread < 64u {
            var sum = 0u;
            for (var i = 0u; i < 32u; i++) { sum += atomicLoad(&bins[32u * thread + (i + thread) % 32u]); }
            sums[thread] = sum;
        }
        workgroupBarrier();
        if thread == 0u {
            if left == 0u {
                var total = 0u;
                for (var i = 0u; i < 64u; i++) { total += sums[i]; }
                left = clamp(select(u32(ceil(part * f32(total))), count, by == BY_COUNT), 1u, max(total, 1u));
            }
            var bin = 0u;
            for (; bin < BINS - 32u && sums[bin / 32u] < left; bin += 32u) { left -= sums[bin / 32u]; }
            for (; bin < BINS - 1u && atomicLoad(&bins[bin]) < left; bin++) { left -= atomicLoad(&bins[bin]); }
            chosen = vec2(bin, left);
        }
        workgroupBarrier();
        prefix = prefix * BINS + chosen.x;
    }
    return prefix;
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    if block.x >= count_of(COUNT_OF_OUTPUTS) { return; }
    let start = block.x * a.width;
    let params = load_sample_params(a.params, SAMPLE_PARAMS_WORDS * block.x);
    for (var i = thread; i < params.penalized_count; i += THREADS) {
        let token = word(a.batch.words, params.penalized_start + 2u * i);
        let count = word(a.batch.words, params.penalized_start + 2u * i + 1u);
        let logit = float_at(a.logits, start + min(token, a.width - 1u));
        // The raw logit waits in the place of its count, and is put back at the end.
        put(a.batch.words, params.penalized_start + 2u * i + 1u, logit);
        if token >= a.width || magnitude(vec4(logit)) >= INFINITE { continue; }
        let scaled = select(logit / params.repetition_penalty, logit * params.repetition_penalty, logit < 0.0);
        put(a.logits, start + token, clamp(scaled - select(0.0, params.presence_penalty, count > 0u) - f32(count) * params.frequency_penalty, -3.4e38, 3.4e38));
    }
    storageBarrier();

    var best = vec2<u32>();
    var peak = 0u;
    for (var first = 4u * thread; first < a.width + 3u; first += 32u * THREADS) {
#for v 8
        let scores_$v = scores_at(start, first + 4u * $v * THREADS);
#end
#for v 8
        peak = max(peak, magnitude(scores_$v));
        let most_$v = max(max(scores_$v.x, scores_$v.y), max(scores_$v.z, scores_$v.w));
        if rank_of(most_$v) > best.x {
            let place = select(select(select(3u, 2u, scores_$v.z == most_$v), 1u, scores_$v.y == most_$v), 0u, scores_$v.x == most_$v);
            best = vec2(rank_of(most_$v), first + 4u * $v * THREADS + place - start % 4u);
        }
#end
    }
    let top = block_max(thread, select(best.x, NONE, peak >= INFINITE));
    var token = select(~block_max(thread, select(0u, ~best.y, best.x == top)), NONE, top == NONE);
    if params.temperature >= 1.2e-38 && top != NONE {
        var search = Search(start, float_at(a.logits, start + token), min(LOG2_E / params.temperature, 3e38), 0.0, INFINITE, params.min_p);
        var mass = 0.0;
        for (var first = 4u * thread; first < a.width; first += 4u * THREADS) {
            let weights = exp2((read_four(a.logits, start, first, a.width) - search.top) * search.cold);
            mass += add_up(select(vec4<f32>(), weights, within(first, a.width)));
        }
        search.unit = 2147483648.0 / block_sum(thread, mass);
        let wanted = vec3(params.top_k > 0u && params.top_k < a.width, params.top_p < 1.0, true);
        for (var by = BY_COUNT; by <= BY_ID; by++) {
            if !wanted[by] { continue; }
            token = find(thread, search, by, params.top_k, select(params.top_p, f32(params.random) / 4294967296.0, by == BY_ID));
            search.bound = token;
        }
    }
    if thread == 0u { memory[a.sampled.x / 4u + block.x] = token; }
    storageBarrier();
    for (var i = thread; i < params.penalized_count; i += THREADS) {
        let seen = word(a.batch.words, params.penalized_start + 2u * i);
        if seen < a.width { put(a.logits, start + seen, float_at(a.batch.words, params.penalized_start + 2u * i + 1u)); }
    }
}
