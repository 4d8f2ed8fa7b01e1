// The first half of LoRA: normalises each row, and multiplies it by its own adapter's `down`.
//
// Grid: x runs over blocks of rows, y over groups of BLOCK_RANKS ranks, and z over sides.
// Order: a thread sums its columns in turn, then the lanes are added, and then the warps in turn.
// Constants: NORM and VECTORS_PER_THREAD, for `InputRow`.

#include "common/pdl.cuh"
#include "lora/adapters.cuh"
#include "matmul/input_row.cuh"

constexpr int BLOCK_RANKS = 4;

KERNEL(THREADS, BLOCKS_PER_SM) {
    const u32 first_row = blockIdx.x * args.block_rows;
    const u32 end_row = min(first_row + args.block_rows, total_rows(args));
    // The vectors of four f16 in a row of `down`.
    const u32 down_stride = (args.width + 7) / 8 * 2;
    InputRow<VECTORS_PER_THREAD> x;
    InputRow<VECTORS_PER_THREAD> norm_weight;
    if (NORM != NO_NORM) {
        norm_weight.load(args.norm.weight, args.width);
    }
    // In a MoE layer the adapters depend on the router. Otherwise the first row's can be loaded before the PDL wait.
    if (args.route) {
        pdl_wait_and_trigger(args.batch);
    }

    // The weights stay in registers for as long as the rows have the same adapter.
    uint2 weights[BLOCK_RANKS][VECTORS_PER_THREAD];
    const uint4* loaded_down = nullptr;
    float* warp_sums = (float*)shared + NORM_SCRATCH_WORDS;
    for (u32 row = first_row; row < end_row; row++) {
        const Adapter adapter = adapter_of(args, row);
        const bool has_these_ranks = BLOCK_RANKS * blockIdx.y < adapter.rank;
        if (has_these_ranks && adapter.down != loaded_down) {
            loaded_down = adapter.down;
            UNROLL
            for (int k = 0; k < BLOCK_RANKS; k++) {
                UNROLL
                for (int i = 0; i < VECTORS_PER_THREAD; i++) {
                    weights[k][i] = x.column(i) < args.width
                                        ? __ldg((const uint2*)loaded_down + (BLOCK_RANKS * blockIdx.y + k) * down_stride
                                                + x.column(i) / 4)
                                        : uint2{0, 0};
                }
            }
        }
        if (row == first_row && !args.route) {
            pdl_wait_and_trigger(args.batch);
        }
        if (!has_these_ranks) {
            continue;
        }

        x.load(args.x + (u64)(row / args.copies) * args.width, args.width);
        const float factor = x.normalize(args.norm, norm_weight, args.width, (float*)shared) * adapter.factor;
        UNROLL
        for (int k = 0; k < BLOCK_RANKS; k++) {
            float sum = 0;
            x.for_each([&](float& value, int i, int c) {
                sum = fmaf(value, unpack_half(c < 2 ? weights[k][i].x : weights[k][i].y, c % 2), sum);
            });
            sum = warp_reduce_sum(sum);
            if (threadIdx.x % 32 == 0) {
                warp_sums[threadIdx.x / 32 * BLOCK_RANKS + k] = sum;
            }
        }
        __syncthreads();
        float sum = 0;
        UNROLL
        for (int warp = 0; warp < THREADS / 32; warp++) {
            sum += warp_sums[BLOCK_RANKS * warp + threadIdx.x % BLOCK_RANKS];
        }
        if (threadIdx.x < BLOCK_RANKS) {
            shrunk_row(args, row)[BLOCK_RANKS * blockIdx.y + threadIdx.x] = sum * factor;
        }
    }
}
