//! Tiles of quantised weights, each of which is its scales and then its codes.
//!
//! Three kernels multiply them, and all give the same bits: a GEMV on the stored codes, a GEMM on an unpacked panel,
//! and a special GEMV for binary and ternary weights. A tile of a grid has indices in place of codes, and is decoded
//! before the first two. One of a trellis has symbols, which are decoded to a panel for any number of rows.

use super::amx_gemm::AmxWeightWriter;
use super::codes::CodeLayout;
use super::grid::GridLayout;
use super::int_kernels::{self, Panel};
use super::low_bit::{LowBitGemv, LowBitKind, TileOutliers};
use super::operands::{MatmulInput, MatmulScratch, TileScratch};
use super::outliers::Outliers;
use super::q8::{GROUP, GROUP_QUADS, Q8Block};
use super::scales::{ScaleLayout, ScaledCodes};
use super::trellis::TrellisLayout;
use crate::isa::{MatmulExtensions, with_integer_simd};
use crate::math::mul_assign;
use crate::memory::AlignedBuffer;
use crate::prefetch::Prefetcher;
use crate::simd::{AvxVnni, LANES, Lanes, Quads, Simd, vectorized};
use bytemuck::{cast_slice, cast_slice_mut};
use lowbeam_codec::{Row, Scales, Scheme};
use std::ops::Range;

/// From this many rows of activations, unpacking a tile into a panel once is cheaper than decoding it for each row.
const MIN_GEMM_ROWS: usize = 3;

/// The layout of a quantised matrix's tiles, and what it keeps outside them.
pub struct QuantizedTiles {
    pub cols: usize,
    pub tile_bytes: usize,
    /// With a grid or a trellis, this is the layout of the codes that it decodes to.
    codes: CodeLayout,
    grid: Option<GridLayout>,
    trellis: Option<TrellisLayout>,
    scales: ScaleLayout,
    low_bit: Option<LowBitGemv>,
    /// A factor for each column, which is folded into the activations before they are quantised.
    pub col_factors: Option<Vec<f32>>,
    pub outliers: Option<Outliers>,
    /// Whether each row of activations becomes two rows of blocks: its quantisation, and that of the remaining error.
    pub refined: bool,
    /// If there is this token, it quantises the activations and multiplies them, in place of the caller's.
    pub avx_vnni: Option<AvxVnni>,
}

/// A tile whose scales have been expanded to f32, and whose grid has been decoded if it has one.
struct OpenTile<'a> {
    scales: &'a [Lanes],
    /// This is empty for a symmetric quantisation.
    minima: &'a [Lanes],
    /// These are the stored codes, or those that a grid has been decoded to.
    codes: &'a [Quads],
    /// Carries on where the expansion of the scales stopped prefetching, with a pace for each group of codes.
    prefetcher: Prefetcher,
}

impl QuantizedTiles {
    /// Lays out rows of `cols` weights. There is no layout for a scheme that the kernels cannot read exactly.
    pub fn new(
        scheme: Scheme,
        cols: usize,
        col_factors: Option<Vec<f32>>,
        extensions: MatmulExtensions,
    ) -> Option<Self> {
        let mut grid = None;
        if scheme.grid.is_some() {
            grid = Some(GridLayout::new(scheme, cols, extensions.vbmi)?);
        }
        let mut trellis = None;
        if let Some(code) = scheme.trellis {
            trellis = Some(TrellisLayout::new(code, cols).filter(|_| scheme.scales == Scales::Row)?);
        }
        let (codes, group_bytes) = match (&grid, trellis) {
            (Some(grid), _) => (CodeLayout::new(grid.decoded_scheme)?, grid.group_bytes()),
            (_, Some(trellis)) => (trellis.code_layout(), trellis.group_bytes()),
            _ => (CodeLayout::new(scheme)?, usize::from(scheme.bits) * size_of::<Quads>()),
        };
        let scaled_codes =
            ScaledCodes { cols_per_scale: codes.cols_per_scale(), group_bytes, centring: codes.centring };
        let mut scales = ScaleLayout::new(scheme.scales, cols, scaled_codes)?;
        let tile_bytes = scales.tile_bytes() + cols.div_ceil(GROUP) * group_bytes;
        if grid.is_some() {
            // The decoder reads the whole tile while half of it is prefetched, and must not catch up.
            scales.prefetch_distance += tile_bytes / 2;
        }
        let low_bit = LowBitGemv::new(scheme, cols, scales.tile_bytes()).filter(|_| grid.is_none());
        Some(Self {
            cols,
            tile_bytes,
            codes,
            grid,
            trellis,
            scales,
            low_bit,
            col_factors,
            outliers: None,
            refined: false,
            avx_vnni: extensions.avx_vnni,
        })
    }

