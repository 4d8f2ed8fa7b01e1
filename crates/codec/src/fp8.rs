//! The 8-bit float E4M3: a sign, 4 bits of exponent and 3 of mantissa. It has no infinity.

/// Every E4M3 value is a whole multiple of this, its smallest subnormal.
pub const E4M3_STEP: f32 = 1.0 / 512.0;

const SIGN: u8 = 0x80;
const MAGNITUDE: u8 = 0x7f;

#[inline]
pub fn e4m3_is_nan(code: u8) -> bool {
    code & MAGNITUDE == MAGNITUDE
}

/// The value of a code that is not NaN, as a multiple of [`E4M3_STEP`].
#[inline]
pub(crate) fn e4m3_steps(code: u8) -> i32 {
    let exponent = (code & MAGNITUDE) >> 3;
    let mantissa = i32::from(code & 7);
    let magnitude = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
    if code & SIGN == 0 { magnitude } else { -magnitude }
}

/// The value of a code that is not NaN.
#[inline]
pub fn e4m3_to_f32(code: u8) -> f32 {
    e4m3_steps(code) as f32 * E4M3_STEP
}

/// A stored scale of NVFP4 as [`Scales::E4m3`](crate::Scales::E4m3) has it. As in ggml, the sign is ignored and NaN
/// counts as zero.
#[inline]
pub(crate) fn unsigned_e4m3(stored: u8) -> u8 {
    if e4m3_is_nan(stored) { 0 } else { stored & MAGNITUDE }
}
