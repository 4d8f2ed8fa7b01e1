// Groups a MoE layer's rows by expert, with a counting sort, for the grouped GEMM. A row is one choice of one token.
//
// Layout: each expert's rows fill whole blocks of `block_slots` slots, so that a block of `gemm.wgsl` meets only one of
// the EXPERTS.
// Grid: one block.
// Order: that within an expert is left to chance, since no row's result depends on its slot.

#include "common/batch.wgsl"

var<workgroup> row_counts: array<atomic<u32>, EXPERTS>;
var<workgroup> next_slots: array<atomic<u32>, EXPERTS>;

fn expert_of(row: u32) -> u32 {
    return u32(load_float(args.route, row / args.top_k * 2u * args.top_k + row % args.top_k));
}

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32) {
    let rows = count_of(args.count_index) * args.top_k;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&row_counts[expert], 0u);
    }
    for (var slot = thread; slot < args.blocks * args.block_slots; slot += THREADS) {
        heap[args.sorted.x / 4u + slot] = NONE;
    }
    for (var block = thread; block < args.blocks; block += THREADS) {
        heap[args.experts.x / 4u + block] = NONE;
    }
    workgroupBarrier();
    storageBarrier();

    for (var row = thread; row < rows; row += THREADS) {
        atomicAdd(&row_counts[expert_of(row)], 1u);
    }
    workgroupBarrier();

    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var first_block = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            // The shift divides by `block_slots`, which is a power of two.
            let rounded_up = atomicLoad(&row_counts[earlier]) + args.block_slots - 1u;
            first_block += rounded_up >> firstLeadingBit(args.block_slots);
        }
        atomicStore(&next_slots[expert], first_block * args.block_slots);
        for (var block = 0u; block * args.block_slots < atomicLoad(&row_counts[expert]); block++) {
            heap[args.experts.x / 4u + first_block + block] = expert;
        }
    }
    workgroupBarrier();

    for (var row = thread; row < rows; row += THREADS) {
        let slot = atomicAdd(&next_slots[expert_of(row)], 1u);
        heap[args.sorted.x / 4u + slot] = row;
    }
}
