// A weighted radix select by the whole block, from which `sample.cu` builds top-k, top-p and the draw itself.

#include "common/prelude.cuh"

// Each pass settles so many bits of the answer, with a histogram of which each thread scans two bins.
constexpr int RADIX_BITS = 11;
constexpr u32 BINS = 2 * THREADS;
static_assert(BINS == 1 << RADIX_BITS, "each thread must have two bins");
// The most tokens that are listed in shared memory, so that later passes need not read the whole row.
constexpr u32 MAX_LISTED = 4096;

struct Shared {
    u32 bins[BINS];
    u32 listed_gaps[MAX_LISTED];
    // These three have an entry for each warp.
    u64 warp_bests[32];
    float warp_masses[32];
    u32 warp_weights[32];
    // The bin in which a pass reaches its target, and how much of the target lies within that bin.
    u32 found_bin;
    u32 remaining;
    u32 listed_count;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must allot all of the shared memory");

// Returns the least key such that the weights of all keys up to it reach `target(total weight)`. `key_bits` is a
// multiple of RADIX_BITS, and `for_each_item(add)` must call `add(key, weight)` for each of this thread's items.
template <class Items, class Target>
INLINE u32 radix_select(int key_bits, Items for_each_item, Target target) {
    Shared& memory = *(Shared*)shared;
    const u32 lane = threadIdx.x % 32;
    const u32 warp = threadIdx.x / 32;
    // The answer's bits so far, and what remains of the target among the keys that begin with them.
    u32 prefix = 0;
    u32 remaining = 0;
    for (int shift = key_bits - RADIX_BITS; shift >= 0; shift -= RADIX_BITS) {
        memory.bins[THREADS + threadIdx.x] = 0;
        memory.bins[threadIdx.x] = 0;
        __syncthreads();
        for_each_item([&](u32 key, u32 weight) {
            // One shift by the sum could be by more than 31 bits.
            if (weight && key >> shift >> RADIX_BITS == prefix) {
                atomicAdd(memory.bins + (key >> shift) % BINS, weight);
            }
        });
        __syncthreads();

        // A scan finds the weight of all bins up to and including this thread's two.
        const u32 first_bin = memory.bins[2 * threadIdx.x];
        const u32 both_bins = first_bin + memory.bins[2 * threadIdx.x + 1];
        u32 cumulative = both_bins;
        u32 total = 0;
        UNROLL
        for (int offset = 1; offset < 32; offset *= 2) {
            const u32 earlier = __shfl_up_sync(FULL_WARP, cumulative, offset);
            if (lane >= offset) {
                cumulative += earlier;
            }
        }
        if (lane == 31) {
            memory.warp_weights[warp] = cumulative;
        }
        __syncthreads();
        UNROLL
        for (int i = 0; i < 32; i++) {
            total += memory.warp_weights[i];
            cumulative += i < warp ? memory.warp_weights[i] : 0;
        }

        if (shift == key_bits - RADIX_BITS) {
            remaining = max(1u, min(target(total), total));
        }
        if (cumulative - both_bins < remaining && remaining <= cumulative) {
            const bool is_second = cumulative - both_bins + first_bin < remaining;
            memory.found_bin = 2 * threadIdx.x + is_second;
            memory.remaining = remaining - (cumulative - both_bins) - (is_second ? first_bin : 0);
        }
        __syncthreads();
        prefix = prefix * BINS + memory.found_bin;
        remaining = memory.remaining;
    }
    return prefix;
}
