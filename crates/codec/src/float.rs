//! Rows of f32, f16 and bf16, at any alignment.

use crate::Codec;
use half::f16;

/// `f16::to_f32` without its test for CPU features, so that it inlines and vectorises.
#[inline]
pub(crate) fn widen(half: f16) -> f32 {
    let bits = u32::from(half.to_bits());
    let magnitude = (bits & 0x7fff) << 13;
    // Masks, since the compiler turns a choice among three into branches.
    let mask = |chosen: bool| u32::from(chosen).wrapping_neg();
    let (is_subnormal, is_special) = (mask(bits & 0x7c00 == 0), mask(bits & 0x7c00 == 0x7c00));
    let subnormal = (f32::from_bits(magnitude | (113 << 23)) - f32::from_bits(113 << 23)).to_bits();
    let normal = magnitude.wrapping_add(112 << 23) | (is_special & (255 << 23));
    let wide = (subnormal & is_subnormal) | (normal & !is_subnormal);
    f32::from_bits(wide | ((bits & 0x8000) << 16))
}

pub(crate) fn decode(codec: Codec, bytes: &[u8], out: &mut [f32]) {
    fn each<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
        out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &bytes)| *out = value(bytes));
    }
    match codec {
        Codec::F32 => each(bytes, out, f32::from_le_bytes),
        Codec::F16 => each(bytes, out, |b| widen(f16::from_le_bytes(b))),
        _ => each(bytes, out, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16)),
    }
}

/// Rounds finite values to nearest, ties to even.
pub(crate) fn encode(codec: Codec, values: &[f32], out: &mut [u8]) {
    fn each<const N: usize>(values: &[f32], out: &mut [u8], bytes: impl Fn(f32) -> [u8; N]) {
        out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, &value)| *out = bytes(value));
    }
    let rounded_high = |bits: u32| (bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16;
    match codec {
        Codec::F32 => each(values, out, f32::to_le_bytes),
        Codec::F16 => each(values, out, |value| f16::from_f32(value).to_le_bytes()),
        _ => each(values, out, |value| rounded_high(value.to_bits()).to_le_bytes()),
    }
}

/// Writes the given columns of `source` (rows of `cols` values) as the rows of `out`. Give it a few dozen columns at a
/// time: it then works in tiles that stay in the first-level cache.
pub(crate) fn transpose(codec: Codec, source: &[u8], cols: usize, columns: &[usize], out: &mut [u8]) {
    fn tiled<const N: usize>(source: &[u8], cols: usize, columns: &[usize], out: &mut [u8]) {
        const TILE: usize = 16;
        let (source, out) = (source.as_chunks::<N>().0, out.as_chunks_mut::<N>().0);
        let rows = source.len() / cols;
        let mut tile = vec![[[0; N]; TILE]; columns.len()];
        for (first, band) in (0..rows).step_by(TILE).zip(source.chunks(TILE * cols)) {
            for (r, row) in band.chunks_exact(cols).enumerate() {
                tile.iter_mut().zip(columns).for_each(|(run, &column)| run[r] = row[column]);
            }
            let len = band.len() / cols;
            out.chunks_exact_mut(rows)
                .zip(&tile)
                .for_each(|(out, run)| out[first..][..len].copy_from_slice(&run[..len]));
        }
    }
    match codec {
        Codec::F32 => tiled::<4>(source, cols, columns, out),
        _ => tiled::<2>(source, cols, columns, out),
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
