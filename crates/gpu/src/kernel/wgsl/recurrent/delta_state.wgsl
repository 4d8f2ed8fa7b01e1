// What the two entry points of `delta.wgsl` share: the states, and the norm of a head's results.

#include "common/prelude.wgsl"

@group(0) @binding(5) var<storage, read_write> states: array<vec4<f32>>;

// Keeps the scale of a key or a query of zeros finite.
const LENGTH_EPSILON = 1e-6;

// Normalises one result, but for the norm's weight and bias. `sums` has those of the head's results and their squares.
fn normalize_result(x: f32, sums: vec2<f32>) -> f32 {
    let mean = select(0.0, sums.x / f32(VALUE_DIM), args.norm.kind == LAYER);
    let inverse_rms = inverseSqrt(max(sums.y / f32(VALUE_DIM) - mean * mean, 0.0) + args.norm.epsilon);
    return (x - mean) * select(inverse_rms, 1.0, args.norm.kind == NO_NORM);
}
