//! Arithmetic in forms that the compiler vectorises, with the same bits on every machine.

/// The number of sums or of candidates that are computed side by side.
pub(super) const LANES: usize = 8;

/// 1.5 · 2²³. Adding this to a small f32 rounds it to an integer, with ties to even, and leaves that integer in the low
/// bits of the sum.
pub(super) const ROUNDING_BIAS: f32 = 12_582_912.0;

/// Rounds a small number to the nearest integer, with ties to even.
#[inline(always)]
pub(super) fn round(x: f32) -> f32 {
    (x + ROUNDING_BIAS) - ROUNDING_BIAS
}

/// Like [`round`], but gives the integer's low byte, which for a negative one is its two's complement.
#[inline(always)]
pub(super) fn round_to_byte(x: f32) -> u8 {
    (x + ROUNDING_BIAS).to_bits() as u8
}

/// `f32::clamp` in two instructions.
#[inline(always)]
pub(super) fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x < high { x } else { high };
    if x > low { x } else { low }
}

/// The largest magnitude, or NaN if there is one. Read as integers, magnitudes keep their order and NaN is the largest.
#[inline]
pub(super) fn max_magnitude(values: &[f32]) -> f32 {
    let max_bits = values.iter().fold(0, |max, value| max.max(value.abs().to_bits() as i32));
    f32::from_bits(max_bits as u32)
}

/// The smallest scale at which the levels from `-negative_levels` to `positive_levels` clip no weight.
#[inline]
pub(super) fn scale_without_clipping(weights: &[f32], negative_levels: f32, positive_levels: f32) -> f32 {
    let per_positive = 1.0 / positive_levels;
    let per_negative = -1.0 / negative_levels;
    let needed_scale = |weight: f32| if weight > 0.0 { weight * per_positive } else { weight * per_negative };
    let max_bits = weights.iter().fold(0, |max, &weight| max.max(needed_scale(weight).to_bits() as i32));
    f32::from_bits(max_bits as u32)
}
