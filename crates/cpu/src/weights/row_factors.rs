//! The factors that multiply whole rows of a matrix, such as NVFP4's global scale. They are applied to the results of a
//! matmul, so no kernel knows of them.

use crate::simd::{Floats, Lanes, Simd, vectorized};
use std::ops::Range;

/// The factors of each tile's rows. If all tiles have the same, those are held once.
pub struct RowFactors(Vec<Lanes>);

impl RowFactors {
    /// There are none if all are 1.
    pub fn new(mut by_tile: Vec<Lanes>) -> Option<Self> {
        if by_tile.as_flattened().iter().all(|&factor| factor == 1.0) {
            return None;
        }
        if by_tile.iter().all(|factors| *factors == by_tile[0]) {
            by_tile.truncate(1);
        }
        by_tile.shrink_to_fit();
        Some(Self(by_tile))
    }

    pub fn by_tile(&self) -> TileFactors<'_> {
        TileFactors(&self.0)
    }

    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        size_of_val(self.0.as_slice())
    }
}

/// The factors of some tiles, wherever they are kept. Tiles past the end of the list have those of the last.
#[derive(Clone, Copy)]
pub struct TileFactors<'a>(&'a [Lanes]);

impl<'a> TileFactors<'a> {
    /// An empty list stands for no factors.
    pub fn new(by_tile: &'a [Lanes]) -> Option<Self> {
        (!by_tile.is_empty()).then_some(Self(by_tile))
    }

    #[inline(always)]
    pub fn of_tile(self, tile: usize) -> &'a Lanes {
        &self.0[tile.min(self.0.len() - 1)]
    }

    /// Multiplies the results of some tiles, which are `[tile][row of activations]`.
    pub fn apply<S: Simd>(self, simd: S, tiles: Range<usize>, results: &mut [Lanes]) {
        let results_per_tile = results.len() / tiles.len();
        vectorized!(simd, {
            for (tile, results) in tiles.zip(results.chunks_mut(results_per_tile)) {
                let factors = simd.load(self.of_tile(tile));
                for result in results {
                    *result = (simd.load(result) * factors).to_array();
                }
            }
        })
    }
}
