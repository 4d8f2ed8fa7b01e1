//! The weights that q1s and q1t store apart, as one list in the order of the tiles.

use super::PREFETCH_BYTES;
use crate::gemm::Left;
use crate::simd::{LANES, Lanes, Simd};
use std::ops::Range;

#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Outlier {
    pub column: u32,
    pub amount: f32,
    pub lane: u8,
}

pub struct Outliers {
    list: Vec<Outlier>,
    /// Where each tile's begin, and where the last one's end.
    starts: Vec<usize>,
}

impl Outliers {
    /// Adds those of some tiles to each tile's results for each row of `x`.
    pub fn add_to<S: Simd>(&self, s: S, tiles: Range<usize>, x: Left, out: &mut [Lanes]) {
        for (tile, out) in tiles.zip(out.chunks_mut(x.rows)) {
            for (out, x) in out.iter_mut().zip(x.data.chunks(x.stride)) {
                let mut apart = [0.0; LANES];
                add_outliers(s, self.of(tile), x, &mut apart);
                out.iter_mut().zip(apart).for_each(|(out, apart)| *out += apart);
            }
        }
    }

    /// Orders a tile's outliers, each numbered within its row, so that rows take turns and no sum waits for the last.
    pub fn interleave(mut numbered: Vec<(usize, Outlier)>) -> Vec<Outlier> {
        numbered.sort_unstable_by_key(|&(number, outlier)| (number, outlier.lane));
        numbered.into_iter().map(|(_, outlier)| outlier).collect()
    }

    /// `None` if no tile has any.
    pub fn new(tiles: &[Vec<Outlier>]) -> Option<Self> {
        let mut starts = vec![0];
        tiles.iter().for_each(|tile| starts.push(starts[starts.len() - 1] + tile.len()));
        (starts[tiles.len()] > 0).then(|| Self { list: tiles.concat(), starts })
    }

    pub fn of(&self, tile: usize) -> &[Outlier] {
        &self.list[self.starts[tile]..self.starts[tile + 1]]
    }
}

/// Adds the products of some of a tile's outliers with one row.
#[inline(always)]
pub fn add_outliers<S: Simd>(s: S, outliers: &[Outlier], x: &[f32], sums: &mut Lanes) {
    s.prefetch(outliers.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES / 2));
    for outlier in outliers {
        sums[usize::from(outlier.lane) % LANES] += outlier.amount * x[outlier.column as usize];
    }
}
