// A row of activations under the norm `a.norm`.

// The mean to take off, and the factor to multiply by.
fn moments(thread: u32, start: u32, width: u32) -> vec2<f32> {
    var mean = 0.0;
    if a.norm.kind == LAYER {
        for (var c = 4u * thread; c < width; c += 4u * THREADS) { mean += add_up(read_four(a.x, start, c, width)); }
        mean = block_sum(thread, mean) / f32(width);
    }
    if a.norm.kind == NO_NORM { return vec2(0.0, 1.0); }
    var squares = 0.0;
    for (var c = 4u * thread; c < width; c += 4u * THREADS) {
        let x = select(vec4<f32>(), read_four(a.x, start, c, width) - mean, within(c, width));
        squares += dot(x, x);
    }
    return vec2(mean, inverseSqrt(block_sum(thread, squares) / f32(width) + a.norm.epsilon));
}

// Zeros past the width.
fn normalize_four(x: vec4<f32>, found: vec2<f32>, column: u32, width: u32) -> vec4<f32> {
    if a.norm.kind == NO_NORM { return x; }
    let scaled = (x - found.x) * found.y * read_four(a.norm.weight, 0u, column, width);
    if a.norm.bias.x == 0u { return scaled; }
    return scaled + read_four(a.norm.bias, 0u, column, width);
}
