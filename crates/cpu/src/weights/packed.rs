//! A matrix repacked without loss into tiles, and the choice of the kernel that multiplies it.

use super::amx_gemm::{self, AmxGemm};
use super::arena::{Arena, ArenaOffset};
use super::float_tiles::FloatTiles;
use super::fp8_tiles::Fp8Tiles;
use super::operands::{MatmulInput, MatmulScratch};
use super::outliers::{Outlier, Outliers};
use super::q8::GROUP;
use super::quantized_tiles::QuantizedTiles;
use super::row_factors::RowFactors;
use crate::simd::{LANES, Lanes, Simd, amx::Amx};
use lowbeam_codec::{Codec, Levels, OpenMatrix, Row, Scheme};
use lowbeam_plan::{Error, Remedy, Result};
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
    row_factors: Option<RowFactors>,
    amx: Option<Amx>,
}

enum TileFormat {
    Float(FloatTiles),
    Fp8(Fp8Tiles),
    Quantized(Box<QuantizedTiles>),
}

/// What the packing of a plane depends on beside its rows.
pub(super) struct PlaneShape {
    pub scheme: Scheme,
    pub rows: usize,
    pub cols: usize,
    pub col_factors: Option<Vec<f32>>,
}

impl PackedMatrix {
    pub(super) fn from_floats(arena: &mut Arena, matrix: &OpenMatrix, codec: Codec) -> Result<Self> {
        let rows = matrix.rows();
        let cols = matrix.cols();
        let format = FloatTiles::new(codec);
        let tile_bytes = format.tile_bytes(cols);
        let pack_tile = |_: &mut Row, rows, tile: &mut [u8]| format.pack_tile(matrix, rows, tile);
        let (offset, _) = repack(arena, rows, tile_bytes, Some(matrix), pack_tile)?;
        let format = TileFormat::Float(format);
        Ok(Self { rows, cols, tile_bytes, offset, format, row_factors: None, amx: arena.extensions.amx })
    }

    /// Packs the rows that `unpack_row` gives. The pages of `source`, if it has the same rows, are released on the way.
    pub(super) fn from_quantized(
        arena: &mut Arena,
        PlaneShape { scheme, rows, cols, col_factors }: PlaneShape,
        source: Option<&OpenMatrix>,
        unpack_row: impl Fn(usize, &mut Row) + Sync,
    ) -> Result<Self> {
        let unsupported = || {
            Error::new(format!("the CPU has no kernel for rows of {cols} weights that are quantised as {scheme:?}"))
                .with_remedies(&[Remedy::Advice("use another quantisation type")])
        };
        let format = match scheme.levels {
            Levels::E4m3 if col_factors.is_some() => None,
            Levels::E4m3 => Fp8Tiles::new(scheme, cols).map(TileFormat::Fp8),
            _ => QuantizedTiles::new(scheme, cols, col_factors, arena.extensions)
                .map(Box::new)
                .map(TileFormat::Quantized),
        };
        let mut format = format.ok_or_else(unsupported)?;
        let tile_bytes = format.tile_bytes(cols);

        let pack_tile = |unpacked: &mut Row, rows: Range<usize>, tile: &mut [u8]| {
            let mut factors = [1.0; LANES];
            let mut numbered_outliers = Vec::new();
            for (lane, row) in rows.enumerate() {
                unpack_row(row, unpacked);
                format.pack_row(lane, unpacked, tile);
                factors[lane..].fill(unpacked.factor);
                for (number, &(column, amount)) in unpacked.outliers.iter().enumerate() {
                    numbered_outliers.push((number, Outlier { column, amount, lane: lane as u8 }));
                }
            }
            (factors, Outliers::interleave(numbered_outliers))
        };
        let (offset, extras) = repack(arena, rows, tile_bytes, source, pack_tile)?;
        let (factors_by_tile, outliers_by_tile): (Vec<_>, Vec<_>) = extras.into_iter().unzip();
        let row_factors = RowFactors::new(factors_by_tile);
        match (&mut format, Outliers::new(&outliers_by_tile)) {
            (_, None) => {}
            // The row factors are applied last, and must not multiply outliers.
            (TileFormat::Quantized(format), outliers) if row_factors.is_none() => format.outliers = outliers,
            _ => return Err(unsupported()),
        }
        Ok(Self { rows, cols, tile_bytes, offset, format, row_factors, amx: arena.extensions.amx })
    }

