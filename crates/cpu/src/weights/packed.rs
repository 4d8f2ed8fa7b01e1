//! A matrix repacked into tiles, and the choice of the kernel that multiplies it. Only `Int16` changes the weights.

use super::amx_gemm::{self, AmxGemm};
use super::arena::{Arena, ArenaOffset};
use super::expert_cache::Slot;
use super::file_tiles::{FileMatrix, RepackScratch};
use super::float_tiles::FloatTiles;
use super::fp8_tiles::Fp8Tiles;
use super::int16_tiles::Int16Tiles;
use super::operands::{MatmulInput, MatmulScratch};
use super::outliers::{Outlier, Outliers};
use super::q8::GROUP;
use super::quantized_tiles::QuantizedTiles;
use super::row_factors::{RowFactors, TileFactors};
use crate::isa::MatmulExtensions;
use crate::memory::CACHE_LINE_BYTES;
use crate::simd::{LANES, Lanes, Simd, amx::Amx};
use bytemuck::{cast_slice, cast_slice_mut};
use lowbeam_codec::{Codec, Form, Levels, Matrix, OpenMatrix, Row, Scheme};
use lowbeam_plan::{Error, Remedy, Result};
use rayon::prelude::*;
use std::ops::Range;

/// The source file's pages are released each time that a thread has repacked about this many bytes.
const RELEASE_BYTES: usize = 4 << 20;
/// More threads than this do not make the batches between two releases any larger.
const MAX_RELEASE_THREADS: usize = 8;

/// A matrix of `rows` outputs by `cols` inputs, in tiles. The last tile is padded to 16 rows.
pub struct PackedMatrix {
    pub rows: usize,
    pub cols: usize,
    pub tile_bytes: usize,
    home: Home,
    format: TileFormat,
    row_factors: Option<RowFactors>,
    amx: Option<Amx>,
}

/// Where a matrix's weights are between matmuls.
enum Home {
    /// Its tiles lie in an [`Arena`].
    Arena(ArenaOffset),
    /// It stays in its mapped file, from which [tiles are repacked](super::file_tiles) as they are needed.
    File(Box<FileMatrix>),
}

/// Consecutive tiles that are ready for a kernel.
struct Tiles<'a> {
    stored: &'a [u8],
    /// Their numbers among the row factors and the outliers.
    numbers: Range<usize>,
    row_factors: Option<TileFactors<'a>>,
}

