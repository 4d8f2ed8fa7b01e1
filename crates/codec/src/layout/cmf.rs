//! CMF's codecs, except vbit and blr. A byte holds consecutive codes, the first in its lowest bits.
//!
//! These codecs keep the scales apart from the codes. The table gives one row's part of each
//! [strip](crate::strips::Strips):
//!
//! | Codec | Main strip | Scales | Tail | After the strips |
//! | --- | --- | --- | --- | --- |
//! | q8_row | signed bytes | an f16 | | |
//! | q8_2f | signed bytes | an f16 | | an f16 factor for each column |
//! | q4_block | 4-bit codes | an f16 a block | | |
//! | q1g | sign bits | an f16 for each 128 | | |
//! | mxfp4 | 4-bit floats | an exponent byte a block | | |
//! | q4tp, q2tp | 4- or 2-bit codes | the ladder's f16 start and step | a 5-bit rung a block | |
//!
//! The others have only a main strip, of blocks that each start with their f16 scale. See the functions below. In q1s
//! and q1t, a table of [outliers](super::outliers) follows it.

use super::bits::{
    digit_table, half_at, halves, unpack_1_bit, unpack_2_bit, unpack_4_bit, unpack_blocks, unpack_signed_bytes,
};
use crate::{BLOCK_LEN, Codec, Row, codec::RUNG_BITS, strips::Strips};

/// Unpacks a row from its part of each strip, without its outliers.
pub(crate) fn unpack(codec: Codec, row: Strips<&[u8]>, out: &mut Row) {
    match codec {
        Codec::Q8Row | Codec::Q8TwoField => {
            unpack_signed_bytes(row.main, &mut out.codes);
            out.halves.extend(halves(row.scales));
        }
        Codec::Q4Block => {
            unpack_4_bit(row.main, &mut out.codes);
            out.halves.extend(halves(row.scales));
        }
        Codec::Q1g => {
            unpack_1_bit(row.main, &mut out.codes);
            out.halves.extend(halves(row.scales));
        }
        Codec::Mxfp4 => {
            unpack_4_bit(row.main, &mut out.codes);
            out.subs.extend_from_slice(row.scales);
        }
        Codec::Q4tp => {
            unpack_4_bit(row.main, &mut out.codes);
            unpack_ladder(row, out);
        }
        Codec::Q2tp | Codec::Q2tpAffine => {
            unpack_2_bit(row.main, &mut out.codes);
            unpack_ladder(row, out);
        }
        Codec::Q4Tiled => unpack_blocks(row.main, out, q4_tiled_block),
        Codec::Q1 | Codec::Q1s => unpack_blocks(row.main, out, q1_block),
        Codec::Q1t => unpack_blocks(row.main, out, q1t_block),
        _ => unreachable!("{codec} is not a single CMF plane"),
    }
}

/// The rungs follow each other with no gaps, from the lowest bit of the first byte, so one may span two bytes.
#[inline]
fn unpack_ladder(row: Strips<&[u8]>, out: &mut Row) {
    const RUNG_MASK: u8 = (1 << RUNG_BITS) - 1;
    out.halves.extend(halves(row.scales));
    let block_count = out.codes.len() / BLOCK_LEN;
    out.subs.extend((0..block_count).map(|block| {
        let byte = RUNG_BITS * block / 8;
        let bit = RUNG_BITS * block % 8;
        let two_bytes = u16::from_le_bytes([row.tail[byte], *row.tail.get(byte + 1).unwrap_or(&0)]);
        (two_bytes >> bit) as u8 & RUNG_MASK
    }));
}

/// q4t: an f16 scale, and 16 bytes of 4-bit codes.
#[inline(always)]
fn q4_tiled_block(block: &[u8; 18], codes: &mut [u8; BLOCK_LEN], row: &mut Row) {
    row.halves.push(half_at(block, 0));
    unpack_4_bit(&block[2..], codes);
}

/// q1 and q1s: an f16 scale, and 4 bytes of signs, in which a set bit is +1.
#[inline(always)]
fn q1_block(block: &[u8; 6], codes: &mut [u8; BLOCK_LEN], row: &mut Row) {
    row.halves.push(half_at(block, 0));
    unpack_1_bit(&block[2..], codes);
}

/// q1t: an f16 scale, and 7 bytes of five base-3 digits each, the lowest first. The digits 0, 1 and 2 mean 0, +1 and
/// −1. The last byte has only two that count.
#[inline(always)]
fn q1t_block(block: &[u8; 9], codes: &mut [u8; BLOCK_LEN], row: &mut Row) {
    // A code is its level plus 1.
    const CODES_OF_BYTE: [[u8; 8]; 256] = digit_table([1, 2, 0]);
    row.halves.push(half_at(block, 0));
    // Each byte gives five codes in the low 40 bits of a word. The shifts string those together, eight to a word.
    let five = |index: usize| u64::from_le_bytes(CODES_OF_BYTE[usize::from(block[2 + index])]) & 0xff_ffff_ffff;
    let words = [
        five(0) | (five(1) << 40),
        (five(1) >> 24) | (five(2) << 16) | (five(3) << 56),
        (five(3) >> 8) | (five(4) << 32),
        (five(4) >> 32) | (five(5) << 8) | (five(6) << 48),
    ];
    codes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
}

/// q4_block cuts the flattened tensor into blocks. So unless a row is a whole number of them, each 32 of its columns
/// may lie in two blocks. This says which of the two is meant.
#[derive(Clone, Copy)]
pub(crate) enum StraddledBlock {
    First = 0,
    Second = 1,
}

/// Unpacks a row of such a q4_block, whose payload is the codes of all blocks and then their f16 scales. The weights of
/// the `wanted` blocks are kept, and the others get level 0.
pub(crate) fn unpack_straddled(
    payload: &[u8],
    rows: usize,
    cols: usize,
    row: usize,
    wanted: StraddledBlock,
    out: &mut Row,
) {
    const CODE_OF_ZERO: u8 = 8;
    const CODE_BYTES: usize = BLOCK_LEN / 2;
    let block_count = (rows * cols).div_ceil(BLOCK_LEN);
    let (all_codes, all_scales) = payload.split_at(CODE_BYTES * block_count);
    let first_block = row * cols / BLOCK_LEN;
    let start_in_block = row * cols % BLOCK_LEN;
    for (index, out_codes) in out.codes.chunks_exact_mut(BLOCK_LEN).enumerate() {
        // A second block past the end of the tensor would lie only under padding, so any other can stand for it.
        let block = (first_block + index + wanted as usize).min(block_count - 1);
        let mut both_blocks = [CODE_OF_ZERO; 2 * BLOCK_LEN];
        unpack_4_bit(&all_codes[CODE_BYTES * block..][..CODE_BYTES], &mut both_blocks[BLOCK_LEN * wanted as usize..]);
        out_codes.copy_from_slice(&both_blocks[start_in_block..][..BLOCK_LEN]);
        out.halves.push(half_at(all_scales, 2 * block));
    }
    out.codes[cols..].fill(CODE_OF_ZERO);
}
