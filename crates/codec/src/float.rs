//! Rows of little-endian f32, f16 and bf16, at any alignment.

use crate::Codec;
use half::f16;

/// `f16::to_f32` without its test for CPU features, so that it inlines and vectorises.
#[inline]
pub(crate) fn widen(half: f16) -> f32 {
    const HALF_SIGN: u32 = 0x8000;
    const HALF_EXPONENT: u32 = 0x7c00;
    const FLOAT_EXPONENT: u32 = 255 << 23;
    // The exponent's bias is 15 in f16 and 127 in f32.
    const BIAS_DIFFERENCE: u32 = 112 << 23;
    // These are the bits of 2⁻¹⁴, the smallest normal f16.
    const SMALLEST_NORMAL: u32 = 113 << 23;

    let bits = u32::from(half.to_bits());
    let magnitude = (bits & (HALF_SIGN - 1)) << 13;
    // The three cases are chosen by masks, since the compiler would turn `if` into branches.
    let mask = |condition: bool| u32::from(condition).wrapping_neg();
    let is_subnormal = mask(bits & HALF_EXPONENT == 0);
    let is_infinite_or_nan = mask(bits & HALF_EXPONENT == HALF_EXPONENT);
    // A subnormal's mantissa is given a leading 1, which the subtraction takes away again.
    let subnormal = (f32::from_bits(magnitude | SMALLEST_NORMAL) - f32::from_bits(SMALLEST_NORMAL)).to_bits();
    let normal = magnitude.wrapping_add(BIAS_DIFFERENCE) | (is_infinite_or_nan & FLOAT_EXPONENT);
    let wide = (subnormal & is_subnormal) | (normal & !is_subnormal);
    f32::from_bits(wide | ((bits & HALF_SIGN) << 16))
}

pub(crate) fn decode(codec: Codec, bytes: &[u8], out: &mut [f32]) {
    fn decode_with<const N: usize>(bytes: &[u8], out: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
        for (value, &stored) in out.iter_mut().zip(bytes.as_chunks().0) {
            *value = convert(stored);
        }
    }
    match codec {
        Codec::F32 => decode_with(bytes, out, f32::from_le_bytes),
        Codec::F16 => decode_with(bytes, out, |stored| widen(f16::from_le_bytes(stored))),
        Codec::Bf16 => decode_with(bytes, out, |stored| f32::from_bits(u32::from(u16::from_le_bytes(stored)) << 16)),
        _ => unreachable!("{codec} is not a float"),
    }
}

/// Rounds finite values to the nearest, with ties to even.
pub(crate) fn encode(codec: Codec, values: &[f32], out: &mut [u8]) {
    fn encode_with<const N: usize>(values: &[f32], out: &mut [u8], convert: impl Fn(f32) -> [u8; N]) {
        for (stored, &value) in out.as_chunks_mut().0.iter_mut().zip(values) {
            *stored = convert(value);
        }
    }
    // A bf16 is the high half of an f32. The addition carries into that half exactly when it must be rounded up.
    let to_bf16 = |bits: u32| (bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16;
    match codec {
        Codec::F32 => encode_with(values, out, f32::to_le_bytes),
        Codec::F16 => encode_with(values, out, |value| f16::from_f32(value).to_le_bytes()),
        Codec::Bf16 => encode_with(values, out, |value| to_bf16(value.to_bits()).to_le_bytes()),
        _ => unreachable!("{codec} is not a float"),
    }
}

/// Writes the given columns of `source`, which has rows of `cols` values, as the rows of `out`.
///
/// Give it a few dozen columns at a time: it then works in tiles that stay in the first-level cache.
pub(crate) fn transpose(codec: Codec, source: &[u8], cols: usize, columns: &[usize], out: &mut [u8]) {
    match codec {
        Codec::F32 => transpose_in_tiles::<4>(source.as_chunks().0, cols, columns, out.as_chunks_mut().0),
        Codec::F16 | Codec::Bf16 => transpose_in_tiles::<2>(source.as_chunks().0, cols, columns, out.as_chunks_mut().0),
        _ => unreachable!("{codec} is not a float"),
    }
}

/// Each value has `N` bytes.
fn transpose_in_tiles<const N: usize>(source: &[[u8; N]], cols: usize, columns: &[usize], out: &mut [[u8; N]]) {
    const TILE_ROWS: usize = 16;
    let rows = source.len() / cols;
    // For each wanted column, this holds its values in the present rows.
    let mut tile = vec![[[0; N]; TILE_ROWS]; columns.len()];
    for (first_row, source_rows) in (0..rows).step_by(TILE_ROWS).zip(source.chunks(TILE_ROWS * cols)) {
        for (row, values) in source_rows.chunks_exact(cols).enumerate() {
            for (tile_column, &column) in tile.iter_mut().zip(columns) {
                tile_column[row] = values[column];
            }
        }
        let row_count = source_rows.len() / cols;
        for (out_row, tile_column) in out.chunks_exact_mut(rows).zip(&tile) {
            out_row[first_row..][..row_count].copy_from_slice(&tile_column[..row_count]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_widens_as_the_half_crate_does() {
        for half in (0..=u16::MAX).map(f16::from_bits) {
            assert!(widen(half).to_bits() == half.to_f32().to_bits() || (half.is_nan() && widen(half).is_nan()));
        }
    }
}
