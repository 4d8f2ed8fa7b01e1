// Arithmetic on f16 and on the bits of f32.
//
// WGSL's compilers may assume that no float is infinite or NaN, so every test for one is made on its bits.

const LOG2_E = 1.44269504;
const INFINITY_BITS = 0x7F800000u;

fn sum_of_four(x: vec4<f32>) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

// Widens four f16, of which each word holds two.
fn unpack_halves(low: u32, high: u32) -> vec4<f32> {
    return vec4(unpack2x16float(low), unpack2x16float(high));
}

// The bits of the greatest |x|. As integers they have the order of the magnitudes, and a NaN is the greatest.
fn max_abs_bits(x: vec4<f32>) -> u32 {
    let bits = bitcast<vec4<u32>>(x) & vec4(0x7FFFFFFFu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// The factor that takes `max_abs`, which comes from `max_abs_bits`, to `top`. It is 0 if `max_abs` is not finite, or so
// small that the factor could overflow.
fn scaling_factor(max_abs: u32, top: f32) -> f32 {
    return select(0.0, top / bitcast<f32>(max_abs), max_abs > 0x0C000000u && max_abs < INFINITY_BITS);
}

// An integer that has the order of the floats, and is never 0. −0 and +0 get the same.
fn sort_key(x: f32) -> u32 {
    let bits = select(bitcast<u32>(x), 0u, x == 0.0);
    return max(select(bits | 0x80000000u, ~bits, bits >> 31u == 1u), 1u);
}
