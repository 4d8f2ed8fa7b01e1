//! Random floats, scales and blocks of a given size. They are made from random bits, which is as fast as memory.

use crate::{
    Codec::{self, *},
    E4M3_STEP, Grid, Levels, Scales, Scheme,
    layout::iq,
};
use fastrand::Rng;
use half::f16;

/// The RMS of weights that are made of random bytes under an f16 scale of 1, with mins that centre them.
pub(super) fn unit_scale_rms(codec: Codec, scheme: Scheme) -> f32 {
    if scheme.trellis.is_some() {
        return crate::Trellis::LEVEL_RMS;
    }
    if let (Some(grid), Scales::OddSteps { .. }) = (scheme.grid, scheme.scales) {
        return unit_scale_rms_of_iq(grid, scheme.levels);
    }
    let code_count = if matches!(codec, Q1t | Tq1_0 | Ptq1_0 | Q2tpAffine) { 3 } else { 1 << scheme.bits };
    let squares = (0..code_count).map(|code| (scheme.levels.level(code as u8) as f32).powi(2));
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

/// The same for an IQ type, whose grid favours small levels.
fn unit_scale_rms_of_iq(grid: Grid, levels: Levels) -> f32 {
    let field_mask = (1 << (grid.code_bits() - 1)) - 1;
    let squares = grid.entries().iter().map(|&entry| levels.level(entry as u8 & field_mask).pow(2) as f32);
    let mean_square = squares.sum::<f32>() / grid.entries().len() as f32;
    // The first `n` odd numbers have a mean square of about `4n² / 3`.
    let sub_scale_count = if matches!(grid, Grid::Iq1S | Grid::Iq1M) { 8.0 } else { 16.0 };
    iq::row_factor(grid) * sub_scale_count * (mean_square * 4.0 / 3.0).sqrt()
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

/// Fills `out` with E4M3 of either sign, spread evenly up to a size that gives them an RMS near `rms`. They are never
/// NaN.
pub(super) fn e4m3_near(rng: &mut Rng, rms: f32, out: &mut [u8]) {
    let largest = 3f32.sqrt() * rms;
    let code_of_byte: [u8; 128] = std::array::from_fn(|byte| e4m3_of((byte as f32 + 0.5) / 128.0 * largest));
    rng.fill(out);
    for byte in out {
        *byte = (*byte & 0x80) | code_of_byte[usize::from(*byte & 0x7f)];
    }
}

/// The E4M3 code that is nearest to a positive number.
pub(super) fn e4m3_of(value: f32) -> u8 {
    const LARGEST: u32 = 0x7e;
    const SMALLEST_NORMAL: f32 = 8.0 * E4M3_STEP;
    if value < SMALLEST_NORMAL {
        return (value / E4M3_STEP).round() as u8;
    }
    // This keeps the exponent and three bits of the mantissa. The exponent's bias goes from 127 to 7.
    (((value.to_bits() + (1 << 19)) >> 20) - (120 << 3)).min(LARGEST) as u8
}

/// Turns each 4-bit code 0, which is level −8, into 8, which is level 0.
pub(super) fn replace_lowest_4_bit_level(bytes: &mut [u8]) {
    for byte in bytes {
        let low = if *byte & 0x0f == 0 { 0x08 } else { 0 };
        let high = if *byte & 0xf0 == 0 { 0x80 } else { 0 };
        *byte |= low | high;
    }
}

/// Turns each 2-bit code 3 into 1, which is level 0 in the ternary codecs.
pub(super) fn replace_highest_2_bit_level(bytes: &mut [u8]) {
    for byte in bytes {
        *byte &= !((*byte & 0x55) << 1);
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
        Q3K | Q6K | Tq1_0 | Tq2_0 | Ptq1_0 => block_bytes - 2,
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
        if codec == GgufNvfp4 {
            // The levels are twice the codes' values.
            block[..4].fill_with(|| e4m3_of(signed_near(rng, 2.0 * magnitude).abs()));
            continue;
        }
        let scale = signed_near(rng, magnitude);
        if codec == Iq1M {
            // The f16 lies in the top nibbles of the last four `u16`.
            let bits = f16::from_f32(scale).to_bits();
            for nibble in 0..4 {
                let byte = &mut block[49 + 2 * nibble];
                *byte = (*byte & 15) | ((bits >> (4 * nibble)) << 4) as u8;
            }
            continue;
        }
        block[scale_offset..][..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        if let Some(min_per_scale) = min_per_scale {
            let min = scale * min_per_scale * (0.9 + 0.2 * rng.f32());
            block[scale_offset + 2..][..2].copy_from_slice(&f16::from_f32(min).to_le_bytes());
        }
    }
}
