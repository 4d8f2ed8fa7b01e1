//! blr, binary low rank: `W = Σ diag(h) · U · diag(l) · V · diag(g)` over one or two *paths*, with signs in `U` and
//! `V`.
//!
//! The payload starts with a header of 16 bytes:
//!
//! - `0..2`: the tag `0x4c` and the version 1
//! - `2..4`: the number of paths, and a zero
//! - `4..16`: the `u32` rank, rows and columns
//!
//! Each path then has the f16 scales `h[rows]`, `g[cols]` and `l[rank]`, and the bits of `U[rows][rank]` and
//! `V[rank][cols]`. The first sign of a byte is its lowest bit, and a set bit is +1.

use super::bits::{half_at, u32_at, unpack_1_bit};
use crate::{Result, Row, ensure};
use half::f16;

const HEADER_LEN: usize = 16;
const TAG_AND_VERSION: [u8; 2] = [0x4c, 1];

/// One path that is to be stored. The signs go row by row, and true is +1.
pub struct BlrPath {
    /// A scale for each row.
    pub h: Vec<f32>,
    /// The outer signs, `[rows, rank]`.
    pub u: Vec<bool>,
    /// A scale for each rank.
    pub l: Vec<f32>,
    /// The inner signs, `[rank, cols]`.
    pub v: Vec<bool>,
    /// A scale for each column.
    pub g: Vec<f32>,
}

impl BlrPath {
    /// The bytes of a whole payload with so many paths.
    pub fn payload_len(paths: usize, rank: usize, rows: usize, cols: usize) -> usize {
        BlrLayout { paths, rank }.payload_len(rows, cols)
    }

    pub(crate) fn append_to(&self, payload: &mut Vec<u8>) {
        for scales in [&self.h, &self.g, &self.l] {
            payload.extend(scales.iter().flat_map(|&scale| f16::from_f32(scale).to_le_bytes()));
        }
        let to_byte = |signs: &[bool]| signs.iter().rfold(0, |byte, &sign| (byte << 1) | u8::from(sign));
        for signs in [&self.u, &self.v] {
            payload.extend(signs.chunks(8).map(to_byte));
        }
    }
}

/// What fixes the layout of a blr payload, beside its shape.
#[derive(Clone, Copy)]
pub(crate) struct BlrLayout {
    pub paths: usize,
    pub rank: usize,
}

/// A path as the product of two planes.
pub(crate) struct PathFactors {
    /// `diag(h) · U`.
    pub outer: Factor,
    /// `diag(l) · V · diag(g)`.
    pub inner: Factor,
}

/// Where the parts of one factor lie in the payload.
#[derive(Clone, Copy)]
pub(crate) struct Factor {
    pub cols: usize,
    row_scales_offset: usize,
    col_factors_offset: Option<usize>,
    signs_offset: usize,
}

impl BlrLayout {
    pub fn new(paths: usize, rank: usize, rows: usize, cols: usize) -> Result<Self> {
        ensure!((1..=2).contains(&paths), "blr has one path or two, not {paths}");
        ensure!(
            rank.is_multiple_of(8) && (8..=rows.min(cols)).contains(&rank),
            "a blr rank must be a multiple of 8 and fit the shape [{rows}, {cols}], which {rank} does not"
        );
        Ok(Self { paths, rank })
    }

    /// Reads a payload's header, and checks it against the shape and the length.
    pub fn read(rows: usize, cols: usize, payload: &[u8]) -> Result<Self> {
        ensure!(
            payload.len() >= HEADER_LEN && payload[..2] == TAG_AND_VERSION,
            "the blr head is not that of version 1"
        );
        let layout = Self::new(payload[2].into(), u32_at(payload, 4), rows, cols)?;
        ensure!(
            payload[..HEADER_LEN] == layout.header(rows, cols),
            "the blr head disagrees with the shape [{rows}, {cols}]"
        );
        let len = layout.payload_len(rows, cols);
        ensure!(payload.len() == len, "the blr factors need {len} bytes, but there are {}", payload.len());
        Ok(layout)
    }

    pub fn header(self, rows: usize, cols: usize) -> Vec<u8> {
        let mut header = TAG_AND_VERSION.to_vec();
        header.extend([self.paths as u8, 0]);
        for size in [self.rank, rows, cols] {
            header.extend((size as u32).to_le_bytes());
        }
        header
    }

    pub fn payload_len(self, rows: usize, cols: usize) -> usize {
        HEADER_LEN + self.paths * self.path_len(rows, cols)
    }

    fn path_len(self, rows: usize, cols: usize) -> usize {
        let scales_len = 2 * (rows + cols + self.rank);
        let signs_len = self.rank / 8 * (rows + cols);
        scales_len + signs_len
    }

    pub fn path_factors(self, rows: usize, cols: usize) -> impl Iterator<Item = PathFactors> {
        (0..self.paths).map(move |path| {
            // These are the offsets of the path's five parts.
            let h = HEADER_LEN + path * self.path_len(rows, cols);
            let g = h + 2 * rows;
            let l = g + 2 * cols;
            let u = l + 2 * self.rank;
            let v = u + self.rank / 8 * rows;
            PathFactors {
                outer: Factor { cols: self.rank, row_scales_offset: h, col_factors_offset: None, signs_offset: u },
                inner: Factor { cols, row_scales_offset: l, col_factors_offset: Some(g), signs_offset: v },
            }
        })
    }
}

impl Factor {
    /// The bytes of an f16 for each column, which only an inner factor has.
    pub fn col_factors(self, payload: &[u8]) -> Option<&[u8]> {
        self.col_factors_offset.map(|offset| &payload[offset..][..2 * self.cols])
    }

    pub fn unpack(self, payload: &[u8], row: usize, out: &mut Row) {
        let row_len = self.cols / 8;
        out.halves.push(half_at(payload, self.row_scales_offset + 2 * row));
        unpack_1_bit(&payload[self.signs_offset + row_len * row..][..row_len], &mut out.codes);
    }
}
