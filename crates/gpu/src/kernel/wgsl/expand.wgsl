// What `shrink.wgsl` left, times the LoRAs' `up`: the addends of a stack's products, which are zeros for a row with none.
// Grid: x runs over rows, y over a side's columns, a thread each; z over sides.

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    let side = a.sides[block.z];
    let column = block.y * THREADS + thread;
    if block.x >= count_of(a.count_index) * a.choices || column >= side.rows { return; }
    let adapter = adapter_of(block.x, block.z);
    let middle = (block.x * grid.z + block.z) * a.rank / 4u;
    var sum = 0.0;
    for (var k = 0u; k < adapter.rank / 8u; k++) {
        let weights = vectors[adapter.up + k * side.rows + column];
        sum += dot(widen(weights.x, weights.y), vector_at(a.middle, middle + 2u * k)) + dot(widen(weights.z, weights.w), vector_at(a.middle, middle + 2u * k + 1u));
    }
    put(side.out, block.x * side.rows + column, sum);
}