    /// Stores a row's scales and codes in one lane of a tile.
    pub fn pack_row(&self, lane: usize, row: &Row, tile: &mut [u8]) {
        let (stored_scales, stored_codes) = tile.split_at_mut(self.scales.tile_bytes());
        self.scales.pack(lane, row, stored_scales);
        match (&self.grid, self.trellis) {
            (Some(grid), _) => grid.pack(lane, row, cast_slice_mut(stored_codes)),
            (_, Some(trellis)) => trellis.pack(lane, row, cast_slice_mut(stored_codes)),
            _ => self.codes.pack(lane, &row.codes, cast_slice_mut(stored_codes)),
        }
    }

    /// The rows of blocks that so many rows of activations become.
    fn block_rows(&self, rows: usize) -> usize {
        if self.refined { 2 * rows } else { rows }
    }

    /// The blocks that one row of activations becomes.
    pub fn blocks_per_row(&self) -> usize {
        self.block_rows(1) * self.cols.div_ceil(GROUP)
    }

    /// The vectors that a tile's scales and minima expand to.
    pub fn expanded_scales_len(&self) -> usize {
        self.scales.expanded_len()
    }

    /// The kernel for binary or ternary weights, if that is what multiplies so many rows of activations.
    fn low_bit_gemv(&self, rows: usize) -> Option<LowBitGemv> {
        self.low_bit.filter(|_| self.block_rows(rows) < MIN_GEMM_ROWS)
    }

    /// Whether so many rows of activations need sign tables beside their blocks.
    pub fn needs_sign_tables(&self, rows: usize) -> bool {
        self.low_bit_gemv(rows).is_some_and(|gemv| gemv.kind == LowBitKind::Binary)
    }

    /// Whether both take their activations in the same form.
    pub fn shares_activations_with(&self, other: &Self) -> bool {
        let is_plain = |format: &Self| format.col_factors.is_none() && !format.refined;
        is_plain(self)
            && is_plain(other)
            && self.codes.activation_format == other.codes.activation_format
            && self.needs_sign_tables(1) == other.needs_sign_tables(1)
    }

    /// Quantises one row of activations.
    pub fn quantize<S: Simd>(&self, simd: S, x: &[f32], blocks: &mut [Q8Block]) {
        let (blocks, residuals) = blocks.split_at_mut(x.len().div_ceil(GROUP));
        let format = self.codes.activation_format;
        let factors = self.col_factors.as_deref();
        with_integer_simd!(self.avx_vnni, simd => format.quantize(simd, x, factors, blocks, residuals));
    }

