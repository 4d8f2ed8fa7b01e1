// Normalises rows, and writes them as the operand of `gemm_tiled.wgsl` or `gemm_narrow.wgsl`: as floats to
// `args.operand` and as integers to `args.integers`, unless that address is null.
//
// Layout: see `plain_operand.wgsl`.
// Grid: a block for each slot; y continues x. A thread takes a group at a time.
// Order: that of `norm.wgsl`.

#include "common/batch.wgsl"
#include "common/norm.wgsl"
#include "matmul/plain_operand.wgsl"
#include "matmul/split_bytes.wgsl"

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

    let row_start = row / args.copies * args.width;
    let stats = norm_stats(thread, row_start, args.width);
    for (var group = thread; group < 4u * div_ceil(args.width, 128u); group += THREADS) {
        #for j 8
            let column_$j = 32u * group + 4u * $j;
            let raw_$j = load_four(args.x, row_start, column_$j, args.width);
        #end
        #for j 8
            let x_$j = normalize_four(raw_$j, stats, column_$j, args.width);
        #end
        if args.operand.x != 0u {
            #for j 8
                heap_vectors[args.operand.x / 16u + floats_index(slot, column_$j)] = bitcast<vec4<u32>>(x_$j);
            #end
        }
        if args.integers.x != 0u {
            var max_abs = 0u;
            #for j 8
                max_abs = max(max_abs, max_abs_bits(x_$j));
            #end
            let factor = scaling_factor(max_abs, OPERAND_TOP);
            #for j 8
                let bytes_$j = split_into_bytes(x_$j * factor);
            #end
            let first_sum = sum_of_four((x_0 + x_1) + (x_2 + x_3));
            let last_sum = sum_of_four((x_4 + x_5) + (x_6 + x_7));
            let group_stats = vec4(bitcast<f32>(max_abs) / OPERAND_TOP, first_sum, last_sum, first_sum + last_sum);
            let vectors = array(
                vec4(bytes_0.x, bytes_1.x, bytes_2.x, bytes_3.x),
                vec4(bytes_0.y, bytes_1.y, bytes_2.y, bytes_3.y),
                vec4(bytes_4.x, bytes_5.x, bytes_6.x, bytes_7.x),
                vec4(bytes_4.y, bytes_5.y, bytes_6.y, bytes_7.y),
                bitcast<vec4<u32>>(group_stats),
            );
            #for i 5
                heap_vectors[args.integers.x / 16u + integers_index(slot, group, $i)] = vectors[$i];
            #end
        }
    }
}
