//! Reading packed fields, and spreading them over one byte each, in loops that vectorise.

use crate::Row;
use half::f16;

#[inline]
pub(crate) fn half_at(bytes: &[u8], offset: usize) -> f16 {
    f16::from_le_bytes([bytes[offset], bytes[offset + 1]])
}

#[inline]
pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> usize {
    u32::from_le_bytes([bytes[offset], bytes[offset + 1], bytes[offset + 2], bytes[offset + 3]]) as usize
}

/// The bytes as a list of f16.
pub(crate) fn halves(bytes: &[u8]) -> impl Iterator<Item = f16> {
    bytes.as_chunks().0.iter().map(|&pair| f16::from_le_bytes(pair))
}

/// Unpacks a row of blocks or super-blocks, each of which holds `COLS` weights and their scales in `BYTES` bytes.
///
/// `unpack_block` writes one block's codes, which start as zeros, and appends its scales to the row.
#[inline]
pub(crate) fn unpack_blocks<const BYTES: usize, const COLS: usize>(
    bytes: &[u8],
    out: &mut Row,
    unpack_block: impl Fn(&[u8; BYTES], &mut [u8; COLS], &mut Row),
) {
    let mut codes = std::mem::take(&mut out.codes);
    for (&block, block_codes) in bytes.as_chunks().0.iter().zip(codes.as_chunks_mut().0) {
        // Working on copies tells the compiler that nothing overlaps.
        let mut unpacked = [0; COLS];
        unpack_block(&block, &mut unpacked, out);
        *block_codes = unpacked;
    }
    out.codes = codes;
}

/// Turns each byte into `N` consecutive codes.
#[inline]
fn spread<const N: usize>(bytes: &[u8], codes: &mut [u8], codes_of_byte: impl Fn(u8) -> [u8; N]) {
    for (codes, &byte) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
        *codes = codes_of_byte(byte);
    }
}

/// Turns signed bytes into codes with an offset of 128.
#[inline]
pub(crate) fn unpack_signed_bytes(bytes: &[u8], codes: &mut [u8]) {
    spread(bytes, codes, |byte| [byte ^ 0x80]);
}

/// Each byte holds two consecutive codes, the first in its low nibble.
#[inline]
pub(crate) fn unpack_4_bit(bytes: &[u8], codes: &mut [u8]) {
    spread(bytes, codes, |byte| ((u16::from(byte) | (u16::from(byte) << 4)) & 0x0f0f).to_le_bytes());
}

/// Each byte holds four consecutive codes, the first in its lowest bits.
#[inline]
pub(crate) fn unpack_2_bit(bytes: &[u8], codes: &mut [u8]) {
    spread(bytes, codes, |byte| {
        // The first shift moves the high nibble to the third byte, and the second each upper pair to the next byte.
        let nibbles = u32::from(byte) | (u32::from(byte) << 12);
        ((nibbles | (nibbles << 6)) & 0x0303_0303).to_le_bytes()
    });
}

/// Each byte holds eight consecutive codes, the first in its lowest bit.
#[inline]
pub(crate) fn unpack_1_bit(bytes: &[u8], codes: &mut [u8]) {
    spread(bytes, codes, |byte| BITS_OF_BYTE[usize::from(byte)]);
}

/// The bits of each byte, the lowest first.
pub(crate) const BITS_OF_BYTE: [[u8; 8]; 256] = digit_table([0, 1]);

/// For each byte, the codes of its eight lowest digits in base `BASE`, the lowest first.
pub(crate) const fn digit_table<const BASE: usize>(code_of_digit: [u8; BASE]) -> [[u8; 8]; 256] {
    let mut table = [[0; 8]; 256];
    let mut byte = 0;
    while byte < 256 {
        let mut place = 0;
        while place < 8 {
            table[byte][place] = code_of_digit[byte / BASE.pow(place as u32) % BASE];
            place += 1;
        }
        byte += 1;
    }
    table
}

/// Unpacks fields of `BITS` bits in ggml's order, and ORs them into `codes` at bit `shift`.
///
/// In that order a byte's fields are not neighbours. Each run of `RUN` bytes gives first the lowest field of every one
/// of its bytes, then the next field of every one, and so on. So with runs of 16 and 4 bits, byte `i` holds the codes
/// `i` and `i + 16`.
#[inline(always)]
pub(crate) fn merge_fields<const RUN: usize, const BITS: usize>(bytes: &[u8], shift: u32, codes: &mut [u8]) {
    let fields_per_byte = 8 / BITS;
    for (run, run_codes) in bytes.as_chunks::<RUN>().0.iter().zip(codes.chunks_exact_mut(RUN * fields_per_byte)) {
        for (field, field_codes) in run_codes.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            for i in 0..RUN {
                field_codes[i] |= ((run[i] >> (field * BITS)) & ((1 << BITS) - 1)) << shift;
            }
        }
    }
}
