// The weighted sum of each token's routed rows, in the order of choice. Grid: x runs over rows, y over columns.

struct Args { frame: Frame, x: Address, route: Address, plus: Address, results: Address, width: u32, top_k: u32, of_outputs: u32 }

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    let column = block.y * THREADS + thread;
    if block.x >= count_of(a.of_outputs) || column >= a.width { return; }
    var sum = 0.0;
    for (var k = 0u; k < a.top_k; k++) {
        sum = fma(float_at(a.route, (2u * block.x + 1u) * a.top_k + k), float_at(a.x, (block.x * a.top_k + k) * a.width + column), sum);
    }
    put(a.results, block.x * a.width + column, sum + float_or(a.plus, block.x * a.width + column, 0.0));
}
