// Picks a token from each row of logits: penalties, temperature, top-k, top-p, min-p, then a draw in the order of ids.
//
// Grid: x runs over rows, y over slices of a row. Each block finds its slice's best token and mass, and the last to
// finish goes on alone. Each filter is a bound on a token's gap to the best, found from histograms of the gap's bits.
// Probabilities are whole multiples of 2^−31, so that their sums do not depend on any order.

// While a logit is penalised, its raw value takes the place of its count; it is put back at the end.
struct Summary { u64 best; float mass; u32 finite; };

constexpr u32 BINS = 2 * THREADS, CANDIDATES = 2048;
static_assert(BINS == 2048, "");

struct Shared {
    u32 bins[BINS], ids[CANDIDATES], gaps[CANDIDATES];
    u64 best[32];
    float mass[32];
    u32 sums[32], found, left, count;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "");

// A score and its token as one number: the higher score wins, and then the lower id.
INLINE u64 entry(float score, u32 id) {
    const u32 bits = __float_as_uint(score + 0.0f);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~id;
}

INLINE float score_of(u64 entry) {
    const u32 bits = entry >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7FFFFFFF : ~bits);
}

// The least key, of `bits` bits, such that the weights of the keys up to it reach `target(total weight)`.
// `each(add)` calls `add(key, weight)` for this thread's items.
template <class Each, class Target> INLINE u32 select(int bits, Each each, Target target) {
    Shared& memory = *(Shared*)shared;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 prefix = 0, left = 0;
    for (int shift = bits - 11; shift >= 0; shift -= 11) {
        memory.bins[threadIdx.x] = memory.bins[THREADS + threadIdx.x] = 0;
        __syncthreads();
        each([&](u32 key, u32 weight) { if (weight && key >> shift >> 11 == prefix) atomicAdd(memory.bins + (key >> shift) % BINS, weight); });
        __syncthreads();
        const u32 first = memory.bins[2 * threadIdx.x], own = first + memory.bins[2 * threadIdx.x + 1];
        u32 through = own, total = 0;
        UNROLL for (int by = 1; by < 32; by *= 2) {
            const u32 before = __shfl_up_sync(NONE, through, by);
            if (lane >= by) through += before;
        }
        if (lane == 31) memory.sums[warp] = through;
        __syncthreads();
        UNROLL for (int w = 0; w < 32; w++) total += memory.sums[w], through += w < warp ? memory.sums[w] : 0;
        if (shift == bits - 11) left = max(1u, min(target(total), total));
        if (through - own < left && left <= through) {
            const bool second = through - own + first < left;
            memory.found = 2 * threadIdx.x + second, memory.left = left - (through - own) - (second ? first : 0);
        }
        __syncthreads();
        prefix = prefix * BINS + memory.found, left = memory.left;
    }
    return prefix;
}

