// Normalises rows, and writes them in f16 as the operand of the GEMMs on cooperative matrices.
//
// Layout: see `gemm_operand.wgsl`.
// Grid: a block for each slot; y continues x. A thread holds THREAD_PAIRS pairs of vectors, which are 32 columns apart
// in the row and side by side in the operand.
// Order: a thread sums its pairs in turn, and then the threads are added as in `reduce.wgsl`.
// Constants: DEFERRED_RMS and NORM_FIRST are as in `gemv.wgsl`.

#include "common/batch.wgsl"
#include "common/norm.wgsl"
#include "matmul/gemm_operand.wgsl"

// A row is scaled so that its greatest magnitude is at least this, and under twice this.
const ROW_TOP = 16384.0;

@compute @workgroup_size(THREADS)
fn main_kernel(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let slot = block.y * grid.x + block.x;
    if slot >= args.slot_count {
        return;
    }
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

    // The row is padded with zeros to whole chunks.
    let row_start = row / args.copies * args.width;
    #if NORM_FIRST
        let stats = norm_stats(thread, row_start, args.width);
    #end
    var sum_of_squares = 0.0;
    var max_abs = 0u;
    #for i THREAD_PAIRS
        let column_$i = 8u * $i * THREADS + thread / 8u * 64u + thread % 8u * 4u;
        #for v 2
            var x_$i_$v = load_four(args.x, row_start, column_$i + 32u * $v, args.width);
            #if DEFERRED_RMS
                sum_of_squares += dot(x_$i_$v, x_$i_$v);
                x_$i_$v *= load_four(args.norm.weight, 0u, column_$i + 32u * $v, args.width);
            #end
            #if NORM_FIRST
                x_$i_$v = normalize_four(x_$i_$v, stats, column_$i + 32u * $v, args.width);
            #end
            max_abs = max(max_abs, max_abs_bits(x_$i_$v));
        #end
    #end
    max_abs = block_reduce_max(thread, max_abs);
    // Keeping only the exponent gives a power of two, so that scaling rounds nothing. A NaN stays one.
    max_abs = select(max_abs & INFINITY_BITS, max_abs, max_abs >= INFINITY_BITS);
    #for i THREAD_PAIRS
        if column_$i < div_ceil(args.width, 128u) * 128u {
            #for v 2
                let scaled_$v = x_$i_$v * scaling_factor(max_abs, ROW_TOP);
                let words_$v = vec2(pack2x16float(scaled_$v.xz), pack2x16float(scaled_$v.yw));
            #end
            let index = operand_index(args.width, slot, permuted_column(column_$i));
            heap_vectors[args.operand.x / 16u + index / 8u] = vec4(words_0, words_1);
        }
    #end

    var factor = bitcast<f32>(max_abs) / ROW_TOP;
    #if DEFERRED_RMS
        factor *= inverseSqrt(block_reduce_sum(thread, sum_of_squares) / f32(args.width) + args.norm.epsilon);
    #end
    if thread == 0u {
        store_float(args.slots, 2u * slot, factor);
    }
}