    /// The bytes of its tiles and its row factors.
    #[cfg(test)]
    pub(super) fn bytes(&self) -> usize {
        self.tile_count() * self.tile_bytes + self.row_factors.as_ref().map_or(0, RowFactors::bytes)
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

    /// Its format, unless it takes its activations as floats.
    pub(super) fn quantized(&self) -> Option<&QuantizedTiles> {
        match &self.format {
            TileFormat::Float(_) | TileFormat::Fp8(_) => None,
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
                outliers.add_to(simd, tiles.clone(), x.floats, out);
            }
        } else {
            match &self.format {
                TileFormat::Float(format) => format.multiply(simd, stored, self.cols, x.floats, out),
                TileFormat::Fp8(format) => format.multiply(simd, stored, x.floats, scratch, out),
                TileFormat::Quantized(format) => format.multiply(simd, stored, tiles.clone(), x, scratch, out),
            }
        }
        if let Some(factors) = &self.row_factors {
            factors.apply(simd, tiles, out);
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
        let MatmulScratch { scales, tile: tile_scratch, partial_sums, amx_weights } = scratch;
        // The tiles are converted a few groups at a time, in turns, so each keeps its expanded scales.
        let scales_per_tile = match &self.format {
            TileFormat::Float(_) => 0,
            TileFormat::Fp8(format) => format.expanded_scales_len(),
            TileFormat::Quantized(format) => format.expanded_scales_len(),
        };
        let scales = scales.take::<Lanes>(scales_per_tile * (stored.len() / self.tile_bytes));
        amx_gemm.multiply(simd, x, amx_weights, partial_sums, out, |tile, groups, writer| {
            let stored = &stored[tile * self.tile_bytes..][..self.tile_bytes];
            let scales = &mut scales[tile * scales_per_tile..][..scales_per_tile];
            match &self.format {
                TileFormat::Float(format) => format.convert_for_amx(simd, stored, groups, writer),
                TileFormat::Fp8(format) => format.convert_for_amx(simd, stored, groups, scales, writer),
                TileFormat::Quantized(format) => {
                    format.convert_for_amx(simd, stored, groups, scales, tile_scratch, writer)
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
            TileFormat::Fp8(format) => format.decode_row(simd, stored, row % LANES, scratch, out),
            TileFormat::Quantized(format) => format.decode_row(simd, stored, row, scratch, out),
        }
        if let Some(factors) = &self.row_factors {
            let factor = factors.of_tile(tile)[row % LANES];
            for weight in out {
                *weight *= factor;
            }
        }
    }

    fn stored_tiles<'a>(&self, arena: &'a Arena, tiles: Range<usize>) -> &'a [u8] {
        arena.get(self.offset, tiles.start * self.tile_bytes..tiles.end * self.tile_bytes)
    }
}

impl TileFormat {
    fn tile_bytes(&self, cols: usize) -> usize {
        match self {
            Self::Float(format) => format.tile_bytes(cols),
            Self::Fp8(format) => format.tile_bytes(),
            Self::Quantized(format) => format.tile_bytes,
        }
    }

    fn pack_row(&self, lane: usize, row: &Row, tile: &mut [u8]) {
        match self {
            Self::Float(_) => unreachable!("floats are not unpacked to rows"),
            Self::Fp8(format) => format.pack_row(lane, row, tile),
            Self::Quantized(format) => format.pack_row(lane, row, tile),
        }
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
