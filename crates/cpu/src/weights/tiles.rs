//! A matrix repacked without loss into tiles of 16 rows, each one run of memory: its scales, then its codes or floats.

use super::codes::{Block, Codes, Diet, GROUP, Streamed};
use super::scales::ScaleLayout;
use super::{Ahead, Arena, PREFETCH_BYTES, Place};
use crate::gemm::{Element, Left, Right, gemm};
use crate::memory::Aligned;
use crate::simd::{LANES, Lanes, Quads, Simd};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use lowbeam_codec::{Codec, OpenMatrix, Plane, Row};
use lowbeam_plan::Result;
use rayon::prelude::*;
use std::ops::Range;

/// From this many rows of activations, unpacking a tile once is cheaper than decoding it for each.
const PANEL_ROWS: usize = 3;

/// Source pages are released after about this many bytes are repacked.
const RELEASE_BYTES: usize = 4 << 20;

pub struct Tiles {
    pub rows: usize,
    pub cols: usize,
    place: Place,
    tile_bytes: usize,
    kind: Kind,
}

enum Kind {
    /// Column after column, 16 numbers each.
    Float(Codec),
    Integer(Integer),
}

struct Integer {
    codes: Codes,
    scales: ScaleLayout,
    /// Folded into the activations before they are rounded.
    col_factors: Option<Vec<f32>>,
    /// For each tile; empty if no tile has any.
    outliers: Vec<Vec<Outlier>>,
    /// Whether each row of activations is two: its rounding, and the rounding of what that missed.
    refined: bool,
}

struct Outlier {
    lane: u8,
    column: u32,
    amount: f32,
}

/// Rows of activations. Integer tiles also need them as `blocks`, made by [`Tiles::quantize`].
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub floats: Left<'a>,
    pub blocks: &'a [Block],
}

/// One thread's room for a tile's expanded scales and unpacked codes.
#[derive(Default)]
pub struct TileScratch {
    scales: Aligned,
    panel: Aligned,
    parts: Aligned,
}

impl Tiles {
    pub fn from_floats(arena: &mut Arena, matrix: &OpenMatrix, codec: Codec) -> Result<Self> {
        fn interleave<const SIZE: usize>(matrix: &OpenMatrix, rows: Range<usize>, tile: &mut [u8]) {
            let row = |lane: usize| matrix.float_row((rows.start + lane).min(rows.end - 1)).as_chunks::<SIZE>().0;
            let sources: [&[[u8; SIZE]]; LANES] = std::array::from_fn(|lane| &row(lane)[..matrix.cols()]);
            let columns = tile.as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
            for (c, column) in columns[..matrix.cols()].iter_mut().enumerate() {
                *column = std::array::from_fn(|lane| sources[lane][c]);
            }
        }
        let (rows, cols) = (matrix.rows(), matrix.cols());
        let fill = if codec == Codec::F32 { interleave::<4> } else { interleave::<2> };
        let tile_bytes = LANES * cols * if codec == Codec::F32 { 4 } else { 2 };
        let (place, _) = repack(arena, rows, tile_bytes, Some(matrix), |_, rows, tile| fill(matrix, rows, tile))?;
        Ok(Self { rows, cols, place, tile_bytes, kind: Kind::Float(codec) })
    }

    /// `source` is the matrix whose rows are the plane's own, if there is one.
    pub fn from_plane(arena: &mut Arena, plane: &Plane, source: Option<&OpenMatrix>) -> Result<Self> {
        let (rows, cols, codes) = (plane.rows(), plane.cols(), Codes::new(plane.scheme()));
        let scales = ScaleLayout::new(plane.scheme().scales, cols, &codes);
        let tile_bytes = scales.tile_bytes() + cols.div_ceil(GROUP) * codes.bits * size_of::<Quads>();
        let (place, mut outliers) = repack(arena, rows, tile_bytes, source, |row, rows, tile| {
            let (stored_scales, stored_codes) = tile.split_at_mut(scales.tile_bytes());
            let mut outliers = Vec::new();
            for (lane, r) in rows.enumerate() {
                plane.unpack_row(r, row);
                scales.pack(lane, row, stored_scales);
                codes.pack(lane, &row.codes, cast_slice_mut(stored_codes));
                outliers.extend(row.outliers.iter().map(|&(column, amount)| Outlier {
                    lane: lane as u8,
                    column,
                    amount,
                }));
            }
            outliers
        })?;
        if outliers.iter().all(Vec::is_empty) {
            outliers = Vec::new();
        }
        let kind = Kind::Integer(Integer { codes, scales, col_factors: plane.col_factors(), outliers, refined: false });
        Ok(Self { rows, cols, place, tile_bytes, kind })
    }

