//! Outliers: the few weights that q1s and q1t store apart from their codes, as corrections in f32.

use crate::gemm::Lhs;
use crate::math::add_assign;
use crate::prefetch::PREFETCH_BYTES;
use crate::simd::{LANES, Lanes, Simd};
use std::ops::Range;

/// What to add to one weight of a tile. It is packed because decoding streams the whole list.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Outlier {
    pub column: u32,
    pub amount: f32,
    /// Its row within the tile.
    pub lane: u8,
}

/// A matrix's outliers, as one list in the order of the tiles.
pub struct Outliers {
    list: Vec<Outlier>,
    /// Where each tile's outliers begin, and then where the last tile's end.
    starts: Vec<usize>,
}

impl Outliers {
    /// Joins the lists of all tiles, unless they are all empty.
    pub fn new(by_tile: &[Vec<Outlier>]) -> Option<Self> {
        let mut starts = vec![0];
        let mut count = 0;
        for outliers in by_tile {
            count += outliers.len();
            starts.push(count);
        }
        (count > 0).then(|| Self { list: by_tile.concat(), starts })
    }

    /// Orders a tile's outliers, each numbered within its row, so that the rows take turns. An addition then seldom
    /// waits for the one before it.
    pub fn interleave(mut numbered: Vec<(usize, Outlier)>) -> Vec<Outlier> {
        numbered.sort_unstable_by_key(|&(number, outlier)| (number, outlier.lane));
        numbered.into_iter().map(|(_, outlier)| outlier).collect()
    }

    pub fn in_tile(&self, tile: usize) -> &[Outlier] {
        &self.list[self.starts[tile]..self.starts[tile + 1]]
    }

    /// Adds the outliers' share to the results of some tiles, which are `[tile][row of x]`.
    pub fn add_to<S: Simd>(&self, simd: S, tiles: Range<usize>, x: Lhs, out: &mut [Lanes]) {
        for (tile, out) in tiles.zip(out.chunks_mut(x.rows)) {
            for (out, x) in out.iter_mut().zip(x.data.chunks(x.stride)) {
                // They are summed apart first, as in the low-bit GEMV, so that both give the same bits.
                let mut sums = [0.0; LANES];
                add_outliers(simd, self.in_tile(tile), x, &mut sums);
                add_assign(out, &sums);
            }
        }
    }
}

/// Multiplies some of a tile's outliers by one row of activations, and adds that to `sums`.
#[inline(always)]
pub fn add_outliers<S: Simd>(simd: S, outliers: &[Outlier], x: &[f32], sums: &mut Lanes) {
    simd.prefetch(outliers.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES / 2));
    for outlier in outliers {
        // The remainder spares a bounds check.
        sums[usize::from(outlier.lane) % LANES] += outlier.amount * x[outlier.column as usize];
    }
}
