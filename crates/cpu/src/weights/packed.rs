//! A matrix repacked without loss into tiles, and the choice of the kernel that multiplies it.

use super::amx_gemm::{self, AmxGemm};
use super::arena::{Arena, ArenaOffset};
use super::float_tiles::FloatTiles;
use super::operands::{MatmulInput, MatmulScratch};
use super::outliers::Outliers;
use super::q8::GROUP;
use super::quantized_tiles::QuantizedTiles;
use crate::simd::{LANES, Lanes, Simd, amx::Amx};
use lowbeam_codec::{Codec, OpenMatrix, Row};
use lowbeam_plan::Result;
use rayon::prelude::*;
use std::ops::Range;

/// The source file's pages are released each time that a thread has repacked about this many bytes.
const RELEASE_BYTES: usize = 4 << 20;
/// More threads than this do not make the batches between two releases any larger.
const MAX_RELEASE_THREADS: usize = 8;

/// A matrix of `rows` outputs by `cols` inputs, whose tiles lie in an [`Arena`]. The last tile is padded to 16 rows.
pub struct PackedMatrix {
    pub rows: usize,
    pub cols: usize,
    pub tile_bytes: usize,
    offset: ArenaOffset,
    format: TileFormat,
    amx: Option<Amx>,
}

enum TileFormat {
    Float(FloatTiles),
    Quantized(QuantizedTiles),
}

impl PackedMatrix {
    pub(super) fn from_floats(arena: &mut Arena, matrix: &OpenMatrix, codec: Codec) -> Result<Self> {
        let rows = matrix.rows();
        let cols = matrix.cols();
        let format = FloatTiles::new(codec);
        let tile_bytes = format.tile_bytes(cols);
        let pack_tile = |_: &mut Row, rows, tile: &mut [u8]| format.pack_tile(matrix, rows, tile);
        let (offset, _) = repack(arena, rows, tile_bytes, Some(matrix), pack_tile)?;
        Ok(Self { rows, cols, tile_bytes, offset, format: TileFormat::Float(format), amx: arena.extensions.amx })
    }

    /// Packs the rows that `unpack_row` gives. The pages of `source`, if it has the same rows, are released on the way.
    pub(super) fn from_quantized(
        arena: &mut Arena,
        mut format: QuantizedTiles,
        rows: usize,
        source: Option<&OpenMatrix>,
        unpack_row: impl Fn(usize, &mut Row) + Sync,
    ) -> Result<Self> {
        let cols = format.cols;
        let tile_bytes = format.tile_bytes;
        let pack_tile = |scratch: &mut Row, rows, tile: &mut [u8]| format.pack_tile(rows, &unpack_row, scratch, tile);
        let (offset, outliers_by_tile) = repack(arena, rows, tile_bytes, source, pack_tile)?;
        format.outliers = Outliers::new(&outliers_by_tile);
        format.avx_vnni = arena.extensions.avx_vnni;
        Ok(Self { rows, cols, tile_bytes, offset, format: TileFormat::Quantized(format), amx: arena.extensions.amx })
    }

