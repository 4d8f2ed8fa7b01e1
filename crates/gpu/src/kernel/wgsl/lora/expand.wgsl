// The second half of LoRA: multiplies what `shrink.wgsl` left by each row's own `up`. The results are the addends of
// the matmul that follows, and are zeros for a row with no adapter.
//
// Layout: see `adapters.wgsl`.
// Grid: x runs over rows, y over a side's columns, a thread for each, and z over sides.
// Order: the ranks in turn, eight at a time.

#include "common/math.wgsl"
#include "lora/adapters.wgsl"

@compute @workgroup_size(THREADS)
fn main_kernel(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let row = block.x;
    let side = args.sides[block.z];
    let column = block.y * THREADS + thread;
    if row >= count_of(args.count_index) * args.choices || column >= side.rows {
        return;
    }
    let adapter = adapter_of(row, block.z);
    // Where `down · x` lies for this row and side, in vectors of four.
    let shrunk_start = (row * grid.z + block.z) * args.rank / 4u;
    var sum = 0.0;
    for (var i = 0u; i < adapter.rank / 8u; i++) {
        let weights = heap_vectors[adapter.up + i * side.rows + column];
        sum += dot(unpack_halves(weights.x, weights.y), load_vector(args.middle, shrunk_start + 2u * i))
            + dot(unpack_halves(weights.z, weights.w), load_vector(args.middle, shrunk_start + 2u * i + 1u));
    }
    store_float(side.out, row * side.rows + column, sum);
}
