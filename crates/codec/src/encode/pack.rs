//! Lays out a row's levels and scales. This is the inverse of `layout/cmf.rs` and `layout/vbit.rs`, which describe the
//! bytes. Each function gets the row's part of each strip, filled with zeros.

use super::{candidates::Ladder, lanes::round_to_byte};
use crate::{BLOCK_LEN, Codec, codec::RUNG_BITS, layout::vbit, strips::Strips};

#[derive(Clone, Copy)]
pub(super) struct RoundedRow<'a> {
    /// Each weight's level on the codec's [`Grid`](super::search::Grid).
    pub levels: &'a [f32],
    /// Each block's scale: the bits of an f16, a rung or an exponent.
    pub stored_scales: &'a [u16],
}

/// Packs a row of a codec that has neither a ladder nor a width.
pub(super) fn row(codec: Codec, row: RoundedRow, out: Strips<&mut [u8]>) {
    match codec {
        Codec::Q4Tiled => pack_blocks(row, out.main, pack_4_bit),
        Codec::Q1 => pack_blocks(row, out.main, pack_signs),
        Codec::Q1t => pack_blocks(row, out.main, pack_ternary),
        Codec::Q1g => {
            pack_signs(row.levels, out.main);
            pack_f16_scales(row.stored_scales, out.scales);
        }
        Codec::Mxfp4 => {
            pack_codes::<2>(row.levels, out.main, fp4_code);
            for (byte, &exponent) in out.scales.iter_mut().zip(row.stored_scales) {
                *byte = exponent as u8;
            }
        }
        _ => unreachable!("{codec} is packed elsewhere"),
    }
}

/// Packs a row of q4tp or q2tp.
pub(super) fn ladder_row(codec: Codec, row: RoundedRow, ladder: &Ladder, out: Strips<&mut [u8]>) {
    if codec == Codec::Q4tp {
        pack_4_bit(row.levels, out.main);
    } else {
        pack_codes::<4>(row.levels, out.main, |level| round_to_byte(level + 1.5));
    }
    pack_f16_scales(&[ladder.log_start.to_bits(), ladder.log_step.to_bits()], out.scales);
    for (block, rung) in row.stored_scales.iter().enumerate() {
        let first_bit = RUNG_BITS * block;
        let two_bytes = (rung << (first_bit % 8)).to_le_bytes();
        for (byte, bits) in out.tail[first_bit / 8..].iter_mut().zip(two_bytes) {
            *byte |= bits;
        }
    }
}

pub(super) fn vbit_row(row: RoundedRow, width: u8, out: Strips<&mut [u8]>) {
    out.main[0] = width;
    pack_f16_scales(row.stored_scales, out.scales);
    let zero_code = f32::from(vbit::zero_code(width));
    // Eight codes make one big-endian number of `width` bytes.
    for (bytes, levels) in out.tail.chunks_exact_mut(width.into()).zip(row.levels.as_chunks::<8>().0) {
        let word =
            levels.iter().fold(0u64, |word, level| (word << width) | u64::from(round_to_byte(level + zero_code)));
        bytes.copy_from_slice(&word.to_be_bytes()[8 - bytes.len()..]);
    }
}

/// Writes each block as its f16 scale and then its codes.
fn pack_blocks(row: RoundedRow, out: &mut [u8], pack_levels: impl Fn(&[f32], &mut [u8])) {
    let blocks = out.chunks_exact_mut(out.len() / row.stored_scales.len());
    for ((block, levels), scale) in blocks.zip(row.levels.chunks(BLOCK_LEN)).zip(row.stored_scales) {
        block[..2].copy_from_slice(&scale.to_le_bytes());
        pack_levels(levels, &mut block[2..]);
    }
}

fn pack_f16_scales(scales: &[u16], out: &mut [u8]) {
    for (bytes, scale) in out.as_chunks_mut().0.iter_mut().zip(scales) {
        *bytes = scale.to_le_bytes();
    }
}

/// Packs `PER_BYTE` codes into each byte, the first in its lowest bits.
#[inline]
fn pack_codes<const PER_BYTE: usize>(levels: &[f32], out: &mut [u8], code: impl Fn(f32) -> u8) {
    for (byte, levels) in out.iter_mut().zip(levels.as_chunks::<PER_BYTE>().0) {
        *byte = (0..PER_BYTE).fold(0, |byte, i| byte | (code(levels[i]) << (8 / PER_BYTE * i)));
    }
}

/// The levels go from −8 to 7.
#[inline]
fn pack_4_bit(levels: &[f32], out: &mut [u8]) {
    pack_codes::<2>(levels, out, |level| round_to_byte(level + 8.0));
}

#[inline]
fn pack_signs(levels: &[f32], out: &mut [u8]) {
    pack_codes::<8>(levels, out, |level| u8::from(level > 0.0));
}

/// Packs five base-3 digits into each byte, the first as the lowest. Level −1 is the digit 2.
#[inline]
fn pack_ternary(levels: &[f32], out: &mut [u8]) {
    let digit = |level: f32| if level < 0.0 { 2 } else { level as u8 };
    for (byte, five_levels) in out.iter_mut().zip(levels.chunks(5)) {
        *byte = five_levels.iter().rev().fold(0, |sum, &level| 3 * sum + digit(level));
    }
}

/// The E2M1 bits of a level.
#[inline]
fn fp4_code(level: f32) -> u8 {
    // This is indexed by twice the magnitude. The entries that are no level hold 0.
    const MAGNITUDE_CODES: [u8; 13] = [0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7];
    const SIGN_BIT: u8 = 1 << 3;
    let sign = if level < 0.0 { SIGN_BIT } else { 0 };
    MAGNITUDE_CODES[(2.0 * level.abs()) as usize] | sign
}