    pub fn count(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    /// The blocks that a row of activations takes: none for float tiles.
    pub fn blocks(&self) -> usize {
        match &self.kind {
            Kind::Float(_) => 0,
            Kind::Integer(integer) => self.cols.div_ceil(GROUP) << usize::from(integer.refined),
        }
    }

    /// Takes the activations to about 15 bits instead of 8, for twice the arithmetic.
    pub fn refine(&mut self) {
        if let Kind::Integer(integer) = &mut self.kind {
            integer.refined = true;
        }
    }

    /// Equal for two matrices of one width when they can use the same blocks.
    pub fn shared_diet(&self) -> Option<Diet> {
        if let Kind::Integer(Integer { codes, col_factors: None, refined: false, .. }) = self.kind {
            Some(codes.diet)
        } else {
            None
        }
    }

    pub fn quantize<S: Simd>(&self, s: S, x: &[f32], blocks: &mut [Block]) {
        if let Kind::Integer(integer) = &self.kind {
            let (first, second) = blocks.split_at_mut(self.cols.div_ceil(GROUP));
            integer.codes.diet.quantize(s, x, integer.col_factors.as_deref(), first, second);
        }
    }

    /// One tile's 16 results for each row of `x`.
    pub fn multiply<S: Simd>(
        &self,
        s: S,
        arena: &Arena,
        tile: usize,
        x: Input,
        scratch: &mut TileScratch,
        out: &mut [Lanes],
    ) {
        fn floats<S: Simd, E: Element>(s: S, stored: &[u8], x: Left, out: &mut [Lanes]) {
            let data = cast_slice::<_, E>(stored);
            gemm(s, x, Right { data, stride: 0, tiles: 1 }, data.len(), out, 1);
        }
        let stored = self.stored(arena, tile);
        let integer = match &self.kind {
            Kind::Float(Codec::F16) => return floats::<S, [f16; LANES]>(s, stored, x.floats, out),
            Kind::Float(Codec::Bf16) => return floats::<S, [bf16; LANES]>(s, stored, x.floats, out),
            Kind::Float(_) => return floats::<S, Lanes>(s, stored, x.floats, out),
            Kind::Integer(integer) => integer,
        };
        let (codes, groups) = (&integer.codes, self.cols.div_ceil(GROUP));
        let (scales, minima, stored) = integer.open(s, stored, &mut scratch.scales);
        let results = if integer.refined { scratch.parts.take(2 * out.len()) } else { &mut *out };
        if results.len() < PANEL_ROWS {
            results
                .iter_mut()
                .zip(x.blocks.chunks(groups))
                .for_each(|(out, x)| *out = codes.multiply_one(s, stored, scales, x));
        } else {
            let panel = scratch.panel.take(groups * codes.panel_vectors());
            codes.unpack(s, stored, panel);
            codes.multiply_many(s, panel, scales, x.blocks, results);
        }
        if !minima.is_empty() {
            codes.add_minima(s, minima, x.blocks, results);
        }
        if integer.refined {
            for (parts, out) in scratch.parts.take::<[Lanes; 2]>(out.len()).iter().zip(&mut *out) {
                *out = std::array::from_fn(|lane| parts[0][lane] + parts[1][lane]);
            }
        }
        if let Some(outliers) = integer.outliers.get(tile) {
            for (out, x) in out.iter_mut().zip(x.floats.data.chunks(x.floats.stride)) {
                outliers.iter().for_each(|o| out[usize::from(o.lane)] += o.amount * x[o.column as usize]);
            }
        }
    }

    /// One row of the matrix, so that a tied embedding needs no second copy.
    pub fn decode_row<S: Simd>(&self, s: S, arena: &Arena, row: usize, scratch: &mut TileScratch, out: &mut [f32]) {
        fn floats<T: Pod + Into<f32>>(stored: &[u8], lane: usize, out: &mut [f32]) {
            out.iter_mut()
                .zip(cast_slice::<_, T>(stored).chunks(LANES))
                .for_each(|(out, column)| *out = column[lane].into());
        }
        let (stored, lane) = (self.stored(arena, row / LANES), row % LANES);
        let integer = match &self.kind {
            Kind::Float(Codec::F16) => return floats::<f16>(stored, lane, out),
            Kind::Float(Codec::Bf16) => return floats::<bf16>(stored, lane, out),
            Kind::Float(_) => return floats::<f32>(stored, lane, out),
            Kind::Integer(integer) => integer,
        };
        let (codes, (scales, minima, stored)) = (&integer.codes, integer.open(s, stored, &mut scratch.scales));
        let panel = scratch.panel.take(self.cols.div_ceil(GROUP) * codes.panel_vectors());
        codes.unpack(s, stored, panel);
        for (i, out) in out.chunks_mut(codes.scale_span()).enumerate() {
            let (scale, minimum) = (scales[i][lane], minima.get(i).map_or(0.0, |minima| minima[lane]));
            for (column, out) in (i * codes.scale_span()..).zip(out) {
                *out = codes.level(panel, lane, column) * scale + minimum;
            }
        }
        out.iter_mut().zip(integer.col_factors.iter().flatten()).for_each(|(out, factor)| *out *= factor);
        let outliers = integer.outliers.get(row / LANES).into_iter().flatten();
        outliers.filter(|o| usize::from(o.lane) == lane).for_each(|o| out[o.column as usize] += o.amount);
    }

    fn stored<'a>(&self, arena: &'a Arena, tile: usize) -> &'a [u8] {
        arena.get(self.place, tile * self.tile_bytes..(tile + 1) * self.tile_bytes)
    }
}

