//! Ways to spread packed fields over one byte each, in loops that vectorise.

use crate::Row;
use half::f16;

#[inline]
pub(crate) fn half_at(bytes: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline]
pub(crate) fn u32_at(bytes: &[u8], at: usize) -> usize {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]) as usize
}

pub(crate) fn halves(bytes: &[u8]) -> impl Iterator<Item = f16> {
    bytes.as_chunks().0.iter().map(|&pair| f16::from_le_bytes(pair))
}

/// Walks a row of blocks. `unpack` writes a block's codes and appends its scales to the row.
#[inline]
pub(crate) fn blocks<const BYTES: usize, const COLS: usize>(
    bytes: &[u8],
    out: &mut Row,
    unpack: impl Fn(&[u8; BYTES], &mut [u8; COLS], &mut Row),
) {
    let mut codes = std::mem::take(&mut out.codes);
    for (&block, codes) in bytes.as_chunks().0.iter().zip(codes.as_chunks_mut().0) {
        // Working on copies tells the compiler that nothing overlaps.
        let mut unpacked = [0; COLS];
        unpack(&block, &mut unpacked, out);
        *codes = unpacked;
    }
    out.codes = codes;
}

#[inline]
fn spread<const N: usize>(bytes: &[u8], codes: &mut [u8], fields: impl Fn(u8) -> [u8; N]) {
    codes.as_chunks_mut().0.iter_mut().zip(bytes).for_each(|(codes, &byte)| *codes = fields(byte));
}

/// Signed bytes as `Offset(128)`.
#[inline]
pub(crate) fn signed(bytes: &[u8], codes: &mut [u8]) {
    spread(bytes, codes, |byte| [byte ^ 0x80]);
}

/// Two neighbours a byte, the low half first.
#[inline]
pub(crate) fn nibbles(bytes: &[u8], codes: &mut [u8]) {
    spread(bytes, codes, |byte| ((u16::from(byte) | (u16::from(byte) << 4)) & 0x0f0f).to_le_bytes());
}

/// Four neighbours a byte, the lowest bits first.
#[inline]
pub(crate) fn pairs(bytes: &[u8], codes: &mut [u8]) {
    spread(bytes, codes, |byte| {
        let halves = u32::from(byte) | (u32::from(byte) << 12);
        ((halves | (halves << 6)) & 0x0303_0303).to_le_bytes()
    });
}

/// Eight neighbours a byte, the lowest bit first.
#[inline]
pub(crate) fn singles(bytes: &[u8], codes: &mut [u8]) {
    spread(bytes, codes, |byte| BITS[usize::from(byte)]);
}

/// The bits of each byte, the lowest first.
pub(crate) const BITS: [[u8; 8]; 256] = digits([0, 1]);

/// For each byte, the codes of its eight lowest digits in base `BASE`.
pub(crate) const fn digits<const BASE: usize>(code_of_digit: [u8; BASE]) -> [[u8; 8]; 256] {
    let mut table = [[0; 8]; 256];
    let mut i = 0;
    while i < 256 * 8 {
        table[i / 8][i % 8] = code_of_digit[i / 8 / BASE.pow(i as u32 % 8) % BASE];
        i += 1;
    }
    table
}

/// GGUF's order: each run of `RUN` bytes gives the lowest `WIDTH` of every byte, then the next `WIDTH` of every byte, and
/// so on. The fields are merged into `codes` at bit `shift`.
#[inline(always)]
pub(crate) fn merge_runs<const RUN: usize, const WIDTH: usize>(bytes: &[u8], shift: u32, codes: &mut [u8]) {
    let fields = 8 / WIDTH;
    for (run, codes) in bytes.as_chunks::<RUN>().0.iter().zip(codes.chunks_exact_mut(RUN * fields)) {
        for (field, codes) in codes.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            for i in 0..RUN {
                codes[i] |= ((run[i] >> (field * WIDTH)) & ((1 << WIDTH) - 1)) << shift;
            }
        }
    }
}
