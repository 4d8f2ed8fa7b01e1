//! vbit and vbit_ro, in which each row has its own *width*: the bits of its codes.
//!
//! A payload has, in this order:
//!
//! 1. a byte for each row, with its width
//! 2. for each row, an f16 scale for each block of 32
//! 3. only in vbit_ro, the `u32` offset of each row's codes from the first row's, and then their end
//! 4. for each row, its codes with no gaps, the first in the *highest* bits of the first byte

use super::bits::{halves, u32_at};
use crate::{Codec, Levels, Result, Row, Scales, Scheme, ensure};

/// The widths that a row may have.
pub(crate) const WIDTHS: [u8; 5] = [3, 4, 5, 6, 8];

/// The code of level 0. So there is one more positive level than there are negative ones.
pub(crate) fn zero_code(width: u8) -> u8 {
    (1 << (width - 1)) - 1
}

pub(crate) fn scheme(width: u8) -> Scheme {
    Scheme::new(width, Levels::Offset(zero_code(width)), Scales::Half { group: 32, min: false })
}

/// The bytes of one row's codes.
pub(crate) fn codes_len(cols: usize, width: u8) -> usize {
    cols / 8 * usize::from(width)
}

/// The bytes of the table of offsets.
pub(crate) fn offset_table_len(codec: Codec, rows: usize) -> usize {
    if codec == Codec::VbitRo { 4 * (rows + 1) } else { 0 }
}

/// Checks a payload, and returns where each row's codes start in it, and where the last end. `payload` must hold at
/// least the widths and the scales.
pub(crate) fn row_starts(codec: Codec, rows: usize, cols: usize, payload: &[u8]) -> Result<Vec<usize>> {
    let table_start = codec.strips_len(rows, cols);
    let codes_start = table_start + offset_table_len(codec, rows);
    let mut starts = vec![codes_start];
    for (row, &width) in payload[..rows].iter().enumerate() {
        ensure!(WIDTHS.contains(&width), "row {row} has a width of {width} bits, which vbit does not allow");
        starts.push(starts[row] + codes_len(cols, width));
    }
    let end = starts[rows];
    ensure!(end == payload.len(), "the vbit rows need {end} bytes, but there are {}", payload.len());
    for (entry, &start) in payload[table_start..codes_start].chunks_exact(4).zip(&starts) {
        ensure!(codes_start + u32_at(entry, 0) == start, "the vbit row offsets disagree with the widths");
    }
    Ok(starts)
}

/// Unpacks a row from the bytes of its scales and of its codes.
pub(crate) fn unpack(width: u8, scales: &[u8], codes: &[u8], out: &mut Row) {
    out.halves.extend(halves(scales));
    match width {
        3 => unpack_codes::<3>(codes, &mut out.codes),
        4 => unpack_codes::<4>(codes, &mut out.codes),
        5 => unpack_codes::<5>(codes, &mut out.codes),
        6 => unpack_codes::<6>(codes, &mut out.codes),
        8 => out.codes.copy_from_slice(codes),
        _ => unreachable!("the widths were checked"),
    }
}

/// Each `WIDTH` bytes are one big-endian number that holds eight codes.
fn unpack_codes<const WIDTH: usize>(bytes: &[u8], codes: &mut [u8]) {
    for (bytes, eight_codes) in bytes.as_chunks::<WIDTH>().0.iter().zip(codes.as_chunks_mut::<8>().0) {
        let word = bytes.iter().fold(0, |word, &byte| (word << 8) | u64::from(byte));
        *eight_codes = std::array::from_fn(|i| ((word >> (WIDTH * (7 - i))) & ((1 << WIDTH) - 1)) as u8);
    }
}