impl Integer {
    /// A tile's expanded scales and minima, and its codes.
    fn open<'a, S: Simd>(
        &self,
        s: S,
        stored: &'a [u8],
        room: &'a mut Aligned,
    ) -> (&'a [Lanes], &'a [Lanes], Streamed<'a>) {
        let (stored_scales, codes) = stored.split_at(self.scales.tile_bytes());
        let count = self.scales.count;
        let (scales, minima) = room.take(count * (1 + usize::from(self.scales.has_minima()))).split_at_mut(count);
        let next = self.scales.expand(s, stored_scales, scales, minima);
        let left = (stored.as_ptr_range().end.addr() + PREFETCH_BYTES).saturating_sub(next.addr());
        let pace = (left * self.codes.bits * size_of::<Quads>()).div_ceil(codes.len());
        (scales, minima, (cast_slice(codes), Ahead { next, pace }))
    }
}

/// Calls `fill(scratch, rows, tile)` for each tile, in parallel, and lets go of the source's pages on the way.
fn repack<T: Send>(
    arena: &mut Arena,
    rows: usize,
    tile_bytes: usize,
    source: Option<&OpenMatrix>,
    fill: impl Fn(&mut Row, Range<usize>, &mut [u8]) -> T + Sync,
) -> Result<(Place, Vec<T>)> {
    let (place, memory) = arena.allocate(rows.div_ceil(LANES) * tile_bytes)?;
    let (run, mut results) = (RELEASE_BYTES.div_ceil(tile_bytes) * rayon::current_num_threads().min(8), Vec::new());
    for (memory, first) in memory.chunks_mut(run * tile_bytes).zip((0..).step_by(run)) {
        let rows_of = |tiles: Range<usize>| LANES * (first + tiles.start)..rows.min(LANES * (first + tiles.end));
        let tiles = memory.par_chunks_mut(tile_bytes).enumerate();
        results.par_extend(tiles.map_init(Row::default, |row, (i, tile)| fill(row, rows_of(i..i + 1), tile)));
        source.inspect(|source| source.release_rows(rows_of(0..run)));
    }
    Ok((place, results))
}
