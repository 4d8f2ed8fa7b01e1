//! A matrix repacked without loss into tiles of 16 rows, each one run of memory: its scales, then its codes or floats.

use super::blocks::{Block, Diet, GROUP};
use super::codes::Codes;
use super::narrow::Narrow;
use super::outliers::{Outlier, Outliers};
use super::products::Streamed;
use super::scales::ScaleLayout;
use super::squares::{LEAST_ROWS, Squares, Widened};
use super::{Ahead, Arena, Input, PREFETCH_BYTES, Place};
use crate::gemm::{Element, Left, Right, gemm};
use crate::memory::Aligned;
use crate::simd::{LANES, Lanes, Quads, Simd, amx::Amx, vectorized};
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
    pub tile_bytes: usize,
    place: Place,
    kind: Kind,
    amx: Option<Amx>,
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
    outliers: Option<Outliers>,
    narrow: Option<Narrow>,
    /// Whether each row of activations is two: its rounding, and the rounding of what that missed.
    refined: bool,
}

/// One thread's room for a tile's expanded scales and unpacked codes.
#[derive(Default)]
pub struct TileScratch {
    scales: Aligned,
    panel: Aligned,
    parts: Aligned,
    squares: Aligned,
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
        Ok(Self { rows, cols, place, tile_bytes, kind: Kind::Float(codec), amx: arena.amx })
    }

    /// `source` is the matrix whose rows are the plane's own, if there is one.
    pub fn from_plane(arena: &mut Arena, plane: &Plane, source: Option<&OpenMatrix>) -> Result<Self> {
        let (rows, cols, codes) = (plane.rows(), plane.cols(), Codes::new(plane.scheme()));
        let scales = ScaleLayout::new(plane.scheme().scales, cols, &codes);
        let tile_bytes = scales.tile_bytes() + cols.div_ceil(GROUP) * codes.bits * size_of::<Quads>();
        let (place, outliers) = repack(arena, rows, tile_bytes, source, |row, rows, tile| {
            let (stored_scales, stored_codes) = tile.split_at_mut(scales.tile_bytes());
            let mut outliers = Vec::new();
            for (lane, r) in rows.enumerate() {
                plane.unpack_row(r, row);
                scales.pack(lane, row, stored_scales);
                codes.pack(lane, &row.codes, cast_slice_mut(stored_codes));
                let outlier = |&(column, amount)| Outlier { column, amount, lane: lane as u8 };
                outliers.extend(row.outliers.iter().map(outlier).enumerate());
            }
            Outliers::interleave(outliers)
        })?;
        let (outliers, narrow) = (Outliers::new(&outliers), Narrow::new(plane.scheme(), cols, scales.tile_bytes()));
        let col_factors = plane.col_factors();
        let kind = Kind::Integer(Integer { codes, scales, col_factors, outliers, narrow, refined: false });
        Ok(Self { rows, cols, place, tile_bytes, kind, amx: arena.amx })
    }

    pub fn count(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    /// The blocks that a row of activations takes: none for float tiles.
    pub(super) fn blocks(&self) -> usize {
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

    /// Equal for two matrices of one width when they can use the same rounding.
    pub fn shared_diet(&self) -> Option<(Diet, bool)> {
        if let Kind::Integer(Integer { codes, col_factors: None, refined: false, .. }) = self.kind {
            Some((codes.diet, self.looks_up(1)))
        } else {
            None
        }
    }

    /// How so many rows of activations are multiplied, if that is on AMX.
    pub(super) fn squares(&self, rows: usize) -> Option<Squares> {
        let planes = match self.kind {
            Kind::Integer(Integer { refined: false, .. }) => [1, 1],
            Kind::Float(Codec::Bf16) => [2, 1],
            _ => [2, 2],
        };
        self.amx.filter(|_| rows >= LEAST_ROWS).map(|amx| Squares { amx, groups: self.cols.div_ceil(GROUP), planes })
    }

    pub(super) fn col_factors(&self) -> Option<&[f32]> {
        if let Kind::Integer(integer) = &self.kind { integer.col_factors.as_deref() } else { None }
    }

    /// Whether so many rows of activations need tables beside their blocks.
    pub(super) fn looks_up(&self, rows: usize) -> bool {
        matches!(&self.kind, Kind::Integer(integer) if integer.narrow(rows).is_some_and(|narrow| narrow.signs))
    }

    pub(super) fn quantize<S: Simd>(&self, s: S, x: &[f32], blocks: &mut [Block]) {
        if let Kind::Integer(integer) = &self.kind {
            let (first, second) = blocks.split_at_mut(x.len().div_ceil(GROUP));
            integer.codes.diet.quantize(s, x, integer.col_factors.as_deref(), first, second);
        }
    }

    /// For each of some tiles, its 16 results for each row of `x`.
    pub fn multiply<S: Simd>(
        &self,
        s: S,
        arena: &Arena,
        tiles: Range<usize>,
        x: Input,
        scratch: &mut TileScratch,
        out: &mut [Lanes],
    ) {
        fn floats<S: Simd, E: Element>(s: S, stored: &[u8], cols: usize, x: Left, out: &mut [Lanes]) {
            for (data, out) in cast_slice::<_, E>(stored).chunks(cols).zip(out.chunks_mut(x.rows)) {
                gemm(s, x, Right { data, stride: 0, tiles: 1 }, cols, out, 1);
            }
        }
        let (stored, rows) = (self.stored(arena, tiles.clone()), x.floats.rows);
        if let Some(squares) = self.squares(rows) {
            self.multiply_squares(s, squares, stored, x, scratch, out);
            if let Kind::Integer(Integer { outliers: Some(outliers), .. }) = &self.kind {
                outliers.add_to(s, tiles, x.floats, out);
            }
            return;
        }
        let integer = match &self.kind {
            Kind::Float(Codec::F16) => return floats::<S, [f16; LANES]>(s, stored, self.cols, x.floats, out),
            Kind::Float(Codec::Bf16) => return floats::<S, [bf16; LANES]>(s, stored, self.cols, x.floats, out),
            Kind::Float(_) => return floats::<S, Lanes>(s, stored, self.cols, x.floats, out),
            Kind::Integer(integer) => integer,
        };
        let TileScratch { scales, panel, parts, .. } = scratch;
        let results = if integer.refined { parts.take(2 * out.len()) } else { &mut *out };
        let mut outliers = integer.outliers.as_ref();
        if let Some(narrow) = integer.narrow(rows) {
            let inside = outliers.take_if(|_| !integer.refined).map(|outliers| (outliers, tiles.start));
            narrow.multiply(s, stored, inside, x, results);
        } else {
            let results = results.chunks_mut(rows << usize::from(integer.refined));
            for (stored, results) in stored.chunks(self.tile_bytes).zip(results) {
                integer.multiply(s, stored, x.blocks, [scales, panel], results);
            }
        }
        if integer.refined {
            for (parts, out) in parts.take::<[Lanes; 2]>(out.len()).iter().zip(&mut *out) {
                *out = std::array::from_fn(|lane| parts[0][lane] + parts[1][lane]);
            }
        }
        if let Some(outliers) = outliers {
            outliers.add_to(s, tiles, x.floats, out);
        }
    }

    fn multiply_squares<S: Simd>(
        &self,
        s: S,
        squares: Squares,
        stored: &[u8],
        x: Input,
        scratch: &mut TileScratch,
        out: &mut [Lanes],
    ) {
        fn floats<S: Simd, E: Element>(s: S, tile: &[u8], groups: Range<usize>, mut out: Widened) {
            let (columns, zero) = (&cast_slice::<_, E>(tile)[GROUP * groups.start..], E::zeroed());
            vectorized!(s, {
                for pair in 0..GROUP / 2 * groups.len() {
                    let (first, second) = (columns.get(2 * pair), columns.get(2 * pair + 1));
                    out.put(s, pair, [first.unwrap_or(&zero).widen(s), second.unwrap_or(&zero).widen(s)]);
                }
            })
        }
        let TileScratch { scales, panel, parts, squares: widened } = scratch;
        let (each, tiles) = match &self.kind {
            Kind::Integer(integer) => (integer.scales.len(), stored.len() / self.tile_bytes),
            Kind::Float(_) => (0, 0),
        };
        let scales = scales.take::<Lanes>(each * tiles);
        squares.multiply(s, (x.squares, x.floats.rows), [widened, parts], out, |number, groups, out| {
            let tile = &stored[number * self.tile_bytes..][..self.tile_bytes];
            match &self.kind {
                Kind::Float(Codec::F16) => floats::<S, [f16; LANES]>(s, tile, groups, out),
                Kind::Float(Codec::Bf16) => floats::<S, [bf16; LANES]>(s, tile, groups, out),
                Kind::Float(_) => floats::<S, Lanes>(s, tile, groups, out),
                Kind::Integer(integer) => {
                    integer.widen(s, tile, groups, (&mut scales[number * each..][..each], panel), out)
                }
            }
        })
    }

    /// One row of the matrix, so that a tied embedding needs no second copy.
    pub fn decode_row<S: Simd>(&self, s: S, arena: &Arena, row: usize, scratch: &mut TileScratch, out: &mut [f32]) {
        fn floats<T: Pod + Into<f32>>(stored: &[u8], lane: usize, out: &mut [f32]) {
            out.iter_mut()
                .zip(cast_slice::<_, T>(stored).chunks(LANES))
                .for_each(|(out, column)| *out = column[lane].into());
        }
        let (stored, lane) = (self.stored(arena, row / LANES..row / LANES + 1), row % LANES);
        let integer = match &self.kind {
            Kind::Float(Codec::F16) => return floats::<f16>(stored, lane, out),
            Kind::Float(Codec::Bf16) => return floats::<bf16>(stored, lane, out),
            Kind::Float(_) => return floats::<f32>(stored, lane, out),
            Kind::Integer(integer) => integer,
        };
        let (codes, (scales, minima, stored)) = (&integer.codes, integer.open(s, stored, &mut scratch.scales));
        let panel = scratch.panel.take(self.cols.div_ceil(GROUP) * codes.panel_vectors::<S>());
        codes.unpack(s, stored.0, panel);
        for (i, out) in out.chunks_mut(codes.scale_span()).enumerate() {
            let (scale, minimum) = (scales[i][lane], minima.get(i).map_or(0.0, |minima| minima[lane]));
            for (column, out) in (i * codes.scale_span()..).zip(out) {
                *out = codes.level::<S>(panel, lane, column) * scale + minimum;
            }
        }
        out.iter_mut().zip(integer.col_factors.iter().flatten()).for_each(|(out, factor)| *out *= factor);
        let outliers = integer.outliers.iter().flat_map(|outliers| outliers.of(row / LANES));
        outliers.filter(|o| usize::from(o.lane) == lane).for_each(|o| out[o.column as usize] += o.amount);
    }

    fn stored<'a>(&self, arena: &'a Arena, tiles: Range<usize>) -> &'a [u8] {
        arena.get(self.place, tiles.start * self.tile_bytes..tiles.end * self.tile_bytes)
    }
}

