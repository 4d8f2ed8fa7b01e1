// The first half of LoRA: normalises each row, and multiplies it by its own adapter's `down`.
//
// Layout: see `adapters.wgsl`. The result is [row][side][rank].
// Grid: x runs over rows, y over groups of four ranks, and z over sides.
// Order: a thread sums every THREADS-th run of 8 columns in turn, and then the threads are added as in `reduce.wgsl`.

#include "common/norm.wgsl"
#include "lora/adapters.wgsl"

@compute @workgroup_size(THREADS)
fn main_kernel(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let row = block.x;
    if row >= as_uniform(thread, count_of(args.count_index)) * args.choices {
        return;
    }
    let side = block.z;
    let adapter = adapter_of(row, side);
    let first_rank = 4u * block.y;
    if first_rank >= as_uniform(thread, adapter.rank) {
        return;
    }

    let row_start = row / args.copies * args.width;
    let stats = norm_stats(thread, row_start, args.width);
    var sums = vec4<f32>();
    for (var column = 8u * thread; column < args.width; column += 8u * THREADS) {
        let low = normalize_four(load_four(args.x, row_start, column, args.width), stats, column, args.width);
        let high_column = column + 4u;
        let raw_high = load_four(args.x, row_start, high_column, args.width);
        let high = normalize_four(raw_high, stats, high_column, args.width);
        #for i 4
            let weights_$i = heap_vectors[adapter.down + (first_rank + $i) * div_ceil(args.width, 8u) + column / 8u];
            sums[$i] += dot(unpack_halves(weights_$i.x, weights_$i.y), low)
                + dot(unpack_halves(weights_$i.z, weights_$i.w), high);
        #end
    }
    #for i 4
        sums[$i] = block_reduce_sum(thread, sums[$i]);
    #end
    if thread < 4u {
        let index = (row * grid.z + side) * args.rank + first_rank + thread;
        store_float(args.middle, index, sums[thread] * adapter.factor);
    }
}
