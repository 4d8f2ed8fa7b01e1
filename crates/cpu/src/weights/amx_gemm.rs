//! The GEMM on AMX, for many rows.
//!
//! Activations and dequantised weights are rounded to bf16, so that a sum stays in the unit over many groups. Where
//! bf16's 8 bits are too few, a side has a second *plane*, which holds the rounding error of the first.
//!
//! A task converts a few groups of all its tiles at a time. Each *band* of 32 rows of activations then meets those in
//! the cache.

use super::operands::MatmulInput;
use super::q8::{GROUP, load_group};
use crate::memory::{AlignedBuffer, SharedSlice};
use crate::simd::amx::{Amx, AmxBlock, AmxLine, AmxSums, BLOCK_SIDE, PREFETCH_BYTES_PER_BLOCK};
use crate::simd::{Floats, LANES, Lanes, Simd, vectorized};
use bytemuck::Zeroable;
use std::ops::Range;

/// From this many rows, the unit makes up for the conversion of the weights.
pub const MIN_ROWS: usize = 48;

/// At most this many tiles share each reading of the activations.
pub const MAX_TILES_PER_TASK: usize = 8;

/// The groups that are converted at a time. So many groups of a band of activations fit L1.
const SWEEP_GROUPS: usize = 16;

/// The pairs of planes to multiply, as (activations, weights). The two errors' product is too small to matter.
const PLANE_PAIRS: [(usize, usize); 3] = [(0, 0), (1, 0), (0, 1)];

/// How one matrix is multiplied on AMX.
#[derive(Clone, Copy)]
pub struct AmxGemm {
    pub amx: Amx,
    /// The groups in a row.
    pub groups: usize,
    /// This is 1 or 2.
    pub activation_planes: usize,
    /// This is 1 or 2, and no more than the activations have.
    pub weight_planes: usize,
}

/// Takes one sweep's groups of one tile's weights.
pub struct AmxWeightWriter<'a> {
    /// `[plane][group of the sweep]`. Two tiles share each block.
    blocks: &'a mut [AmxBlock],
    /// Which of the two this tile is.
    half: usize,
    has_second_plane: bool,
}

impl AmxWeightWriter<'_> {
    /// Stores columns `2 · pair` and the next, counted from the start of the sweep.
    #[inline(always)]
    pub fn write_pair<S: Simd>(&mut self, simd: S, pair: usize, first: S::F, second: S::F) {
        const GROUP_PAIRS: usize = GROUP / 2;
        let group = pair / GROUP_PAIRS;
        let line = GROUP_PAIRS * self.half + pair % GROUP_PAIRS;
        let first_rounded = round_to_bf16(simd, first);
        let second_rounded = round_to_bf16(simd, second);
        self.blocks[group][line] = interleave_bf16::<S>(first_rounded, second_rounded);
        if self.has_second_plane {
            let first_error = round_to_bf16(simd, first - first_rounded);
            let second_error = round_to_bf16(simd, second - second_rounded);
            self.blocks[SWEEP_GROUPS + group][line] = interleave_bf16::<S>(first_error, second_error);
        }
    }
}

/// The nearest bf16 numbers, by Veltkamp's splitting. What is not finite, or is beyond 10³³, becomes NaN.
#[inline(always)]
fn round_to_bf16<S: Simd>(simd: S, x: S::F) -> S::F {
    x.mul_add(simd.splat(-65536.0), x * simd.splat(65537.0))
}

#[inline(always)]
fn to_bits<S: Simd>(x: S::F) -> [u32; LANES] {
    bytemuck::cast(x.to_array())
}

/// Joins two vectors of rounded numbers into pairs of bf16.
#[inline(always)]
fn interleave_bf16<S: Simd>(first: S::F, second: S::F) -> AmxLine {
    let first = to_bits::<S>(first);
    let mut line = to_bits::<S>(second);
    for lane in 0..LANES {
        line[lane] = line[lane] & 0xFFFF_0000 | first[lane] >> 16;
    }
    line
}

impl AmxGemm {
    /// The blocks that so many rows of activations take. They are `[band][plane][group]`.
    pub fn activation_blocks(self, rows: usize) -> usize {
        rows.div_ceil(BLOCK_SIDE) * self.activation_planes * self.groups
    }

    #[inline(always)]
    fn activation_block(self, band: usize, plane: usize, group: usize) -> usize {
        (band * self.activation_planes + plane) * self.groups + group
    }

    /// Which line of those blocks has the first plane of one group of a row.
    pub fn activation_line(self, row: usize, group: usize) -> usize {
        BLOCK_SIDE * self.activation_block(row / BLOCK_SIDE, 0, group) + row % BLOCK_SIDE
    }