impl Integer {
    /// The binary or ternary kernel, if it suits so many rows of activations.
    fn narrow(&self, rows: usize) -> Option<Narrow> {
        self.narrow.filter(|_| rows << usize::from(self.refined) < PANEL_ROWS)
    }

    /// One tile times each row of blocks.
    fn multiply<S: Simd>(
        &self,
        s: S,
        stored: &[u8],
        x: &[Block],
        [scales, panel]: [&mut Aligned; 2],
        out: &mut [Lanes],
    ) {
        let (codes, (scales, minima, (quads, ahead))) = (&self.codes, self.open(s, stored, scales));
        let (rows, groups) = (out.len(), x.len() / out.len());
        if rows < PANEL_ROWS {
            // Each row asks for its share of the stream.
            let pace = ahead.pace.div_ceil(rows);
            for (row, (out, x)) in out.iter_mut().zip(x.chunks(groups)).enumerate() {
                let ahead = Ahead { next: ahead.next.wrapping_add(row * groups * pace), pace };
                *out = codes.multiply_one(s, (quads, ahead), scales, x);
            }
        } else {
            let panel = panel.take(groups * codes.panel_vectors::<S>());
            codes.unpack(s, quads, panel);
            vectorized!(s, s.arrange(panel));
            codes.multiply_many(s, (panel, stored), scales, x, out);
        }
        if !minima.is_empty() {
            codes.add_minima(s, minima, x, out);
        }
    }

