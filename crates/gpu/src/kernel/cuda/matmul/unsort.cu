// Finishes projections whose matrices have their rows sorted by width. It fetches each result from where the matmuls
// left it, and computes `activation(y + bias) · times + plus`, where `times` is the result of a pair's second matrix.
//
// Grid: x runs over rows, y over columns, a thread for each, and z over the parts.

#include "common/activation.cuh"
#include "common/batch.cuh"
#include "common/pdl.cuh"

KERNEL(THREADS, 1) {
    const UnsortPart& part = args.parts[blockIdx.z];
    const u32 row = blockIdx.x;
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    const bool is_idle = row >= count_of(args.batch, args.count_index) * args.choices || column >= part.width;
    u32 positions[2];
    auto load_positions = [&](u32 expert) {
        UNROLL
        for (int side = 0; side < 2; side++) {
            positions[side] = part.positions[side] ? part.positions[side][(u64)expert * part.width + column] : column;
        }
    };
    // What is constant is loaded while the kernel before still runs.
    if (!is_idle && !args.route) {
        load_positions(0);
    }
    const float bias = !is_idle && part.bias ? part.bias[column] : 0;
    pdl_wait_and_trigger(args.batch);
    if (is_idle) {
        return;
    }
    if (args.route) {
        load_positions(args.route[row / args.choices * args.choices + row]);
    }

    const u64 row_start = (u64)row * part.width;
    // The result of one matrix, with what any LoRA adapter adds. Adding −0 changes no bit.
    auto matmul_result = [&](int side) {
        const float addend = part.addends[side] ? part.addends[side][row_start + column] : -0.0f;
        return __fadd_rn(part.results[side][row_start + positions[side]], addend);
    };
    const float y = matmul_result(0);
    const float times = part.results[1] ? matmul_result(1) : 1;
    const float plus = part.plus ? part.plus[row_start + column] : 0;
    part.out[row_start + column] = fmaf(activate(part.activation, __fadd_rn(y, bias)), times, plus);
}