KERNEL(THREADS, 1) {
    Shared& memory = *(Shared*)shared;
    const u32 row = blockIdx.x;
    if (row >= count_of(a.batch, COUNT_OF_OUTPUTS)) return;
    const SampleParams params = a.params[row];
    const u32 slice = (a.width + gridDim.y - 1) / gridDim.y, begin = blockIdx.y * slice, end = min(a.width, begin + slice);
    float* logits = a.logits + (u64)row * a.width;
    const bool greedy = params.temperature < 1.2e-38f;
    const float cold = greedy ? 0 : fminf(LOG2_E / params.temperature, 3e38f);
    await_inputs(a.batch);

    u32* seen = (u32*)a.batch.words + params.penalized_start;
    auto finish = [&](u32 token) {
        if (threadIdx.x == 0) a.sampled[row] = token;
        for (u32 i = threadIdx.x; i < params.penalized_count; i += THREADS)
            if (seen[2 * i] < a.width) logits[seen[2 * i]] = __uint_as_float(__ldcg(seen + 2 * i + 1));
    };
    for (u32 i = threadIdx.x; i < params.penalized_count; i += THREADS) {
        const u32 token = seen[2 * i];
        if (token < begin || token >= end) continue;
        const u32 count = seen[2 * i + 1];
        seen[2 * i + 1] = __float_as_uint(logits[token]);
        if (!isfinite(logits[token])) continue;
        const float scaled = logits[token] < 0 ? logits[token] * params.repetition_penalty : logits[token] / params.repetition_penalty;
        logits[token] = fminf(fmaxf(scaled - (count ? params.presence_penalty : 0) - count * params.frequency_penalty, -3.4e38f), 3.4e38f);
    }
    __syncthreads();
    u64 best = entry(-3.4028234e38f, NONE);
    bool finite = true;
    for (u32 first = begin + threadIdx.x; first < end; first += 8 * THREADS) {
        float scores[8];
        UNROLL for (int i = 0; i < 8; i++) scores[i] = logits[min(first + i * THREADS, end - 1)];
        UNROLL for (int i = 0; i < 8; i++) best = max(best, entry(scores[i], min(first + i * THREADS, end - 1))), finite &= isfinite(scores[i]);
    }
    best = block_max<THREADS>(best, memory.best), finite = __syncthreads_and(finite);
    float mass = 0;
    if (!greedy) {
        for (u32 id = begin + threadIdx.x; id < end; id += THREADS) mass += exp2_fast((logits[id] - score_of(best)) * cold);
        mass = block_sum<THREADS>(mass, memory.mass);
    }
    Summary* summaries = a.summaries + row * gridDim.y;
    if (threadIdx.x == 0) summaries[blockIdx.y] = {best, mass, finite};
    if (!is_last_block(a.counters + row, gridDim.y)) return;

    // There are at most 32 slices.
    const bool has_slice = threadIdx.x % 32 < gridDim.y;
    const uint4 own = __ldcg((const uint4*)summaries + (has_slice ? threadIdx.x % 32 : 0));
    const u64 own_best = (u64)own.y << 32 | own.x;
    best = lanes_max(own_best), finite = __all_sync(NONE, own.w);
    if (greedy || !finite) return finish(finite ? ~(u32)best : NONE);
    const float top = score_of(best);
    const float unit = 0x1p31f / lanes_sum(has_slice ? __uint_as_float(own.z) * exp2_fast((score_of(own_best) - top) * cold) : 0);
    auto weight = [&](u32 gap) { return exp2_fast(-__uint_as_float(gap) * cold); };

    bool listed = false;
    u32 bound = 0x7F800000;
    auto each = [&](auto visit) {
        if (listed) {
            for (u32 i = threadIdx.x; i < memory.count; i += THREADS) if (memory.gaps[i] <= bound) visit(memory.ids[i], memory.gaps[i]);
            return;
        }
        for (u32 first = threadIdx.x; first < a.width; first += 8 * THREADS) {
            u32 gaps[8];
            UNROLL for (int i = 0; i < 8; i++) gaps[i] = first + i * THREADS < a.width ? magnitude(top - __ldcg(logits + first + i * THREADS)) : NONE;
            UNROLL for (int i = 0; i < 8; i++) if (gaps[i] <= bound) visit(first + i * THREADS, gaps[i]);
        }
    };
    // Lists the tokens within the bound in shared memory, if they fit.
    auto list = [&] {
        if (listed) return;
        if (threadIdx.x == 0) memory.count = 0;
        __syncthreads();
        each([&](u32 id, u32 gap) {
            const u32 i = atomicAdd(&memory.count, 1);
            if (i < CANDIDATES) memory.ids[i] = id, memory.gaps[i] = gap;
        });
        __syncthreads();
        listed = memory.count <= CANDIDATES;
    };
    if (params.top_k > 0 && params.top_k < a.width) {
        auto kth = [&](u32) { return params.top_k; };
        if (params.top_k <= THREADS / 2) {
            // At least k tokens are as good as the kth best of the threads' own best.
            u32 least = NONE;
            each([&](u32, u32 gap) { least = min(least, gap); });
            bound = select(33, [&](auto add) { add(least, least != NONE); }, kth);
            list();
        }
        bound = select(33, [&](auto add) { each([&](u32, u32 gap) { add(gap, 1); }); }, kth);
    }
    auto share = [&](u32 gap) { return __float2uint_rn(weight(gap) * unit); };
    if (params.top_p < 1) {
        bound = select(33, [&](auto add) { each([&](u32, u32 gap) { add(gap, share(gap)); }); }, [&](u32 total) { return __float2uint_ru(params.top_p * total); });
    }
    const u32 token = select(22, [&](auto add) { each([&](u32 id, u32 gap) { add(id, weight(gap) >= params.min_p ? share(gap) : 0); }); },
        [&](u32 total) { return __umulhi(params.random, total) + 1; });
    finish(token);
}
