// Normalises rows, and writes them in f16 as the operand of `gemm.wgsl`.
//
// Layout: see `gemm_operand.wgsl`.
// Grid: a block for each slot.
// Order: that of `norm.wgsl`.

#include "common/batch.wgsl"
#include "common/norm.wgsl"
#include "matmul/gemm_operand.wgsl"

// A row is scaled so that its greatest magnitude is at least this, and under twice this.
const ROW_TOP = 16384.0;

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let slot = block.x;
    var row = select(NONE, slot, slot < count_of(args.count_index));
    if args.sorted.x != 0u {
        row = word(args.sorted, slot);
    }
    if thread == 0u {
        heap[args.slots.x / 4u + 2u * slot + 1u] = row;
    }
    if as_uniform(thread, row) == NONE {
        return;
    }

    let row_start = row / args.copies * args.width;
    let stats = norm_stats(thread, row_start, args.width);
    var max_abs = 0u;
    for (var column = 4u * thread; column < args.width; column += 4u * THREADS) {
        let x = normalize_four(load_four(args.x, row_start, column, args.width), stats, column, args.width);
        max_abs = max(max_abs, max_abs_bits(x));
    }
    max_abs = block_reduce_max(thread, max_abs);
    // Keeping only the exponent gives a power of two, so that scaling rounds nothing. A NaN stays one.
    max_abs = select(max_abs & INFINITY_BITS, max_abs, max_abs >= INFINITY_BITS);
    if thread == 0u {
        store_float(args.slots, 2u * slot, bitcast<f32>(max_abs) / ROW_TOP);
    }

    // The row is padded with zeros to whole chunks.
    for (var column = 4u * thread; column < div_ceil(args.width, 128u) * 128u; column += 4u * THREADS) {
        let x = normalize_four(load_four(args.x, row_start, column, args.width), stats, column, args.width);
        let scaled = x * scaling_factor(max_abs, ROW_TOP);
        let index = args.operand.x / 4u + operand_index(args.width, slot, permuted_column(column)) / 2u;
        heap[index] = pack2x16float(scaled.xy);
        heap[index + 1u] = pack2x16float(scaled.zw);
    }
}
