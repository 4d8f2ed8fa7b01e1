//! Float weights that are rounded to [16-bit integers](crate::int16), and the activations that they meet.
//!
//! Each *block* of 256 columns has a scale for each row. A tile has the scales of all its blocks, and then its levels,
//! two columns at a time. A row of activations has its scales, in whole vectors, and then its levels.

use crate::int16::{FULL_LENGTH, ROWS, round, scale_of};
use crate::math::QuantScale;
use crate::simd::{Floats, LANES, Lanes, Pair, Pairs, Portable, Simd, vectorized};
use bytemuck::{cast_slice, cast_slice_mut};
use lowbeam_codec::OpenMatrix;
use std::ops::Range;

const BLOCK: usize = 256;

#[derive(Clone, Copy)]
pub struct Int16Tiles {
    cols: usize,
}

impl Int16Tiles {
    pub fn new(cols: usize) -> Self {
        Self { cols }
    }

    fn blocks(self) -> usize {
        self.cols.div_ceil(BLOCK)
    }

    /// The pairs of columns, with zeros up to a whole vector.
    fn pairs(self) -> usize {
        self.cols.next_multiple_of(LANES) / 2
    }

    /// Where the levels of a row of activations begin.
    fn first_level(self) -> usize {
        self.blocks().next_multiple_of(LANES)
    }

    /// The room for a row of activations, in pairs. A scale is as large as a pair.
    pub fn row_len(self) -> usize {
        self.first_level() + self.pairs()
    }

    pub fn tile_bytes(self) -> usize {
        self.blocks() * size_of::<Lanes>() + self.pairs() * size_of::<Pairs>()
    }

    pub fn quantize_row<S: Simd>(self, simd: S, x: &[f32], row: &mut [Pair]) {
        let (scales, levels) = row.split_at_mut(self.first_level());
        vectorized!(simd, {
            let blocks = x.chunks(BLOCK).zip(cast_slice_mut(levels).chunks_mut(BLOCK / LANES));
            for (stored, (x, levels)) in scales.iter_mut().zip(blocks) {
                let QuantScale { scale, inverse } = scale_of(simd, x, FULL_LENGTH);
                *stored = bytemuck::cast(scale);
                round(simd, x, inverse, levels);
            }
        })
    }

    /// Stores up to 16 rows of a matrix as a tile, whose memory is zeroed.
    pub fn pack_tile(self, matrix: &OpenMatrix, rows: Range<usize>, tile: &mut [u8]) {
        let (scales, levels) = tile.split_at_mut(self.blocks() * size_of::<Lanes>());
        let scales: &mut [Lanes] = cast_slice_mut(scales);
        let levels: &mut [Pairs] = cast_slice_mut(levels);
        let mut weights = vec![0.0; self.cols];
        let mut quantized = vec![[0; 2]; self.row_len()];
        for (lane, row) in rows.enumerate() {
            matrix.decode_row(row, &mut weights);
            self.quantize_row(Portable, &weights, &mut quantized);
            for (scales, &scale) in scales.iter_mut().zip(&quantized) {
                scales[lane] = bytemuck::cast(scale);
            }
            for (pairs, &pair) in levels.iter_mut().zip(&quantized[self.first_level()..]) {
                pairs[lane] = pair;
            }
        }
    }

    /// Multiplies the consecutive tiles in `stored` by the rows in `x`. `out` is `[tile][row]`.
    pub fn multiply<S: Simd>(self, simd: S, stored: &[u8], x: &[Pair], out: &mut [Lanes]) {
        let row_len = self.row_len();
        let row_count = x.len() / row_len;
        vectorized!(simd, {
            for (tile, out) in stored.chunks(self.tile_bytes()).zip(out.chunks_mut(row_count)) {
                let (scales, levels) = tile.split_at(self.blocks() * size_of::<Lanes>());
                let scales: &[Lanes] = cast_slice(scales);
                for (x, out) in x.chunks(ROWS * row_len).zip(out.chunks_mut(ROWS)) {
                    let mut totals = [simd.splat(0.0); ROWS];
                    for (block, weights) in cast_slice::<_, Pairs>(levels).chunks(BLOCK / 2).enumerate() {
                        let mut x_levels: [&[Pair]; ROWS] = [&[]; ROWS];
                        let mut x_scales = [0.0; ROWS];
                        for row in 0..ROWS {
                            // The last rows of all are fewer than a microkernel's, so the very last is repeated.
                            let x = &x[row.min(out.len() - 1) * row_len..];
                            x_levels[row] = &x[self.first_level() + block * BLOCK / 2..];
                            x_scales[row] = bytemuck::cast(x[block]);
                        }
                        let sums = simd.dot_pairs(x_levels, weights);
                        for row in 0..ROWS {
                            let scale = simd.load(&scales[block]) * simd.splat(x_scales[row]);
                            totals[row] = sums[row].mul_add(scale, totals[row]);
                        }
                    }
                    for (out, total) in out.iter_mut().zip(totals) {
                        *out = total.to_array();
                    }
                }
            }
        })
    }
}
