// Groups a MoE layer's rows by expert, with a counting sort, for the grouped GEMM. A row is one choice of one token.
// Each expert's rows fill whole blocks of `block_slots` slots, so that a block of `gemm.cu` meets only one expert.
//
// Grid: the experts are dealt to the blocks along x, which are a power of two. Each block counts the rows of all.
// Order: that within an expert is left to chance, since no row's result depends on its slot.

#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"

constexpr int LOADED_ROWS = 8;

KERNEL(THREADS, 1) {
    // Both have an entry for each expert.
    u32* row_counts = (u32*)shared;
    u32* next_slots = row_counts + args.expert_count;
    const u32 rows = count_of(args.batch, args.count_index) * args.top_k;
    for (u32 expert = threadIdx.x; expert < args.expert_count; expert += THREADS) {
        row_counts[expert] = 0;
    }
    pdl_wait_and_trigger(args.batch);
    // Calls `visit(row, expert)` for each of this thread's rows. Several loads are in flight together.
    auto for_each_row = [&](auto visit) {
        for (u32 first = threadIdx.x; first < rows; first += LOADED_ROWS * THREADS) {
            float experts[LOADED_ROWS];
            UNROLL
            for (int i = 0; i < LOADED_ROWS; i++) {
                // A token's experts are followed by as many weights.
                const u32 row = first + i * THREADS;
                experts[i] = row < rows ? args.route[2 * row - row % args.top_k] : 0;
            }
            UNROLL
            for (int i = 0; i < LOADED_ROWS; i++) {
                if (first + i * THREADS < rows) {
                    visit(first + i * THREADS, (u32)experts[i]);
                }
            }
        }
    };
    __syncthreads();

    for_each_row([&](u32, u32 expert) { atomicAdd(row_counts + expert, 1); });
    __syncthreads();

    // The blocks of slots that the experts before one take. A whole warp must call this.
    const u32 lane = threadIdx.x % 32;
    auto blocks_before = [&](u32 expert) {
        u32 blocks = 0;
        for (u32 earlier = lane; earlier < expert; earlier += 32) {
            blocks += div_ceil(row_counts[earlier], args.block_slots);
        }
        return warp_reduce_sum(blocks);
    };
    // A warp takes each of this block's experts. It names the expert in its blocks of slots, and empties the spare
    // slots.
    for (u32 expert = threadIdx.x / 32 * gridDim.x + blockIdx.x; expert < args.expert_count;
         expert += THREADS / 32 * gridDim.x) {
        const u32 first_block = blocks_before(expert);
        const u32 blocks = div_ceil(row_counts[expert], args.block_slots);
        if (lane == 0) {
            next_slots[expert] = first_block * args.block_slots;
        }
        for (u32 block = lane; block < blocks; block += 32) {
            args.experts[first_block + block] = expert;
        }
        for (u32 slot = row_counts[expert] + lane; slot < blocks * args.block_slots; slot += 32) {
            args.sorted[first_block * args.block_slots + slot] = NONE;
        }
    }
    // The whole grid empties the blocks of slots that are left over.
    const u32 used_blocks = blocks_before(args.expert_count);
    const u32 thread = blockIdx.x * THREADS + threadIdx.x;
    for (u32 block = used_blocks + thread; block < args.blocks; block += gridDim.x * THREADS) {
        args.experts[block] = NONE;
    }
    for (u32 slot = used_blocks * args.block_slots + thread; slot < args.blocks * args.block_slots;
         slot += gridDim.x * THREADS) {
        args.sorted[slot] = NONE;
    }
    __syncthreads();

    for_each_row([&](u32 row, u32 expert) {
        if ((expert & (gridDim.x - 1)) == blockIdx.x) {
            args.sorted[atomicAdd(next_slots + expert, 1)] = row;
        }
    });
}