    /// Multiplies the consecutive `tiles`, whose bytes are `stored`, by all rows of `x`. `out` is `[tile][row]`.
    pub fn multiply<S: Simd>(
        &self,
        simd: S,
        stored: &[u8],
        tiles: Range<usize>,
        x: MatmulInput,
        scratch: &mut MatmulScratch,
        out: &mut [Lanes],
    ) {
        let MatmulScratch { scales, tile: tile_scratch, partial_sums, .. } = scratch;
        let rows = x.floats.rows;
        let results = if self.refined { partial_sums.take(2 * out.len()) } else { &mut *out };
        let mut pending_outliers = self.outliers.as_ref();
        if let Some(gemv) = self.low_bit_gemv(rows) {
            // This kernel can add the outliers itself, unless it sees each row twice.
            let fused_outliers = pending_outliers.take_if(|_| !self.refined);
            let fused_outliers = fused_outliers.map(|all| TileOutliers { all, first_tile: tiles.start });
            with_integer_simd!(self.avx_vnni, simd => gemv.multiply(simd, stored, fused_outliers, x, results));
        } else {
            for (tile, results) in stored.chunks(self.tile_bytes).zip(results.chunks_mut(self.block_rows(rows))) {
                with_integer_simd!(self.avx_vnni, simd => {
                    self.multiply_tile(simd, tile, x.blocks, scales, tile_scratch, results)
                });
            }
        }
        if self.refined {
            for ([coarse, residual], out) in partial_sums.take::<[Lanes; 2]>(out.len()).iter().zip(&mut *out) {
                *out = std::array::from_fn(|lane| coarse[lane] + residual[lane]);
            }
        }
        if let Some(outliers) = pending_outliers {
            outliers.add_to(simd, tiles, x.floats, out);
        }
    }

    /// Multiplies one tile by each row of blocks.
    fn multiply_tile<S: Simd>(
        &self,
        simd: S,
        stored: &[u8],
        x: &[Q8Block],
        scale_scratch: &mut AlignedBuffer,
        TileScratch { grid_codes, panel }: &mut TileScratch,
        out: &mut [Lanes],
    ) {
        let layout = &self.codes;
        let tile = self.open_tile(simd, stored, scale_scratch, grid_codes);
        let rows = out.len();
        let groups = x.len() / rows;
        if let (Some(trellis), [out]) = (self.trellis, &mut *out) {
            *out =
                trellis.gemv(simd, tile.codes, tile.prefetcher, &tile.scales[0], x, panel.take(groups * GROUP_QUADS));
        } else if rows < MIN_GEMM_ROWS && self.trellis.is_none() {
            // Each row prefetches its share of the stream.
            let pace = tile.prefetcher.pace.div_ceil(rows);
            for (row, (out, x)) in out.iter_mut().zip(x.chunks(groups)).enumerate() {
                let prefetcher = Prefetcher { next: tile.prefetcher.next.wrapping_add(row * groups * pace), pace };
                *out = int_kernels::gemv(simd, layout, tile.codes, prefetcher, tile.scales, x);
            }
        } else {
            let codes = panel.take(groups * layout.panel_vectors::<S>());
            self.unpack_tile(simd, tile.codes, codes);
            vectorized!(simd, simd.reorder_panel(codes));
            int_kernels::gemm(simd, layout, Panel { codes, scales: tile.scales }, stored, x, out);
        }
        if !tile.minima.is_empty() {
            int_kernels::add_minima(simd, layout, tile.minima, x, out);
        }
    }

    /// Dequantises some groups of a tile for AMX. The call for its first groups fills `expanded_scales`, which the
    /// caller must keep for the rest.
    pub fn convert_for_amx<S: Simd>(
        &self,
        simd: S,
        tile: &[u8],
        groups: Range<usize>,
        expanded_scales: &mut [Lanes],
        TileScratch { grid_codes, panel }: &mut TileScratch,
        writer: AmxWeightWriter,
    ) {
        let layout = &self.codes;
        let (stored_scales, stored_codes) = tile.split_at(self.scales.tile_bytes());
        let (scales, minima) = expanded_scales.split_at_mut(self.scales.count);
        if groups.start == 0 {
            self.scales.expand(simd, stored_scales, scales, minima);
        }
        let group_bytes = stored_codes.len() / self.cols.div_ceil(GROUP);
        let mut codes: &[Quads] = cast_slice(&stored_codes[groups.start * group_bytes..groups.end * group_bytes]);
        // The next call for this tile reads as many bytes, right after these.
        Prefetcher { next: codes.as_ptr_range().end.cast(), pace: size_of_val(codes) }.advance_any_pace(simd);
        if let Some(grid) = &self.grid {
            // A sweep is a whole number of the grid's blocks.
            let mut idle = Prefetcher { next: codes.as_ptr().cast(), pace: 0 };
            codes = grid.decode(simd, codes, &mut idle, grid_codes);
        }

        let panel = panel.take(groups.len() * layout.panel_vectors::<S>());
        match self.trellis {
            // Its first windows reach back into the groups before these.
            Some(trellis) => trellis.unpack(simd, cast_slice(stored_codes), groups.clone(), panel),
            None => layout.unpack(simd, codes, panel),
        }
        let first_scale = groups.start * GROUP / layout.cols_per_scale();
        let minima = minima.get(first_scale..).unwrap_or_default();
        layout.dequantize_panel(simd, panel, &scales[first_scale..], minima, writer);
    }

