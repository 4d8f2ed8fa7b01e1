// Samples a token from each row of logits: penalties, temperature, top-k, top-p, min-p, and then a draw in the order of
// the ids. The token is NONE if a logit is not finite.
//
// A token's gap is the best logit minus its own. Each filter is a bound on the gap, and `radix_select.cuh` finds it
// from the gaps' bits, so nothing is sorted.
//
// A row is cut into at most THREADS runs. Their summaries let the filters skip most runs, and the draw read only one.
//
// Grid: x runs over rows, and y over slices of a row's runs. A warp sums up a run, and the last block to finish goes on
// alone, with a thread for each run.
// Order: the runs do not depend on the grid. Probabilities are whole multiples of 2^−31, whose sums have no order.

#include "common/batch.cuh"
#include "common/math.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"
#include "sampling/radix_select.cuh"

// The bits of a gap, rounded up to whole passes of the select.
constexpr int GAP_BITS = 33;
// So many logits are loaded together.
constexpr int LOADS_PER_THREAD = 8;
constexpr u32 WARPS = THREADS / 32;

// What a warp finds in a run.
struct Summary {
    // From `pack_score`.
    u64 best;
    // The sum of the tokens' weights, where that of the best is 1.
    float mass;
    u32 all_finite;
};

// This follows the select's own shared memory.
struct SharedRuns {
    // The gap of each run's best token.
    u32 gaps[THREADS];
    u32 probabilities[THREADS];
};
static_assert(sizeof(Shared) + sizeof(SharedRuns) <= SHARED_BYTES, "the host must allot all of the shared memory");

// The runs of a row of logits.
struct Runs {
    const float* logits;
    const u32 width;
    const u32 len = div_ceil(width, THREADS * 32 * LOADS_PER_THREAD) * 32 * LOADS_PER_THREAD;
    const u32 count = div_ceil(width, len);

    // A warp takes a run. This calls `visit(id, logit)` for each of this lane's tokens.
    template <class F>
    INLINE void for_each_token(u32 run, F visit) const {
        for (u32 first = run * len + threadIdx.x % 32; first < (run + 1) * len; first += 32 * LOADS_PER_THREAD) {
            float scores[LOADS_PER_THREAD];
            UNROLL
            for (int i = 0; i < LOADS_PER_THREAD; i++) {
                scores[i] = __ldcg(logits + min(first + 32 * i, width - 1));
            }
            UNROLL
            for (int i = 0; i < LOADS_PER_THREAD; i++) {
                if (first + 32 * i < width) {
                    visit(first + 32 * i, scores[i]);
                }
            }
        }
    }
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

// A whole warp must call this. A token's weight is 2^(−gap · gap_scale).
INLINE Summary summarize_run(const Runs& runs, u32 run, bool is_greedy, float gap_scale) {
    u64 best = pack_score(-3.4028234e38f, NONE);
    bool all_finite = true;
    runs.for_each_token(run, [&](u32 id, float logit) {
        best = max(best, pack_score(logit, id));
        all_finite &= isfinite(logit);
    });
    best = warp_reduce_max(best);
    float mass = 0;
    if (!is_greedy) {
        runs.for_each_token(run,
                            [&](u32, float logit) { mass += fast_exp2((logit - unpack_score(best)) * gap_scale); });
    }
    return {best, warp_reduce_sum(mass), (u32)__all_sync(FULL_WARP, all_finite)};
}

// The tokens of a row that have passed the filters so far. Gaps are given as the bits of floats, which have their
// order. The whole block must call the filters and the draw.
struct Candidates {
    const Runs& runs;
    SharedRuns& run_memory;
    const float best_logit;
    const float gap_scale;
    // The sum of all tokens' weights.
    const float mass;
    // Whether shared memory lists them all.
    bool are_listed = false;
    u32 max_gap = INFINITY_BITS;

    INLINE bool are_filtered() const {
        return max_gap != INFINITY_BITS;
    }