    /// Rounds `x · factors`, which are consecutive groups of one row. `first_line` is the
    /// [line](Self::activation_line) of the first of them.
    ///
    /// # Safety
    /// No other task may write these groups of this row.
    pub unsafe fn write_activations<S: Simd>(
        self,
        simd: S,
        lines: &SharedSlice<AmxLine>,
        first_line: usize,
        x: &[f32],
        factors: Option<&[f32]>,
    ) {
        vectorized!(simd, {
            for (group, x) in x.chunks(GROUP).enumerate() {
                let mut remainder = load_group(simd, x, factors, group);
                for plane in 0..self.activation_planes {
                    let mut halves = [[0u16; LANES]; 2];
                    for half in 0..2 {
                        let rounded = round_to_bf16(simd, remainder[half]);
                        let bits = to_bits::<S>(rounded);
                        for lane in 0..LANES {
                            halves[half][lane] = (bits[lane] >> 16) as u16;
                        }
                        remainder[half] = remainder[half] - rounded;
                    }
                    let index = first_line + BLOCK_SIDE * self.activation_block(0, plane, group);
                    // SAFETY: a line is one group of one row, which the caller has to itself.
                    let line = unsafe { lines.slice_mut(index, 1) };
                    line[0] = bytemuck::cast(halves);
                }
            }
        })
    }

    /// Multiplies some tiles by all rows of `x`. `out` is `[tile][row]`. `convert(tile, groups, writer)` must give the
    /// writer those groups of a tile, and is asked for each tile's groups in order.
    pub fn multiply<S: Simd>(
        self,
        simd: S,
        x: MatmulInput,
        weight_scratch: &mut AlignedBuffer,
        sum_scratch: &mut AlignedBuffer,
        out: &mut [Lanes],
        mut convert: impl FnMut(usize, Range<usize>, AmxWeightWriter),
    ) {
        let rows = x.floats.rows;
        let bands = rows.div_ceil(BLOCK_SIDE);
        let tiles = out.len() / rows;
        let tile_pairs = tiles.div_ceil(2);
        let blocks_per_pair = self.weight_planes * SWEEP_GROUPS;
        // Rows and tiles beyond the last may hold anything, since their sums are dropped.
        let weights = weight_scratch.take::<AmxBlock>(tile_pairs * blocks_per_pair);
        let sums = sum_scratch.take::<AmxSums>(bands * tile_pairs);
        sums.fill(AmxSums::zeroed());
        let plane_pairs = &PLANE_PAIRS[..self.activation_planes + self.weight_planes - 1];
        let unit = self.amx.configure();

        for first_group in (0..self.groups).step_by(SWEEP_GROUPS) {
            let depth = SWEEP_GROUPS.min(self.groups - first_group);
            for tile in 0..tiles {
                let blocks = &mut weights[tile / 2 * blocks_per_pair..][..blocks_per_pair];
                let writer = AmxWeightWriter { blocks, half: tile % 2, has_second_plane: self.weight_planes > 1 };
                convert(tile, first_group..first_group + depth, writer);
            }
            for (band, sums) in sums.chunks_mut(tile_pairs).enumerate() {
                for &(x_plane, weight_plane) in plane_pairs {
                    let x_blocks = &x.amx_blocks[self.activation_block(band, x_plane, first_group)..][..depth];
                    // Each of four pairs of tiles prefetches a quarter of the activations that come next.
                    let next_block = if band + 1 < bands {
                        self.activation_block(band + 1, x_plane, first_group)
                    } else {
                        self.activation_block(0, x_plane, first_group + SWEEP_GROUPS)
                    };
                    let next_x = x.amx_blocks.as_ptr().wrapping_add(next_block).cast::<u8>();
                    for (pair, sums) in sums.iter_mut().enumerate() {
                        let weights = &weights[pair * blocks_per_pair + weight_plane * SWEEP_GROUPS..][..depth];
                        let ahead = next_x.wrapping_add(PREFETCH_BYTES_PER_BLOCK * depth * (pair % 4));
                        unit.multiply(simd, x_blocks, weights, sums, ahead);
                    }
                }
            }
        }

        for (tile, out) in out.chunks_mut(rows).enumerate() {
            for (half_band, out) in out.chunks_mut(BLOCK_SIDE / 2).enumerate() {
                let sums = &sums[half_band / 2 * tile_pairs + tile / 2];
                out.copy_from_slice(&sums[half_band % 2][tile % 2][..out.len()]);
            }
        }
    }
}
