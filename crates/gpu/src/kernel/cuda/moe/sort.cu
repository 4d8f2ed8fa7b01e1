// Groups a MoE layer's rows by expert, with a counting sort, for the grouped GEMM. A row is one choice of one token.
// Each expert's rows fill whole blocks of `block_slots` slots, so that a block of `gemm.cu` meets only one expert.
//
// Grid: one block.
// Order: that within an expert is left to chance, since no row's result depends on its slot.

#include "common/batch.cuh"
#include "common/pdl.cuh"

KERNEL(THREADS, 1) {
    // Both have an entry for each expert.
    u32* row_counts = (u32*)shared;
    u32* next_slots = row_counts + args.expert_count;
    const u32 rows = count_of(args.batch, args.count_index) * args.top_k;
    for (u32 expert = threadIdx.x; expert < args.expert_count; expert += THREADS) {
        row_counts[expert] = 0;
    }
    pdl_wait_and_trigger(args.batch);
    for (u32 slot = threadIdx.x; slot < args.blocks * args.block_slots; slot += THREADS) {
        args.sorted[slot] = NONE;
    }
    for (u32 block = threadIdx.x; block < args.blocks; block += THREADS) {
        args.experts[block] = NONE;
    }
    auto expert_of = [&](u32 row) { return (u32)args.route[row / args.top_k * 2 * args.top_k + row % args.top_k]; };
    __syncthreads();

    for (u32 row = threadIdx.x; row < rows; row += THREADS) {
        atomicAdd(row_counts + expert_of(row), 1);
    }
    __syncthreads();

    for (u32 expert = threadIdx.x; expert < args.expert_count; expert += THREADS) {
        u32 first_block = 0;
        for (u32 earlier = 0; earlier < expert; earlier++) {
            // The shift divides by `block_slots`, which is a power of two.
            first_block += (row_counts[earlier] + args.block_slots - 1) >> (31 - __clz(args.block_slots));
        }
        next_slots[expert] = first_block * args.block_slots;
        for (u32 block = 0; block * args.block_slots < row_counts[expert]; block++) {
            args.experts[first_block + block] = expert;
        }
    }
    __syncthreads();

    for (u32 row = threadIdx.x; row < rows; row += THREADS) {
        args.sorted[atomicAdd(next_slots + expert_of(row), 1)] = row;
    }
}
