//! blr, binary low rank: `W = Σ over paths of diag(h) · U · diag(l) · V · diag(g)`, where `U` and `V` are signs.
//!
//! A 16-byte head, then for each path: f16 `h[rows]` | f16 `g[cols]` | f16 `l[rank]` | bits of `U` | bits of `V`.

use super::bits::{half_at, singles, u32_at};
use crate::{Result, Row, ensure};

const HEAD_LEN: usize = 16;
const TAG_AND_VERSION: [u8; 2] = [0x4c, 1];

#[derive(Clone, Copy)]
pub(crate) struct Blr {
    pub paths: usize,
    pub rank: usize,
}

/// One path, to be stored. The signs go row by row, and true is +1.
pub struct BlrPath {
    pub h: Vec<f32>,
    pub u: Vec<bool>,
    pub l: Vec<f32>,
    pub v: Vec<bool>,
    pub g: Vec<f32>,
}

impl BlrPath {
    pub fn payload_len(paths: usize, rank: usize, rows: usize, cols: usize) -> usize {
        Blr { paths, rank }.payload_len(rows, cols)
    }

    pub(crate) fn write(&self, bytes: &mut Vec<u8>) {
        let scales = [&self.h, &self.g, &self.l].into_iter().flatten();
        bytes.extend(scales.flat_map(|&scale| half::f16::from_f32(scale).to_le_bytes()));
        let byte = |signs: &[bool]| signs.iter().rfold(0, |byte, &sign| byte << 1 | u8::from(sign));
        bytes.extend(self.u.chunks(8).chain(self.v.chunks(8)).map(byte));
    }
}

/// `diag(h) · U` or `diag(l) · V · diag(g)`, as offsets into the payload.
#[derive(Clone, Copy)]
pub(crate) struct Factor {
    pub cols: usize,
    row_scales: usize,
    col_factors: Option<usize>,
    signs: usize,
}

impl Blr {
    pub fn new(paths: usize, rank: usize, rows: usize, cols: usize) -> Result<Self> {
        ensure!((1..=2).contains(&paths), "blr has one path or two, not {paths}");
        ensure!(
            rank.is_multiple_of(8) && (8..=rows.min(cols)).contains(&rank),
            "a blr rank must be a multiple of 8 and fit the shape [{rows}, {cols}], which {rank} does not"
        );
        Ok(Blr { paths, rank })
    }

    pub fn read(rows: usize, cols: usize, bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() >= HEAD_LEN && bytes[..2] == TAG_AND_VERSION, "the blr head is not that of version 1");
        let blr = Blr::new(bytes[2].into(), u32_at(bytes, 4), rows, cols)?;
        ensure!(bytes[..HEAD_LEN] == blr.head(rows, cols), "the blr head disagrees with the shape [{rows}, {cols}]");
        let len = blr.payload_len(rows, cols);
        ensure!(bytes.len() == len, "the blr factors need {len} bytes, but there are {}", bytes.len());
        Ok(blr)
    }

    pub fn head(self, rows: usize, cols: usize) -> Vec<u8> {
        let sizes = [self.rank, rows, cols].into_iter().flat_map(|size| (size as u32).to_le_bytes());
        TAG_AND_VERSION.into_iter().chain([self.paths as u8, 0]).chain(sizes).collect()
    }

    pub fn payload_len(self, rows: usize, cols: usize) -> usize {
        HEAD_LEN + self.paths * self.path_len(rows, cols)
    }

    fn path_len(self, rows: usize, cols: usize) -> usize {
        2 * (rows + cols + self.rank) + self.rank / 8 * (rows + cols)
    }

    /// The outer and the inner factor of each path.
    pub fn factors(self, rows: usize, cols: usize) -> impl Iterator<Item = [Factor; 2]> {
        (0..self.paths).map(move |path| {
            let h = HEAD_LEN + path * self.path_len(rows, cols);
            let g = h + 2 * rows;
            let l = g + 2 * cols;
            let u = l + 2 * self.rank;
            let v = u + self.rank / 8 * rows;
            [
                Factor { cols: self.rank, row_scales: h, col_factors: None, signs: u },
                Factor { cols, row_scales: l, col_factors: Some(g), signs: v },
            ]
        })
    }
}

impl Factor {
    pub fn col_factors(self, bytes: &[u8]) -> Option<&[u8]> {
        self.col_factors.map(|at| &bytes[at..][..2 * self.cols])
    }

    pub fn unpack(self, bytes: &[u8], row: usize, out: &mut Row) {
        out.halves.push(half_at(bytes, self.row_scales + 2 * row));
        singles(&bytes[self.signs + self.cols / 8 * row..][..self.cols / 8], &mut out.codes);
    }
}
