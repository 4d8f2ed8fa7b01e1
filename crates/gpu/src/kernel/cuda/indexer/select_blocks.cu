// Lists the KEPT_BLOCKS best blocks of keys of each row that has more, in ascending order. A tie goes to the earlier.
//
// Grid: x runs over groups, and y over the rows of one. A radix select finds the worst score that is kept. Then each
// warp takes a run of the blocks of keys: it counts those that it keeps, and writes them after those of the warps
// before.

#include "common/math.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"
#include "indexer/index_cache.cuh"
#include "sampling/radix_select.cuh"

KERNEL(THREADS, 1) {
    Shared& memory = *(Shared*)shared;
    const Span group = find_group(args, blockIdx.x);
    const u32 whole_blocks = (group.position + blockIdx.y + 1) / BLOCK_LEN;
    pdl_wait_and_trigger(args.batch);
    if (blockIdx.y >= group.row_count || whole_blocks <= KEPT_BLOCKS) {
        return;
    }

    // No score is negative, so the best has the least key. The sign is shifted out, which spreads the first histogram.
    const float* scores = args.scores + ((u64)blockIdx.x * GROUP_ROWS + blockIdx.y) * args.max_blocks;
    auto key_of = [&](u32 block) { return ~abs_bits(scores[block]) << 1; };
    auto for_each_block = [&](auto add) {
        UNROLL_BY(8)
        for (u32 block = threadIdx.x; block < whole_blocks; block += THREADS) {
            add(key_of(block), 1);
        }
    };
    const u32 worst_key = radix_select(3 * RADIX_BITS, for_each_block, [](u32) { return (u32)KEPT_BLOCKS; });
    const u32 kept_ties = memory.remaining;

    const u32 lane = threadIdx.x % 32;
    const u32 warp = threadIdx.x / 32;
    const u32 run_len = div_ceil(whole_blocks, THREADS) * 32;
    const u32 run_start = min(warp * run_len, whole_blocks);
    const u32 run_end = min(run_start + run_len, whole_blocks);
    u32 better = 0;
    u32 ties = 0;
    UNROLL_BY(8)
    for (u32 block = run_start + lane; block < run_end; block += 32) {
        better += key_of(block) < worst_key;
        ties += key_of(block) == worst_key;
    }
    // The histogram is no longer needed, and takes each warp's two counts.
    memory.bins[warp] = warp_reduce_sum(better);
    memory.bins[32 + warp] = warp_reduce_sum(ties);
    __syncthreads();
    better = warp_reduce_sum(lane < warp ? memory.bins[lane] : 0);
    ties = warp_reduce_sum(lane < warp ? memory.bins[32 + lane] : 0);

    float* selection = args.out + (u64)(group.first_row + blockIdx.y) * KEPT_BLOCKS;
    const u32 earlier_lanes = (1u << lane) - 1;
    for (u32 first = run_start; first < run_end; first += 32) {
        const u32 block = first + lane;
        const u32 key = block < run_end ? key_of(block) : NONE;
        const u32 better_lanes = __ballot_sync(FULL_WARP, key < worst_key);
        const u32 tied_lanes = __ballot_sync(FULL_WARP, key == worst_key);
        const u32 ties_before = ties + __popc(tied_lanes & earlier_lanes);
        if (key < worst_key || (key == worst_key && ties_before < kept_ties)) {
            selection[better + __popc(better_lanes & earlier_lanes) + min(ties_before, kept_ties)] = block;
        }
        better += __popc(better_lanes);
        ties += __popc(tied_lanes);
    }
}