    /// Some groups of a tile, as floats. Its first groups expand its scales into `room`, which must be kept for the rest.
    fn widen<S: Simd>(
        &self,
        s: S,
        tile: &[u8],
        groups: Range<usize>,
        (room, panel): (&mut [Lanes], &mut Aligned),
        out: Widened,
    ) {
        let (codes, (stored_scales, stored)) = (&self.codes, tile.split_at(self.scales.tile_bytes()));
        let (scales, minima) = room.split_at_mut(self.scales.count);
        if groups.start == 0 {
            self.scales.expand(s, stored_scales, scales, minima);
        }
        let stored = &cast_slice::<_, Quads>(stored)[groups.start * codes.bits..groups.end * codes.bits];
        Ahead { next: stored.as_ptr_range().end.cast(), pace: size_of_val(stored) }.advance_freely(s);
        let (panel, first) =
            (panel.take(groups.len() * codes.panel_vectors::<S>()), groups.start * GROUP / codes.scale_span());
        codes.unpack(s, stored, panel);
        codes.widen(s, panel, [&scales[first..], minima.get(first..).unwrap_or_default()], out);
    }

    /// A tile's expanded scales and minima, and its codes.
    fn open<'a, S: Simd>(
        &self,
        s: S,
        stored: &'a [u8],
        room: &'a mut Aligned,
    ) -> (&'a [Lanes], &'a [Lanes], Streamed<'a>) {
        let (stored_scales, codes) = stored.split_at(self.scales.tile_bytes());
        let count = self.scales.count;
        let (scales, minima) = room.take(self.scales.len()).split_at_mut(count);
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
