// Merges the segments of a split attention. Grid: x runs over rows, y over query heads.

@compute @workgroup_size(THREADS)
fn main_kernel(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) block: vec3<u32>) {
    if block.x >= count_of(COUNT_OF_TOKENS) { return; }
    let position = row_at(block.x).position;
    let segments = position / SEGMENT + 1u - first_seen(position) / SEGMENT;
    for (var d = thread; d < HEAD_DIM; d += THREADS) {
        var merged = vec3(0.0, LEAST, 0.0);
        for (var first = 0u; first < segments; first += 8u) {
#for i 8
            let at_$i = partial_start(block.x, block.y, min(first + $i, segments - 1u));
            let next_$i = vec3(float_at(a.partials, at_$i + d), float_at(a.partials, at_$i + PADDED), float_at(a.partials, at_$i + PADDED + 1u));
#end
#for i 8
            if first + $i < segments { merged = merge(merged, next_$i); }
#end
        }
        finish(block.x, block.y, d, merged);
    }
}