    pub fn tile_count(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    /// How many of its tiles make one task, for `rows` rows of activations.
    pub fn tiles_per_task(&self, arena: &Arena, rows: usize, threads: usize) -> usize {
        arena.tiles_per_task(self.tile_count(), self.tile_bytes, rows, threads)
    }

    /// Makes it take activations at about 15 bits instead of 8, for twice the arithmetic.
    pub(super) fn refine_activations(&mut self) {
        if let TileFormat::Quantized(format) = &mut self.format {
            format.refined = true;
        }
    }

    /// Whether activations that were quantised for `other`, which has as many columns, serve this matrix too.
    pub fn shares_activations_with(&self, other: &Self) -> bool {
        match (self.quantized(), other.quantized()) {
            (Some(format), Some(other)) => format.shares_activations_with(other),
            _ => false,
        }
    }

    /// Its format, unless it has float weights.
    pub(super) fn quantized(&self) -> Option<&QuantizedTiles> {
        match &self.format {
            TileFormat::Float(_) => None,
            TileFormat::Quantized(format) => Some(format),
        }
    }

    /// The factor that each activation must be multiplied by, if there are any.
    pub(super) fn col_factors(&self) -> Option<&[f32]> {
        self.quantized()?.col_factors.as_deref()
    }

    pub(super) fn has_outliers(&self) -> bool {
        self.outliers().is_some()
    }

    fn outliers(&self) -> Option<&Outliers> {
        self.quantized()?.outliers.as_ref()
    }

    /// The AMX kernel, if that is what multiplies so many rows of activations.
    pub(super) fn amx_gemm(&self, rows: usize) -> Option<AmxGemm> {
        let amx = self.amx.filter(|_| rows >= amx_gemm::MIN_ROWS)?;
        let coarse = AmxGemm { amx, groups: self.cols.div_ceil(GROUP), activation_planes: 1, weight_planes: 1 };
        Some(match &self.format {
            TileFormat::Quantized(format) if !format.refined => coarse,
            // One plane holds bf16 weights exactly.
            TileFormat::Float(FloatTiles::Bf16) => AmxGemm { activation_planes: 2, ..coarse },
            _ => AmxGemm { activation_planes: 2, weight_planes: 2, ..coarse },
        })
    }

    /// Multiplies some of its tiles by all rows of `x`. `out` is `[tile][row]`.
    pub fn multiply<S: Simd>(
        &self,
        simd: S,
        arena: &Arena,
        tiles: Range<usize>,
        x: MatmulInput,
        scratch: &mut MatmulScratch,
        out: &mut [Lanes],
    ) {
        let stored = self.stored_tiles(arena, tiles.clone());
        if let Some(amx_gemm) = self.amx_gemm(x.floats.rows) {
            self.multiply_on_amx(simd, amx_gemm, stored, x, scratch, out);
            if let Some(outliers) = self.outliers() {
                outliers.add_to(simd, tiles, x.floats, out);
            }
            return;
        }
        match &self.format {
            TileFormat::Float(format) => format.multiply(simd, stored, self.cols, x.floats, out),
            TileFormat::Quantized(format) => format.multiply(simd, stored, tiles, x, scratch, out),
        }
    }

    fn multiply_on_amx<S: Simd>(
        &self,
        simd: S,
        amx_gemm: AmxGemm,
        stored: &[u8],
        x: MatmulInput,
        scratch: &mut MatmulScratch,
        out: &mut [Lanes],
    ) {
        let MatmulScratch { scales, panel, partial_sums, amx_weights } = scratch;
        // The tiles are converted a few groups at a time, in turns, so each keeps its expanded scales.
        let scales_per_tile = self.quantized().map_or(0, QuantizedTiles::expanded_scales_len);
        let scales = scales.take::<Lanes>(scales_per_tile * (stored.len() / self.tile_bytes));
        amx_gemm.multiply(simd, x, amx_weights, partial_sums, out, |tile, groups, writer| {
            let stored = &stored[tile * self.tile_bytes..][..self.tile_bytes];
            match &self.format {
                TileFormat::Float(format) => format.convert_for_amx(simd, stored, groups, writer),
                TileFormat::Quantized(format) => {
                    let scales = &mut scales[tile * scales_per_tile..][..scales_per_tile];
                    format.convert_for_amx(simd, stored, groups, scales, panel, writer)
                }
            }
        })
    }

    /// Dequantises one row, so that a tied embedding needs no second copy of the matrix.
    pub(super) fn decode_row<S: Simd>(
        &self,
        simd: S,
        arena: &Arena,
        row: usize,
        scratch: &mut MatmulScratch,
        out: &mut [f32],
    ) {
        let tile = row / LANES;
        let stored = self.stored_tiles(arena, tile..tile + 1);
        match &self.format {
            TileFormat::Float(format) => format.decode_row(stored, row % LANES, out),
            TileFormat::Quantized(format) => format.decode_row(simd, stored, row, scratch, out),
        }
    }

    fn stored_tiles<'a>(&self, arena: &'a Arena, tiles: Range<usize>) -> &'a [u8] {
        arena.get(self.offset, tiles.start * self.tile_bytes..tiles.end * self.tile_bytes)
    }
}

/// Allocates a matrix's tiles, and calls `pack_tile(scratch, rows, tile)` for each, in parallel. Returns what those
/// calls return. It goes in batches, after each of which it releases the source's pages.
fn repack<T: Send>(
    arena: &mut Arena,
    rows: usize,
    tile_bytes: usize,
    source: Option<&OpenMatrix>,
    pack_tile: impl Fn(&mut Row, Range<usize>, &mut [u8]) -> T + Sync,
) -> Result<(ArenaOffset, Vec<T>)> {
    let (offset, memory) = arena.allocate(rows.div_ceil(LANES) * tile_bytes)?;
    let batch_tiles = RELEASE_BYTES.div_ceil(tile_bytes) * rayon::current_num_threads().min(MAX_RELEASE_THREADS);
    let rows_of = |first_tile: usize, count: usize| LANES * first_tile..rows.min(LANES * (first_tile + count));
    let mut results = Vec::new();
    for (batch, memory) in memory.chunks_mut(batch_tiles * tile_bytes).enumerate() {
        let first_tile = batch * batch_tiles;
        let tiles = memory.par_chunks_mut(tile_bytes).enumerate();
        results.par_extend(
            tiles.map_init(Row::default, |scratch, (i, tile)| pack_tile(scratch, rows_of(first_tile + i, 1), tile)),
        );
        if let Some(source) = source {
            source.release_rows(rows_of(first_tile, batch_tiles));
        }
    }
    Ok((offset, results))
}
