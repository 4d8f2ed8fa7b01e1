// The weighted sum of each token's routed rows, in the order of choice. Grid: x runs over rows, y over columns.

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let column = block.y * THREADS + thread;
    if block.x >= count_of(a.count_index) || column >= a.width { return; }
    var sum = 0.0;
    for (var k = 0u; k < a.top_k; k++) {
        sum = fma(float_at(a.route, (2u * block.x + 1u) * a.top_k + k), float_at(a.x, (block.x * a.top_k + k) * a.width + column), sum);
    }
    put(a.out, block.x * a.width + column, sum + float_or(a.plus, block.x * a.width + column, 0.0));
}