pub(super) enum TileFormat {
    Float(FloatTiles),
    Int16(Int16Tiles),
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
        let floats = FloatTiles::new(codec);
        let integers = arena.extensions.int16.then(|| Int16Tiles::new(cols));
        let format = integers.map_or(TileFormat::Float(floats), TileFormat::Int16);
        let tile_bytes = format.tile_bytes(cols);
        let pack_tile = |_: &mut Row, rows, tile: &mut [u8]| match integers {
            Some(integers) => integers.pack_tile(matrix, rows, tile),
            None => floats.pack_tile(matrix, rows, tile),
        };
        let (offset, _) = repack(arena, rows, tile_bytes, Some(matrix), pack_tile)?;
        Ok(Self {
            rows,
            cols,
            tile_bytes,
            home: Home::Arena(offset),
            format,
            row_factors: None,
            amx: arena.extensions.amx,
        })
    }

    /// Packs the rows that `unpack_row` gives. The pages of `source`, if it has the same rows, are released on the way.
    pub(super) fn from_quantized(
        arena: &mut Arena,
        PlaneShape { scheme, rows, cols, col_factors }: PlaneShape,
        source: Option<&OpenMatrix>,
        unpack_row: impl Fn(usize, &mut Row) + Sync,
    ) -> Result<Self> {
        let mut format = TileFormat::of_plane(scheme, cols, col_factors, arena.extensions)?;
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
            _ => return Err(unsupported(scheme, cols)),
        }
        Ok(Self { rows, cols, tile_bytes, home: Home::Arena(offset), format, row_factors, amx: arena.extensions.amx })
    }

    /// Leaves a matrix that [has plain rows](lowbeam_codec::Matrix::has_plain_rows) where it is, and reads none of it.
    pub(super) fn from_file(source: OpenMatrix, extensions: MatmulExtensions) -> Result<Self> {
        let rows = source.rows();
        let cols = source.cols();
        let format = match source.form() {
            Form::Float(codec) => TileFormat::Float(FloatTiles::new(codec)),
            Form::Plane(plane) => TileFormat::of_plane(plane.scheme(), cols, plane.col_factors(), extensions)?,
            Form::Sum(_) => return Err(Error::new("a sum of matrices cannot stay in its file")),
        };
        let tile_bytes = format.tile_bytes(cols);
        let home = Home::File(Box::new(FileMatrix::new(source)));
        Ok(Self { rows, cols, tile_bytes, home, format, row_factors: None, amx: extensions.amx })
    }

    /// The bytes that all tiles of a quantised matrix will take, if that shows before it is opened.
    pub fn tile_bytes_of(matrix: &Matrix, extensions: MatmulExtensions) -> Option<usize> {
        let scheme = matrix.codec().scheme().filter(|_| matrix.has_plain_rows())?;
        let format = TileFormat::of_plane(scheme, matrix.cols(), None, extensions).ok()?;
        Some(matrix.rows().div_ceil(LANES) * format.tile_bytes(matrix.cols()))
    }

    /// The matrix itself, if it stays in its file.
    pub(super) fn in_file(&self) -> Option<&OpenMatrix> {
        match &self.home {
            Home::Arena(_) => None,
            Home::File(file) => Some(&file.source),
        }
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
            _ => self.int16().is_some() && other.int16().is_some(),
        }
    }

    pub(super) fn int16(&self) -> Option<Int16Tiles> {
        if let TileFormat::Int16(format) = self.format { Some(format) } else { None }
    }

    /// Its format, if it takes its activations in 8 bits.
    pub(super) fn quantized(&self) -> Option<&QuantizedTiles> {
        match &self.format {
            TileFormat::Float(_) | TileFormat::Int16(_) | TileFormat::Fp8(_) => None,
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
        let amx = self.amx.filter(|_| rows >= amx_gemm::MIN_ROWS && self.int16().is_none())?;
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
        let rows = self.rows_of(&tiles);
        self.with_tiles(arena, rows, scratch, |tiles, scratch| self.multiply_tiles(simd, tiles, x, scratch, out));
    }

    /// The bytes that it takes in the expert cache, where all its tiles are followed by their row factors.
    pub(super) fn slot_bytes(&self) -> usize {
        (self.tile_count() * (self.tile_bytes + self.factor_bytes_in_slot())).next_multiple_of(CACHE_LINE_BYTES)
    }

    fn factor_bytes_in_slot(&self) -> usize {
        match &self.home {
            Home::Arena(_) => 0,
            Home::File(file) => file.factors_per_tile * size_of::<Lanes>(),
        }
    }

    /// Does as [`multiply`](Self::multiply) with the tiles in the matrix's slot of the expert cache. If that is not
    /// filled, it first repacks those tiles into it.
    ///
    /// # Safety
    /// If the slot is not filled, no other task may use these tiles of it.
    pub unsafe fn multiply_in_slot<S: Simd>(
        &self,
        simd: S,
        slot: &Slot,
        tiles: Range<usize>,
        x: MatmulInput,
        scratch: &mut MatmulScratch,
        out: &mut [Lanes],
    ) {
        let tiles_start = tiles.start * self.tile_bytes;
        let tiles_len = tiles.len() * self.tile_bytes;
        let factors_start = self.tile_count() * self.tile_bytes + tiles.start * self.factor_bytes_in_slot();
        let factors_len = tiles.len() * self.factor_bytes_in_slot();
        if let (Home::File(file), false) = (&self.home, slot.is_filled) {
            // SAFETY: the caller has these tiles to itself.
            let stored = unsafe { slot.memory.slice_mut(tiles_start, tiles_len) };
            // SAFETY: so it has their factors, which lie after all tiles.
            let factors = cast_slice_mut(unsafe { slot.memory.slice_mut(factors_start, factors_len) });
            let unpacked = &mut scratch.repack.get_or_insert_default().unpacked;
            file.repack(&self.format, self.rows_of(&tiles), unpacked, stored, factors);
        }
        // SAFETY: no task writes a filled slot, and no other task writes these tiles of one that is being filled.
        let stored = unsafe { slot.memory.slice(tiles_start, tiles_len) };
        // SAFETY: the same holds for their factors.
        let factors = cast_slice(unsafe { slot.memory.slice(factors_start, factors_len) });
        let tiles = Tiles { stored, numbers: 0..tiles.len(), row_factors: TileFactors::new(factors) };
        self.multiply_tiles(simd, tiles, x, scratch, out);
    }

    fn rows_of(&self, tiles: &Range<usize>) -> Range<usize> {
        LANES * tiles.start..self.rows.min(LANES * tiles.end)
    }

    fn multiply_tiles<S: Simd>(
        &self,
        simd: S,
        Tiles { stored, numbers: tiles, row_factors }: Tiles,
        x: MatmulInput,
        scratch: &mut MatmulScratch,
        out: &mut [Lanes],
    ) {
        if let Some(amx_gemm) = self.amx_gemm(x.floats.rows) {
            self.multiply_on_amx(simd, amx_gemm, stored, x, scratch, out);
            if let Some(outliers) = self.outliers() {
                outliers.add_to(simd, tiles.clone(), x.floats, out);
            }
        } else {
            match &self.format {
                TileFormat::Float(format) => format.multiply(simd, stored, self.cols, x.floats, out),
                TileFormat::Int16(format) => format.multiply(simd, stored, x.pairs, out),
                TileFormat::Fp8(format) => format.multiply(simd, stored, x.floats, scratch, out),
                TileFormat::Quantized(format) => format.multiply(simd, stored, tiles.clone(), x, scratch, out),
            }
        }
        if let Some(factors) = row_factors {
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
        let MatmulScratch { scales, tile: tile_scratch, partial_sums, amx_weights, .. } = scratch;
        // The tiles are converted a few groups at a time, in turns, so each keeps its expanded scales.
        let scales_per_tile = match &self.format {
            TileFormat::Float(_) | TileFormat::Int16(_) => 0,
            TileFormat::Fp8(format) => format.expanded_scales_len(),
            TileFormat::Quantized(format) => format.expanded_scales_len(),
        };
        let scales = scales.take::<Lanes>(scales_per_tile * (stored.len() / self.tile_bytes));
        amx_gemm.multiply(simd, x, amx_weights, partial_sums, out, |tile, groups, writer| {
            let stored = &stored[tile * self.tile_bytes..][..self.tile_bytes];
            let scales = &mut scales[tile * scales_per_tile..][..scales_per_tile];
            match &self.format {
                TileFormat::Float(format) => format.convert_for_amx(simd, stored, groups, writer),
                TileFormat::Int16(_) => unreachable!("these tiles never go to AMX"),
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
        let Some(source) = self.in_file() else {
            return self.with_tiles(arena, row..row + 1, scratch, |tile, scratch| {
                self.decode_lane(simd, tile, row % LANES, scratch, out)
            });
        };
        // The row is repacked by itself, and so gets the first lane.
        source.prefetch_row(row);
        self.with_tiles(arena, row..row + 1, scratch, |tile, scratch| self.decode_lane(simd, tile, 0, scratch, out));
        source.release_around(row..row + 1);
    }

    fn decode_lane<S: Simd>(&self, simd: S, tile: Tiles, lane: usize, scratch: &mut MatmulScratch, out: &mut [f32]) {
        let Tiles { stored, numbers, row_factors } = tile;
        match &self.format {
            TileFormat::Float(format) => format.decode_row(stored, lane, out),
            TileFormat::Int16(_) => unreachable!("a vision tower has no embedding table"),
            TileFormat::Fp8(format) => format.decode_row(simd, stored, lane, scratch, out),
            TileFormat::Quantized(format) => {
                format.decode_row(simd, stored, LANES * numbers.start + lane, scratch, out)
            }
        }
        if let Some(factors) = row_factors {
            let factor = factors.of_tile(numbers.start)[lane];
            for weight in out {
                *weight *= factor;
            }
        }
    }

    /// Calls `read` with the tiles that have some rows. From a file, just those rows are repacked.
    fn with_tiles(
        &self,
        arena: &Arena,
        rows: Range<usize>,
        scratch: &mut MatmulScratch,
        read: impl FnOnce(Tiles, &mut MatmulScratch),
    ) {
        match &self.home {
            Home::Arena(offset) => {
                let numbers = rows.start / LANES..rows.end.div_ceil(LANES);
                let stored = arena.get(*offset, numbers.start * self.tile_bytes..numbers.end * self.tile_bytes);
                read(
                    Tiles { stored, numbers, row_factors: self.row_factors.as_ref().map(RowFactors::by_tile) },
                    scratch,
                );
            }
            Home::File(file) => {
                let count = rows.len().div_ceil(LANES);
                let mut repack_scratch = scratch.repack.take().unwrap_or_default();
                let RepackScratch { unpacked, tiles, factors } = &mut *repack_scratch;
                let stored = tiles.take(count * self.tile_bytes);
                let factors = factors.take(count * file.factors_per_tile);
                file.repack(&self.format, rows, unpacked, stored, factors);
                read(Tiles { stored, numbers: 0..count, row_factors: TileFactors::new(factors) }, scratch);
                scratch.repack = Some(repack_scratch);
            }
        }
    }
}

fn unsupported(scheme: Scheme, cols: usize) -> Error {
    Error::new(format!("the CPU has no kernel for rows of {cols} weights that are quantised as {scheme:?}"))
        .with_remedies(&[Remedy::Advice("use another quantisation type")])
}

impl TileFormat {
    fn of_plane(
        scheme: Scheme,
        cols: usize,
        col_factors: Option<Vec<f32>>,
        extensions: MatmulExtensions,
    ) -> Result<Self> {
        let format = match scheme.levels {
            Levels::E4m3 if col_factors.is_some() => None,
            Levels::E4m3 => Fp8Tiles::new(scheme, cols).map(Self::Fp8),
            _ => QuantizedTiles::new(scheme, cols, col_factors, extensions).map(Box::new).map(Self::Quantized),
        };
        format.ok_or_else(|| unsupported(scheme, cols))
    }

    pub(super) fn tile_bytes(&self, cols: usize) -> usize {
        match self {
            Self::Float(format) => format.tile_bytes(cols),
            Self::Int16(format) => format.tile_bytes(),
            Self::Fp8(format) => format.tile_bytes(),
            Self::Quantized(format) => format.tile_bytes,
        }
    }

    pub(super) fn pack_row(&self, lane: usize, row: &Row, tile: &mut [u8]) {
        match self {
            Self::Float(_) | Self::Int16(_) => unreachable!("floats are not unpacked to rows"),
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
