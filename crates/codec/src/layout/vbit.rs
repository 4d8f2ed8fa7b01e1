//! vbit and vbit_ro: `u8 width[rows]` | f16 scales | (vbit_ro) `u32 start[rows + 1]` | rows of big-endian bit fields.

use super::bits::{halves, u32_at};
use crate::{Codec, Levels, Result, Row, Scales, Scheme, ensure, payload::Payload};

pub(crate) const WIDTHS: [u8; 5] = [3, 4, 5, 6, 8];

pub(crate) fn scheme(width: u8) -> Scheme {
    Scheme {
        bits: width,
        levels: Levels::Offset((1 << (width - 1)) - 1),
        scales: Scales::Half { group: 32, min: false },
    }
}

pub(super) fn width(payload: &Payload, row: usize) -> u8 {
    payload.strip(0, row)[0]
}

pub(crate) fn table_len(codec: Codec, rows: usize) -> usize {
    if codec == Codec::VbitRo { 4 * (rows + 1) } else { 0 }
}

/// Where each row's codes start in the payload, and where the last end. `bytes` holds at least the strips.
pub(crate) fn row_starts(codec: Codec, rows: usize, cols: usize, bytes: &[u8]) -> Result<Vec<usize>> {
    let table = codec.strips_len(rows, cols);
    let first = table + table_len(codec, rows);
    let mut starts = vec![first];
    for (row, width) in bytes[..rows].iter().enumerate() {
        ensure!(WIDTHS.contains(width), "row {row} has a width of {width} bits, which vbit does not allow");
        starts.push(starts[row] + cols / 8 * usize::from(*width));
    }
    ensure!(starts[rows] == bytes.len(), "the vbit rows need {} bytes, but there are {}", starts[rows], bytes.len());
    let recorded = (table..first).step_by(4).map(|at| first + u32_at(bytes, at));
    ensure!(recorded.zip(&starts).all(|(a, &b)| a == b), "the vbit row offsets disagree with the widths");
    Ok(starts)
}

pub(super) fn unpack(payload: &Payload, row: usize, width: u8, out: &mut Row) {
    /// `WIDTH` bytes hold eight codes.
    fn fields<const WIDTH: usize>(bytes: &[u8], codes: &mut [u8]) {
        for (bytes, codes) in bytes.as_chunks::<WIDTH>().0.iter().zip(codes.as_chunks_mut::<8>().0) {
            let word = bytes.iter().fold(0, |word, &byte| (word << 8) | u64::from(byte));
            *codes = std::array::from_fn(|i| ((word >> (WIDTH * (7 - i))) & ((1 << WIDTH) - 1)) as u8);
        }
    }
    out.halves.extend(halves(payload.strip(1, row)));
    let bytes = &payload.bytes()[payload.code_range(row..row + 1)];
    match width {
        3 => fields::<3>(bytes, &mut out.codes),
        4 => fields::<4>(bytes, &mut out.codes),
        5 => fields::<5>(bytes, &mut out.codes),
        6 => fields::<6>(bytes, &mut out.codes),
        _ => out.codes.copy_from_slice(bytes),
    }
}
