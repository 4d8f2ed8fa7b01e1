//! Brings numbers into the range of f16 by powers of two, which change none of their digits.

/// The exponent of the power of two that takes `peak` to between 2^(top − 1) and 2^top, within what f32 can undo.
pub fn lifting_exponent(peak: f32, top: i32) -> i32 {
    if !peak.is_normal() {
        return 0;
    }
    let peak_exponent = (peak.to_bits() >> 23) as i32 - 127;
    (top - 1 - peak_exponent).clamp(-100, 100)
}

/// That power of two.
pub fn lifting_factor(peak: f32, top: i32) -> f32 {
    2f32.powi(lifting_exponent(peak, top))
}

/// The largest magnitude among some numbers, or 0 if there are none.
pub fn peak(values: impl IntoIterator<Item = f32>) -> f32 {
    f32::from_bits(values.into_iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}
