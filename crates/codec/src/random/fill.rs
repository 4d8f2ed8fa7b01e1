//! Random floats, scales and blocks of a given size. They are made from random bits, which is as fast as memory.

use crate::{
    Codec::{self, *},
    Levels, Scales, Scheme,
};
use fastrand::Rng;
use half::f16;

/// The RMS of weights that are made of random bytes under an f16 scale of 1, with mins that centre them.
pub(super) fn unit_scale_rms(codec: Codec, scheme: Scheme) -> f32 {
    let code_count = if matches!(codec, Q1t | Tq1_0) { 3 } else { 1 << scheme.bits };
    let squares = (0..code_count).map(|code| scheme.levels.level(code as u8).pow(2) as f32);
    let mean_square = squares.sum::<f32>() / code_count as f32;
    let mean = mean_level(scheme);
    // A uniformly random sub-scale has a mean square of a third of its largest value's square.
    match scheme.scales {
        Scales::TwoLevel { min: true, .. } => {
            let max_sub_scale = if codec == Q2K { 15.0 } else { 63.0 };
            max_sub_scale * (mean_square / 3.0 - mean * mean / 6.0).sqrt()
        }
        Scales::TwoLevel { min: false, .. } => {
            let max_sub_scale = if codec == Q6K { 128.0 } else { 32.0 };
            max_sub_scale * (mean_square / 3.0).sqrt()
        }
        _ => (mean_square - mean * mean).sqrt(),
    }
}

/// The mean level of a scheme with mins, whose levels start at 0. Any other scheme counts as centred.
fn mean_level(scheme: Scheme) -> f32 {
    if scheme.levels == Levels::Offset(0) { ((1 << scheme.bits) - 1) as f32 / 2.0 } else { 0.0 }
}

/// A number of either sign, from 0.5 to 1.5 times `magnitude`.
pub(super) fn signed_near(rng: &mut Rng, magnitude: f32) -> f32 {
    const SIGN: u32 = 0x8000_0000;
    const MANTISSA: u32 = 0x007f_ffff;
    let bits = rng.u32(..);
    let from_one_to_two = f32::from_bits(1f32.to_bits() | (bits & MANTISSA));
    let unsigned = (from_one_to_two - 0.5) * magnitude;
    f32::from_bits(unsigned.to_bits() | (bits & SIGN))
}

/// The exponent byte of an mxfp4 scale near `magnitude`.
pub(super) fn exponent(rng: &mut Rng, magnitude: f32) -> u8 {
    // Dropping the mantissa rounds down, which the factor makes up for. The byte's bias is one more than an f32's.
    (signed_near(rng, 1.3 * magnitude).to_bits() >> 23) as u8 + 1
}

/// Fills `out` with f16 of either sign near `magnitude`.
pub(super) fn f16_scales(rng: &mut Rng, magnitude: f32, out: &mut [u8]) {
    out.as_chunks_mut().0.fill_with(|| f16::from_f32(signed_near(rng, magnitude)).to_le_bytes());
}

/// Turns each 4-bit code 0, which is level −8, into 8, which is level 0.
pub(super) fn replace_lowest_4_bit_level(bytes: &mut [u8]) {
    for byte in bytes {
        let low = if *byte & 0x0f == 0 { 0x08 } else { 0 };
        let high = if *byte & 0xf0 == 0 { 0x80 } else { 0 };
        *byte |= low | high;
    }
}

/// Fills `out` with floats that have random signs and mantissas, under four neighbouring exponents.
pub(super) fn floats(codec: Codec, rng: &mut Rng, rms: f32, out: &mut [u8]) {
    // Such values have an RMS of 7 times the lowest power of two.
    let lowest_exponent = libm::log2f(rms / 7.0).round() as i32;
    // Each mask keeps the sign, the two low bits of the exponent and the mantissa. The biased exponent is then added.
    let fix_16_bit = |out: &mut [u8], mask: u16, exponent: u16| {
        for value in out.as_chunks_mut().0 {
            *value = (u16::from_le_bytes(*value) & mask).wrapping_add(exponent).to_le_bytes();
        }
    };
    rng.fill(out);
    match codec {
        F16 => fix_16_bit(out, 0x8fff, ((lowest_exponent + 15).max(0) as u16) << 10),
        Bf16 => fix_16_bit(out, 0x81ff, ((lowest_exponent + 127) as u16) << 7),
        F32 => {
            let exponent = ((lowest_exponent + 127) as u32) << 23;
            for value in out.as_chunks_mut().0 {
                *value = (u32::from_le_bytes(*value) & 0x81ff_ffff).wrapping_add(exponent).to_le_bytes();
            }
        }
        _ => unreachable!("{codec} is not a float"),
    }
}

/// Fills `out` with blocks or super-blocks that each hold their own scale, which is near `magnitude`.
pub(super) fn blocks(codec: Codec, rng: &mut Rng, magnitude: f32, out: &mut [u8]) {
    let block_bytes = codec.strips(codec.col_multiple()).main;
    let scale_offset = match codec {
        Q2K => block_bytes - 4,
        Q3K | Q6K | Tq1_0 | Tq2_0 => block_bytes - 2,
        _ => 0,
    };
    // A min follows its scale, and cancels the mean level. The K-quants subtract theirs.
    let mean = codec.scheme().map_or(0.0, mean_level);
    let min_per_scale = match codec {
        Q4_1 | Q5_1 => Some(-mean),
        Q2K | Q4K | Q5K => Some(mean),
        _ => None,
    };
    rng.fill(out);
    for block in out.chunks_exact_mut(block_bytes) {
        if codec == GgufMxfp4 {
            block[0] = exponent(rng, magnitude);
            continue;
        }
        let scale = signed_near(rng, magnitude);
        block[scale_offset..][..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        if let Some(min_per_scale) = min_per_scale {
            let min = scale * min_per_scale * (0.9 + 0.2 * rng.f32());
            block[scale_offset + 2..][..2].copy_from_slice(&f16::from_f32(min).to_le_bytes());
        }
    }
}
