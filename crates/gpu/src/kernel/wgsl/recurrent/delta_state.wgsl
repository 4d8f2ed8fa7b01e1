// What the two entry points of `delta.wgsl` share: the states, the decay's softplus, and the norm of a head's results.

#include "common/prelude.wgsl"

@group(0) @binding(5) var<storage, read_write> states: array<vec4<f32>>;

// Keeps the scale of a key or a query of zeros finite.
const LENGTH_EPSILON = 1e-6;

// Returns ln(1 + e^x). WGSL has no log1p, so a series takes its place where 1 + e^−|x| would lose digits.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (0.5 - small / 3.0));
    return select(0.0, x, x > 0.0) + select(log(1.0 + small), series, small < 0.02);
}

// Normalises one result, but for the norm's weight and bias. `sums` has those of the head's results and their squares.
fn normalize_result(x: f32, sums: vec2<f32>) -> f32 {
    let mean = select(0.0, sums.x / f32(VALUE_DIM), args.norm.kind == LAYER);
    let inverse_rms = inverseSqrt(max(sums.y / f32(VALUE_DIM) - mean * mean, 0.0) + args.norm.epsilon);
    return (x - mean) * select(inverse_rms, 1.0, args.norm.kind == NO_NORM);
}