    /// Dequantises one row of the matrix, whose tile is `stored`.
    pub fn decode_row<S: Simd>(
        &self,
        simd: S,
        stored: &[u8],
        row: usize,
        scratch: &mut MatmulScratch,
        out: &mut [f32],
    ) {
        let layout = &self.codes;
        let lane = row % LANES;
        let tile = self.open_tile(simd, stored, &mut scratch.scales, &mut scratch.tile.grid_codes);
        let panel = scratch.tile.panel.take(self.cols.div_ceil(GROUP) * layout.panel_vectors::<S>());
        self.unpack_tile(simd, tile.codes, panel);
        for (index, out) in out.chunks_mut(layout.cols_per_scale()).enumerate() {
            let scale = tile.scales[index][lane];
            let minimum = tile.minima.get(index).map_or(0.0, |minima| minima[lane]);
            for (column, out) in (index * layout.cols_per_scale()..).zip(out) {
                *out = layout.level::<S>(panel, lane, column) * scale + minimum;
            }
        }
        if let Some(factors) = &self.col_factors {
            mul_assign(out, factors);
        }
        if let Some(outliers) = &self.outliers {
            for outlier in outliers.in_tile(row / LANES) {
                if usize::from(outlier.lane) == lane {
                    out[outlier.column as usize] += outlier.amount;
                }
            }
        }
    }

    /// Unpacks the codes of an open tile into a panel.
    fn unpack_tile<S: Simd>(&self, simd: S, codes: &[Quads], panel: &mut [Quads]) {
        match self.trellis {
            Some(trellis) => trellis.unpack(simd, codes, 0..self.cols / GROUP, panel),
            None => self.codes.unpack(simd, codes, panel),
        }
    }

    fn open_tile<'a, S: Simd>(
        &self,
        simd: S,
        stored: &'a [u8],
        scale_scratch: &'a mut AlignedBuffer,
        grid_scratch: &'a mut AlignedBuffer,
    ) -> OpenTile<'a> {
        let (stored_scales, codes) = stored.split_at(self.scales.tile_bytes());
        let (scales, minima) = scale_scratch.take(self.scales.expanded_len()).split_at_mut(self.scales.count);
        let next = self.scales.expand(simd, stored_scales, scales, minima);
        // What remains of this tile's share of the stream is spread evenly over its groups.
        let remaining_bytes =
            (stored.as_ptr_range().end.addr() + self.scales.prefetch_distance).saturating_sub(next.addr());
        let pace = remaining_bytes.div_ceil(self.cols.div_ceil(GROUP));
        let mut prefetcher = Prefetcher { next, pace };
        let mut codes = cast_slice(codes);
        if let Some(grid) = &self.grid {
            // Decoding takes about half of a GEMV's time.
            let pace_after_decoding = pace / 2;
            prefetcher.pace -= pace_after_decoding;
            codes = grid.decode(simd, codes, &mut prefetcher, grid_scratch);
            prefetcher.pace = pace_after_decoding;
        }
        OpenTile { scales, minima, codes, prefetcher }
    }
}
