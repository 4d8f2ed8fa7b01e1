// A normalised row times its LoRA's `down`. Grid: x runs over rows, y over fours of the rank, z over sides.

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    if block.x >= count_of(a.count_index) * a.choices { return; }
    let adapter = adapter_of(block.x, block.z);
    if 4u * block.y >= adapter.rank { return; }
    let start = block.x / a.copies * a.width;
    let found = moments(thread, start, a.width);
    var sums = vec4<f32>();
    for (var c = 8u * thread; c < a.width; c += 8u * THREADS) {
        let low = normalize_four(read_four(a.x, start, c, a.width), found, c, a.width);
        let high = normalize_four(read_four(a.x, start, c + 4u, a.width), found, c + 4u, a.width);
#for k 4
        let weights_$k = vectors[adapter.down + (4u * block.y + $k) * blocks_of(a.width, 8u) + c / 8u];
        sums[$k] += dot(widen(weights_$k.x, weights_$k.y), low) + dot(widen(weights_$k.z, weights_$k.w), high);
#end
    }
#for k 4
    sums[$k] = block_sum(thread, sums[$k]);
#end
    if thread < 4u { put(a.middle, (block.x * grid.z + block.z) * a.rank + 4u * block.y + thread, sums[thread] * adapter.factor); }
}
