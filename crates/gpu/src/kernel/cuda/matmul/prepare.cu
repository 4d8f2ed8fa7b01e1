// Normalises rows, and writes them in f16 as the operand of `gemm.cu`.
//
// Grid: a block for each TEAMS slots, with a team of threads for each; y continues x.
// Order: a thread sums its squares in turn, then the lanes are added, and then the warps.
// Constants: NORM and VECTORS_PER_THREAD, for `InputRow`. Unless HADAMARD_LEN is 0, the normalised rows go through
// `hadamard.cuh`.

#include "common/batch.cuh"
#include "common/pdl.cuh"
#include "matmul/gemm_operand.cuh"
#include "matmul/hadamard.cuh"
#include "matmul/input_row.cuh"

using TeamRow = InputRow<VECTORS_PER_THREAD, THREADS / TEAMS>;

#if HADAMARD_LEN
// Dividing by the whole length, and not by its root, keeps the row within f16. Returns the factor that makes up for it.
INLINE float to_hadamard_basis(TeamRow& x, const Args& args) {
    UNROLL
    for (int i = 0; i < VECTORS_PER_THREAD; i++) {
        flip_and_scale(x.values[i], load_signs(args.signs, x.column(i), args.width), x.column(i), 1.0f / HADAMARD_LEN);
    }
    UNROLL
    for (int i = 0; i < VECTORS_PER_THREAD; i++) {
        hadamard<HADAMARD_LEN, 1>(x.values + i, (float4*)((float*)shared + NORM_SCRATCH_WORDS));
    }
    return sqrtf(HADAMARD_LEN);
}
#endif

KERNEL(THREADS, 1) {
    const u32 first_slot = (blockIdx.y * gridDim.x + blockIdx.x) * TEAMS;
    if (first_slot >= args.slot_count) {
        return;
    }
    TeamRow x;
    TeamRow norm_weight;
    if (NORM != NO_NORM) {
        norm_weight.load(args.norm.weight, args.width);
    }
    const u32 team = threadIdx.x / (THREADS / TEAMS);
    const u32 slot = first_slot + team;
    const u32 row_count = count_of(args.batch, args.count_index);
    // `shrink.cu` reads the same input, and triggers only once that is ready. So the two can run side by side.
    if (args.after_shrink) {
        pdl_trigger();
    } else {
        pdl_wait_and_trigger(args.batch);
    }

    auto row_of = [&](u32 slot) { return args.sorted ? args.sorted[slot] : slot < row_count ? slot : NONE; };
    const u32 first_row = row_of(first_slot);
    const u32 row = row_of(slot);
    float factor = 0;
    // A block's empty slots are its last. Their teams must reach the barriers too, so they repeat the first row.
    if (first_row != NONE) {
        x.load(args.x + (u64)((row == NONE ? first_row : row) / args.copies) * args.x_stride, args.width);
        factor = x.normalize(args.norm, norm_weight, args.width, (float*)shared + team * NORM_SCRATCH_WORDS);
#if HADAMARD_LEN
        factor *= to_hadamard_basis(x, args);
#endif
        UNROLL
        for (int i = 0; i < VECTORS_PER_THREAD; i++) {
            if (row == NONE || x.column(i) / 128 * 128 >= args.width) {
                break;
            }
            // Lanes that are 8 apart trade a pair of numbers, so that each writes 8 consecutive bytes.
            const uint2 pairs = x.to_f16(i);
            const bool is_upper = threadIdx.x & 8;
            const u32 traded = __shfl_xor_sync(FULL_WARP, is_upper ? pairs.x : pairs.y, 8);
            const u32 column = is_upper ? x.column(i) - 32 + 2 : x.column(i);
            *(uint2*)(args.operand + operand_offset(args.slot_count, slot, column)) =
                is_upper ? uint2{traded, pairs.y} : uint2{pairs.x, traded};
        }
    }
    if (x.thread_in_team() == 0) {
        args.slots[slot] = {row == NONE ? 0 : factor, row};
    }
    // The first block of every kernel must wait: see `pdl.cuh`.
    if (args.after_shrink && first_slot == 0) {
        pdl_wait_and_trigger(args.batch);
    }
}
