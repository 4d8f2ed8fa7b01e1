// Attention's keys come in segments of SEGMENT. A segment's result for a query is its weighted values, then its greatest
// score and the total of its weights. Results are merged in the order of the segments, whoever does it.

fn first_seen(position: u32) -> u32 { return position + 1u - min(position + 1u, a.window); }

// Of one dimension: the sum, the peak and the total.
fn merge(old: vec3<f32>, next: vec3<f32>) -> vec3<f32> {
    let peak = max(old.y, next.y);
    let merged = fma(old.xz, vec2(exp2(old.y - peak)), next.xz * exp2(next.y - peak));
    return vec3(merged.x, peak, merged.y);
}

// `query` counts within the row, over all heads; `segment` from the first that the row sees.
fn partial_start(row: u32, query: u32, segment: u32) -> u32 {
    return ((row * a.kv_cache.kv_heads * GROUP + query) * a.max_segments + segment) * (PADDED + 4u);
}

fn finish(row: u32, query: u32, d: u32, merged: vec3<f32>) {
    let at = (row * a.kv_cache.kv_heads * GROUP + query) * HEAD_DIM + d;
    if d < HEAD_DIM { put(a.out, at, merged.x / merged.z * float_or(a.gate, at, 1.0)); }
}