    // A token's probability relative to that of the best.
    INLINE float weight(u32 gap) const {
        return fast_exp2(-__uint_as_float(gap) * gap_scale);
    }

    // Turns a weight into a probability, times 2^31.
    INLINE u32 probability(float weight) const {
        return __float2uint_rn(weight * (0x1p31f / mass));
    }

    // Calls `visit(run)` for each of this warp's runs that has a candidate.
    template <class F>
    INLINE void for_each_run(F visit) const {
        for (u32 run = threadIdx.x / 32; run < runs.count; run += WARPS) {
            if (run_memory.gaps[run] <= max_gap) {
                visit(run);
            }
        }
    }

    // Calls `visit(id, gap)` for each of this lane's candidates in a run.
    template <class F>
    INLINE void for_each_in(u32 run, F visit) const {
        runs.for_each_token(run, [&](u32 id, float logit) {
            const u32 gap = abs_bits(best_logit - logit);
            if (gap <= max_gap) {
                visit(id, gap);
            }
        });
    }

    // Calls `visit(gap)` for each of this thread's candidates.
    template <class F>
    INLINE void for_each(F visit) const {
        const Shared& memory = *(Shared*)shared;
        if (!are_listed) {
            return for_each_run([&](u32 run) { for_each_in(run, [&](u32, u32 gap) { visit(gap); }); });
        }
        for (u32 i = threadIdx.x; i < memory.listed_count; i += THREADS) {
            if (memory.listed_gaps[i] <= max_gap) {
                visit(memory.listed_gaps[i]);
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
        for_each([&](u32 gap) {
            const u32 i = atomicAdd(&memory.listed_count, 1);
            if (i < MAX_LISTED) {
                memory.listed_gaps[i] = gap;
            }
        });
        __syncthreads();
        are_listed = memory.listed_count <= MAX_LISTED;
    }

    INLINE void keep_top_k(u32 top_k) {
        auto target = [&](u32) { return top_k; };
        if (top_k <= runs.count) {
            // At least k tokens are as good as the kth best of the runs' own best, so that is a cheap first bound.
            auto run_bests = [&](auto add) { add(run_memory.gaps[threadIdx.x], threadIdx.x < runs.count); };
            max_gap = radix_select(GAP_BITS, run_bests, target);
            try_to_list();
        }
        max_gap = radix_select(GAP_BITS, [&](auto add) { for_each([&](u32 gap) { add(gap, 1); }); }, target);
    }

    // This is min-p.
    INLINE void keep_weights_from(float min_weight) {
        if (min_weight > 0) {
            max_gap = min(max_gap, abs_bits(__log2f(fminf(min_weight, 1)) / gap_scale));
        }
    }

    INLINE void keep_top_p(float top_p) {
        const bool had_all = !are_filtered();
        if (had_all) {
            // All tokens that are less likely than this have less than 1 − p together, so that is a cheap first bound.
            keep_weights_from(0.99f * (1 - top_p) * mass / runs.width);
            try_to_list();
        }
        auto items = [&](auto add) { for_each([&](u32 gap) { add(gap, probability(weight(gap))); }); };
        auto target = [&](u32 total) { return __float2uint_ru(top_p * (had_all ? 0x1p31f : total)); };
        max_gap = radix_select(GAP_BITS, items, target);
    }

    // Draws a run, and then a token within it. `run_mass` is the weight of all tokens of this thread's run, and
    // `random` is a uniform number in [0, 1), times 2^32.
    INLINE u32 draw(float run_mass, u32 random) const {
        const Shared& memory = *(Shared*)shared;
        run_memory.probabilities[threadIdx.x] = are_filtered() ? 0 : probability(run_mass);
        if (are_filtered()) {
            __syncthreads();
            for_each_run([&](u32 run) {
                u32 sum = 0;
                for_each_in(run, [&](u32, u32 gap) { sum += probability(weight(gap)); });
                sum = warp_reduce_sum(sum);
                if (threadIdx.x % 32 == 0) {
                    run_memory.probabilities[run] = sum;
                }
            });
        }
        auto all_runs = [&](auto add) { add(threadIdx.x, run_memory.probabilities[threadIdx.x]); };
        const u32 run = radix_select(RADIX_BITS, all_runs, [&](u32 total) { return __umulhi(random, total) + 1; });

        // Within the run, weights are relative to its own best, so that they cannot all round to 0.
        const float share = (float)(memory.remaining - 1) / run_memory.probabilities[run];
        const float scale = 0x1p31f / runs.len / weight(run_memory.gaps[run]);
        auto tokens = [&](auto add) {
            if (threadIdx.x < 32) {
                for_each_in(run,
                            [&](u32 id, u32 gap) { add(id - run * runs.len, __float2uint_rn(weight(gap) * scale)); });
            }
        };
        const int id_bits = runs.len <= BINS ? RADIX_BITS : 2 * RADIX_BITS;
        return run * runs.len + radix_select(id_bits, tokens, [&](u32 total) { return (u32)(share * total) + 1; });
    }
};

KERNEL(THREADS, 1) {
    Shared& memory = *(Shared*)shared;
    const u32 row = blockIdx.x;
    if (row >= count_of(args.batch, COUNT_OF_OUTPUTS)) {
        return;
    }
    const SampleParams params = args.params[row];
    float* logits = args.logits + (u64)row * args.width;
    const Runs runs{logits, args.width};
    const u32 slice_runs = div_ceil(runs.count, gridDim.y);
    const u32 first_run = blockIdx.y * slice_runs;
    const u32 end_run = min(runs.count, first_run + slice_runs);
    // A subnormal temperature counts as 0.
    const bool is_greedy = params.temperature < 1.2e-38f;
    const float gap_scale = is_greedy ? 0 : fminf(LOG2_E / params.temperature, 3e38f);
    pdl_wait_and_trigger(args.batch);

    u32* penalized = (u32*)args.batch.words + params.penalized_start;
    apply_penalties(params, penalized, logits, first_run * runs.len, min(args.width, end_run * runs.len));
    __syncthreads();
    Summary* summaries = args.summaries + row * THREADS;
    for (u32 run = first_run + threadIdx.x / 32; run < end_run; run += WARPS) {
        const Summary summary = summarize_run(runs, run, is_greedy, gap_scale);
        if (threadIdx.x % 32 == 0) {
            summaries[run] = summary;
        }
    }
    if (!is_last_block(args.counters + row, gridDim.y)) {
        return;
    }

    // Each thread loads the `Summary` of one run, as four words.
    const bool has_run = threadIdx.x < runs.count;
    const uint4 summary = __ldcg((const uint4*)summaries + (has_run ? threadIdx.x : 0));
    const u64 run_best = (u64)summary.y << 32 | summary.x;
    const u64 best = block_reduce_max<THREADS>(run_best, memory.warp_bests);
    const bool all_finite = __syncthreads_and(summary.w);
    if (is_greedy || !all_finite) {
        return finish_row(args, params, penalized, logits, row, all_finite ? ~(u32)best : NONE);
    }
    const float best_logit = unpack_score(best);
    const float run_gap = best_logit - unpack_score(run_best);
    const float run_mass = has_run ? __uint_as_float(summary.z) * fast_exp2(-run_gap * gap_scale) : 0;
    SharedRuns& run_memory = *(SharedRuns*)(shared + sizeof(Shared));
    run_memory.gaps[threadIdx.x] = abs_bits(run_gap);
    const float mass = block_reduce_sum<THREADS>(run_mass, memory.warp_masses);

    Candidates candidates{runs, run_memory, best_logit, gap_scale, mass};
    if (params.top_k > 0 && params.top_k < args.width) {
        candidates.keep_top_k(params.top_k);
    }
    if (params.top_p < 1) {
        candidates.keep_top_p(params.top_p);
    }
    candidates.keep_weights_from(params.min_p);
    finish_row(args, params, penalized, logits, row, candidates.draw(run_mass, params.random));
}
