// Samples a token from each row of logits: penalties, temperature, top-k, top-p, min-p, and then a draw in the order of
// the ids. The token is NONE if a logit is not finite.
//
// A token's gap is the best logit minus its own. Each filter is a bound on the gap, and `radix_select.cuh` finds it
// from the gaps' bits, so nothing is sorted.
//
// Grid: x runs over rows, and y over at most 32 slices of a row. Each block sums up its slice, and the last to finish
// goes on alone.
// Order: probabilities are whole multiples of 2^−31, so that their sums do not depend on any order.

#include "common/batch.cuh"
#include "common/math.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"
#include "sampling/radix_select.cuh"

// The bits of a gap and of a token's id, rounded up to whole passes of the select.
constexpr int GAP_BITS = 33;
constexpr int ID_BITS = 22;
// So many logits are loaded together.
constexpr int LOADS_PER_THREAD = 8;

// What a block finds in its slice.
struct Summary {
    // From `pack_score`.
    u64 best;
    // The sum of the tokens' weights, where that of the best is 1.
    float mass;
    u32 all_finite;
};

// Packs a score and its token into one number, so that the higher score is greater, and then the lower id. Adding 0
// turns −0 into +0, so that the two tie.
INLINE u64 pack_score(float score, u32 id) {
    const u32 bits = __float_as_uint(score + 0.0f);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~id;
}

INLINE float unpack_score(u64 packed) {
    const u32 bits = packed >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7FFFFFFF : ~bits);
}

// The penalties change the logits in place. `penalized` lists pairs of a token and its count, and meanwhile each count
// gives its place to the raw logit. This handles the tokens from `begin` to `end`.
INLINE void apply_penalties(const SampleParams& params, u32* penalized, float* logits, u32 begin, u32 end) {
    for (u32 i = threadIdx.x; i < params.penalized_count; i += THREADS) {
        const u32 token = penalized[2 * i];
        if (token < begin || token >= end) {
            continue;
        }
        const u32 count = penalized[2 * i + 1];
        penalized[2 * i + 1] = __float_as_uint(logits[token]);
        if (!isfinite(logits[token])) {
            continue;
        }
        const float scaled =
            logits[token] < 0 ? logits[token] * params.repetition_penalty : logits[token] / params.repetition_penalty;
        const float lowered = scaled - (count ? params.presence_penalty : 0) - count * params.frequency_penalty;
        logits[token] = fminf(fmaxf(lowered, -3.4e38f), 3.4e38f);
    }
}

// Writes the row's token, and puts its raw logits back, since the host may still read them.
INLINE void finish_row(const Args& args, const SampleParams& params, const u32* penalized, float* logits, u32 row,
                       u32 token) {
    if (threadIdx.x == 0) {
        args.sampled[row] = token;
    }
    for (u32 i = threadIdx.x; i < params.penalized_count; i += THREADS) {
        if (penalized[2 * i] < args.width) {
            logits[penalized[2 * i]] = __uint_as_float(__ldcg(penalized + 2 * i + 1));
        }
    }
}

// The whole block must call this. A token's weight is 2^(−gap · gap_scale).
INLINE Summary summarize_slice(const float* logits, u32 begin, u32 end, bool is_greedy, float gap_scale) {
    Shared& memory = *(Shared*)shared;
    u64 best = pack_score(-3.4028234e38f, NONE);
    bool all_finite = true;
    for (u32 first = begin + threadIdx.x; first < end; first += LOADS_PER_THREAD * THREADS) {
        float scores[LOADS_PER_THREAD];
        UNROLL
        for (int i = 0; i < LOADS_PER_THREAD; i++) {
            scores[i] = logits[min(first + i * THREADS, end - 1)];
        }
        UNROLL
        for (int i = 0; i < LOADS_PER_THREAD; i++) {
            best = max(best, pack_score(scores[i], min(first + i * THREADS, end - 1)));
            all_finite &= isfinite(scores[i]);
        }
    }
    best = block_reduce_max<THREADS>(best, memory.warp_bests);
    all_finite = __syncthreads_and(all_finite);
    float mass = 0;
    if (!is_greedy) {
        for (u32 id = begin + threadIdx.x; id < end; id += THREADS) {
            mass += fast_exp2((logits[id] - unpack_score(best)) * gap_scale);
        }
        mass = block_reduce_sum<THREADS>(mass, memory.warp_masses);
    }
    return {best, mass, all_finite};
}

// The tokens of a row that have passed the filters so far. Gaps are given as the bits of floats, which have their
// order. The whole block must call the filters and the draw.
struct Candidates {
    const Args& args;
    const float* logits;
    const float best_logit;
    const float gap_scale;
    // Turns a weight into a probability, times 2^31.
    const float weight_scale;
    // Whether shared memory lists them all.
    bool are_listed = false;
    u32 max_gap = INFINITY_BITS;

    // A token's probability relative to that of the best.
    INLINE float weight(u32 gap) const {
        return fast_exp2(-__uint_as_float(gap) * gap_scale);
    }

    INLINE u32 probability(u32 gap) const {
        return __float2uint_rn(weight(gap) * weight_scale);
    }

