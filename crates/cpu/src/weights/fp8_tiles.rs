//! Tiles of 8-bit float weights (E4M3). A tile is its scales and then its columns, each of 16 codes.
//!
//! Their levels are too far apart for the integer kernels, so they meet the activations in f32. One row of those is
//! multiplied straight from the codes. For more, a tile is dequantised once and goes through the f32 GEMM. Either way a
//! result is one chain of multiply-adds over the same dequantised weights, and so has the same bits.

use super::amx_gemm::AmxWeightWriter;
use super::operands::MatmulScratch;
use super::q8::GROUP;
use super::scales::{ScaleLayout, ScaledCodes};
use crate::gemm::{Lhs, Rhs, gemm};
use crate::memory::AlignedBuffer;
use crate::prefetch::{PREFETCH_BYTES, Prefetcher};
use crate::simd::{E4M3_DIVISOR, Floats, LANES, Lanes, Simd, vectorized};
use bytemuck::{cast_slice, cast_slice_mut};
use lowbeam_codec::{E4M3_STEP, Row, Scheme};
use std::ops::Range;

/// The codes of one group, by column and then by lane.
type CodeGroup = [[i8; LANES]; GROUP];

/// Turns what [`Simd::load_e4m3`] gives into a code's level.
const LEVEL_FACTOR: f32 = E4M3_DIVISOR / E4M3_STEP;

/// The layout of a matrix's tiles.
pub struct Fp8Tiles {
    cols: usize,
    scales: ScaleLayout,
}

impl Fp8Tiles {
    /// Lays out rows of `cols` weights, if the kernels can read their scheme, whose levels are 8-bit floats.
    pub fn new(scheme: Scheme, cols: usize) -> Option<Self> {
        if scheme.bits != 8 || scheme.scales.has_min() {
            return None;
        }
        let codes = ScaledCodes { cols_per_scale: GROUP, group_bytes: size_of::<CodeGroup>(), centring: 0 };
        Some(Self { cols, scales: ScaleLayout::new(scheme.scales, cols, codes)? })
    }

    pub fn tile_bytes(&self) -> usize {
        self.scales.tile_bytes() + self.cols.div_ceil(GROUP) * size_of::<CodeGroup>()
    }

    /// The vectors that a tile's scales expand to.
    pub fn expanded_scales_len(&self) -> usize {
        self.scales.count
    }

    /// Stores a row in one lane of a tile. The columns that pad the last group stay zero.
    pub fn pack_row(&self, lane: usize, row: &Row, tile: &mut [u8]) {
        let (stored_scales, stored_codes) = tile.split_at_mut(self.scales.tile_bytes());
        self.scales.pack(lane, row, stored_scales);
        for (column, &code) in cast_slice_mut::<_, [u8; LANES]>(stored_codes).iter_mut().zip(&row.codes[..self.cols]) {
            column[lane] = code;
        }
    }

    /// Multiplies the consecutive tiles in `stored` by all rows of `x`. `out` is `[tile][row]`.
    pub fn multiply<S: Simd>(&self, simd: S, stored: &[u8], x: Lhs, scratch: &mut MatmulScratch, out: &mut [Lanes]) {
        for (tile, out) in stored.chunks(self.tile_bytes()).zip(out.chunks_mut(x.rows)) {
            if let [out] = out {
                *out = self.gemv(simd, tile, x.row(0, self.cols), &mut scratch.scales);
            } else {
                let weights = self.dequantize(simd, tile, scratch);
                gemm(simd, x, Rhs { data: weights, stride: 0, tiles: 1 }, self.cols, out, 1);
            }
        }
    }

    fn gemv<S: Simd>(&self, simd: S, tile: &[u8], x: &[f32], scale_scratch: &mut AlignedBuffer) -> Lanes {
        let (scales, groups) = self.open_tile(simd, tile, scale_scratch);
        vectorized!(simd, {
            let mut prefetcher = prefetcher_for(groups);
            let mut sum = simd.splat(0.0);
            for ((group, scale), x) in groups.iter().zip(scales).zip(x.chunks(GROUP)) {
                prefetcher.advance::<8>(simd);
                let scale = load_scale(simd, scale);
                for (column, &x) in group.iter().zip(x) {
                    sum = (simd.load_e4m3(column) * scale).mul_add(simd.splat(x), sum);
                }
            }
            sum.to_array()
        })
    }

    /// A tile's weights in f32, by column.
    fn dequantize<'a, S: Simd>(&self, simd: S, tile: &[u8], scratch: &'a mut MatmulScratch) -> &'a [Lanes] {
        let (scales, groups) = self.open_tile(simd, tile, &mut scratch.scales);
        let panel = scratch.tile.panel.take::<[Lanes; GROUP]>(groups.len());
        vectorized!(simd, {
            let mut prefetcher = prefetcher_for(groups);
            for ((group, scale), weights) in groups.iter().zip(scales).zip(&mut *panel) {
                prefetcher.advance::<8>(simd);
                let scale = load_scale(simd, scale);
                for (column, weight) in group.iter().zip(weights) {
                    *weight = (simd.load_e4m3(column) * scale).to_array();
                }
            }
        });
        panel.as_flattened()
    }

    /// Dequantises some groups of a tile for AMX. The call for its first groups fills `scales`, which the caller must
    /// keep for the rest.
    pub fn convert_for_amx<S: Simd>(
        &self,
        simd: S,
        tile: &[u8],
        groups: Range<usize>,
        scales: &mut [Lanes],
        mut writer: AmxWeightWriter,
    ) {
        let (stored_scales, stored_codes) = tile.split_at(self.scales.tile_bytes());
        if groups.start == 0 {
            self.scales.expand(simd, stored_scales, scales, &mut []);
        }
        let code_groups = &cast_slice::<_, CodeGroup>(stored_codes)[groups.clone()];
        vectorized!(simd, {
            for (index, (group, scale)) in code_groups.iter().zip(&scales[groups]).enumerate() {
                let scale = load_scale(simd, scale);
                for (pair, [first, second]) in (GROUP / 2 * index..).zip(group.as_chunks().0) {
                    writer.write_pair(simd, pair, simd.load_e4m3(first) * scale, simd.load_e4m3(second) * scale);
                }
            }
        })
    }

    /// Dequantises the row in one lane of a tile.
    pub fn decode_row<S: Simd>(&self, simd: S, tile: &[u8], lane: usize, scratch: &mut MatmulScratch, out: &mut [f32]) {
        for (out, column) in out.iter_mut().zip(self.dequantize(simd, tile, scratch)) {
            *out = column[lane];
        }
    }

    /// A tile's expanded scales, and its codes.
    fn open_tile<'a, S: Simd>(
        &self,
        simd: S,
        tile: &'a [u8],
        scratch: &'a mut AlignedBuffer,
    ) -> (&'a [Lanes], &'a [CodeGroup]) {
        let (stored_scales, stored_codes) = tile.split_at(self.scales.tile_bytes());
        let scales = scratch.take(self.scales.count);
        self.scales.expand(simd, stored_scales, scales, &mut []);
        (scales, cast_slice(stored_codes))
    }
}

/// The factor that turns a group's loaded codes into its weights.
#[inline(always)]
fn load_scale<S: Simd>(simd: S, scale: &Lanes) -> S::F {
    simd.load(scale) * simd.splat(LEVEL_FACTOR)
}

/// Keeps ahead of a kernel that reads a group in each iteration.
#[inline(always)]
fn prefetcher_for(groups: &[CodeGroup]) -> Prefetcher {
    Prefetcher { next: groups.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES), pace: size_of::<CodeGroup>() }
}