    // Calls `visit(id, gap)` for each of this thread's candidates.
    template <class F>
    INLINE void for_each(F visit) const {
        const Shared& memory = *(Shared*)shared;
        if (are_listed) {
            for (u32 i = threadIdx.x; i < memory.listed_count; i += THREADS) {
                if (memory.listed_gaps[i] <= max_gap) {
                    visit(memory.listed_ids[i], memory.listed_gaps[i]);
                }
            }
            return;
        }
        for (u32 first = threadIdx.x; first < args.width; first += LOADS_PER_THREAD * THREADS) {
            u32 gaps[LOADS_PER_THREAD];
            UNROLL
            for (int i = 0; i < LOADS_PER_THREAD; i++) {
                gaps[i] = first + i * THREADS < args.width ? abs_bits(best_logit - __ldcg(logits + first + i * THREADS))
                                                           : NONE;
            }
            UNROLL
            for (int i = 0; i < LOADS_PER_THREAD; i++) {
                if (gaps[i] <= max_gap) {
                    visit(first + i * THREADS, gaps[i]);
                }
            }
        }
    }

    // Lists them in shared memory, if they fit.
    INLINE void try_to_list() {
        Shared& memory = *(Shared*)shared;
        if (are_listed) {
            return;
        }
        if (threadIdx.x == 0) {
            memory.listed_count = 0;
        }
        __syncthreads();
        for_each([&](u32 id, u32 gap) {
            const u32 i = atomicAdd(&memory.listed_count, 1);
            if (i < MAX_LISTED) {
                memory.listed_ids[i] = id;
                memory.listed_gaps[i] = gap;
            }
        });
        __syncthreads();
        are_listed = memory.listed_count <= MAX_LISTED;
    }

    INLINE void keep_top_k(u32 top_k) {
        auto target = [&](u32) { return top_k; };
        if (top_k <= THREADS / 2) {
            // At least k tokens are as good as the kth best of the threads' own best, so that is a cheap first bound.
            u32 thread_gap = NONE;
            for_each([&](u32, u32 gap) { thread_gap = min(thread_gap, gap); });
            max_gap = radix_select(GAP_BITS, [&](auto add) { add(thread_gap, thread_gap != NONE); }, target);
            try_to_list();
        }
        max_gap = radix_select(GAP_BITS, [&](auto add) { for_each([&](u32, u32 gap) { add(gap, 1); }); }, target);
    }

    INLINE void keep_top_p(float top_p) {
        auto items = [&](auto add) { for_each([&](u32, u32 gap) { add(gap, probability(gap)); }); };
        max_gap = radix_select(GAP_BITS, items, [&](u32 total) { return __float2uint_ru(top_p * total); });
    }

    // Applies min-p, and returns a token. `random` is a uniform number in [0, 1), times 2^32.
    INLINE u32 draw(float min_p, u32 random) const {
        auto items = [&](auto add) {
            for_each([&](u32 id, u32 gap) { add(id, weight(gap) >= min_p ? probability(gap) : 0); });
        };
        return radix_select(ID_BITS, items, [&](u32 total) { return __umulhi(random, total) + 1; });
    }
};

KERNEL(THREADS, 1) {
    const u32 row = blockIdx.x;
    if (row >= count_of(args.batch, COUNT_OF_OUTPUTS)) {
        return;
    }
    const SampleParams params = args.params[row];
    const u32 slice_width = (args.width + gridDim.y - 1) / gridDim.y;
    const u32 begin = blockIdx.y * slice_width;
    const u32 end = min(args.width, begin + slice_width);
    float* logits = args.logits + (u64)row * args.width;
    // A subnormal temperature counts as 0.
    const bool is_greedy = params.temperature < 1.2e-38f;
    const float gap_scale = is_greedy ? 0 : fminf(LOG2_E / params.temperature, 3e38f);
    pdl_wait_and_trigger(args.batch);

    u32* penalized = (u32*)args.batch.words + params.penalized_start;
    apply_penalties(params, penalized, logits, begin, end);
    __syncthreads();
    const Summary summary = summarize_slice(logits, begin, end, is_greedy, gap_scale);
    Summary* summaries = args.summaries + row * gridDim.y;
    if (threadIdx.x == 0) {
        summaries[blockIdx.y] = summary;
    }
    if (!is_last_block(args.counters + row, gridDim.y)) {
        return;
    }

    // Each lane loads the `Summary` of one slice, as four words.
    const bool has_slice = threadIdx.x % 32 < gridDim.y;
    const uint4 slice = __ldcg((const uint4*)summaries + (has_slice ? threadIdx.x % 32 : 0));
    const u64 slice_best = (u64)slice.y << 32 | slice.x;
    const u64 best = warp_reduce_max(slice_best);
    const bool all_finite = __all_sync(FULL_WARP, slice.w);
    if (is_greedy || !all_finite) {
        return finish_row(args, params, penalized, logits, row, all_finite ? ~(u32)best : NONE);
    }
    const float best_logit = unpack_score(best);
    const float slice_mass =
        has_slice ? __uint_as_float(slice.z) * fast_exp2((unpack_score(slice_best) - best_logit) * gap_scale) : 0;

    Candidates candidates{args, logits, best_logit, gap_scale, 0x1p31f / warp_reduce_sum(slice_mass)};
    if (params.top_k > 0 && params.top_k < args.width) {
        candidates.keep_top_k(params.top_k);
    }
    if (params.top_p < 1) {
        candidates.keep_top_p(params.top_p);
    }
    finish_row(args, params, penalized, logits, row, candidates.draw(params.min_p, params.random));
}
