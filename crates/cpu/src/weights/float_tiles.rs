//! Tiles of unquantised weights. A tile is its columns one after another, each of 16 numbers.

use super::amx_gemm::AmxWeightWriter;
use super::q8::GROUP;
use crate::gemm::{Element, Lhs, Rhs, gemm};
use crate::simd::{LANES, Lanes, Simd, vectorized};
use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};
use lowbeam_codec::{Codec, OpenMatrix};
use std::ops::Range;

/// The type of the stored numbers.
#[derive(Clone, Copy)]
pub enum FloatTiles {
    F32,
    F16,
    Bf16,
}

impl FloatTiles {
    /// `codec` is one of the three float types.
    pub fn new(codec: Codec) -> Self {
        match codec {
            Codec::F16 => Self::F16,
            Codec::Bf16 => Self::Bf16,
            _ => Self::F32,
        }
    }

    pub fn tile_bytes(self, cols: usize) -> usize {
        match self {
            Self::F32 => LANES * cols * size_of::<f32>(),
            Self::F16 | Self::Bf16 => LANES * cols * size_of::<f16>(),
        }
    }

    /// Stores up to 16 rows of a matrix as a tile.
    pub fn pack_tile(self, matrix: &OpenMatrix, rows: Range<usize>, tile: &mut [u8]) {
        match self {
            Self::F32 => transpose_rows::<4>(matrix, rows, tile),
            Self::F16 | Self::Bf16 => transpose_rows::<2>(matrix, rows, tile),
        }
    }

    /// Multiplies the consecutive tiles in `stored` by all rows of `x`. `out` is `[tile][row]`.
    pub fn multiply<S: Simd>(self, simd: S, stored: &[u8], cols: usize, x: Lhs, out: &mut [Lanes]) {
        match self {
            Self::F32 => multiply_tiles::<S, Lanes>(simd, stored, cols, x, out),
            Self::F16 => multiply_tiles::<S, [f16; LANES]>(simd, stored, cols, x, out),
            Self::Bf16 => multiply_tiles::<S, [bf16; LANES]>(simd, stored, cols, x, out),
        }
    }

    /// Gives some groups of a tile to AMX.
    pub fn convert_for_amx<S: Simd>(self, simd: S, tile: &[u8], groups: Range<usize>, writer: AmxWeightWriter) {
        match self {
            Self::F32 => convert_groups::<S, Lanes>(simd, tile, groups, writer),
            Self::F16 => convert_groups::<S, [f16; LANES]>(simd, tile, groups, writer),
            Self::Bf16 => convert_groups::<S, [bf16; LANES]>(simd, tile, groups, writer),
        }
    }

    /// Reads the row in one lane of a tile.
    pub fn decode_row(self, tile: &[u8], lane: usize, out: &mut [f32]) {
        match self {
            Self::F32 => read_lane::<f32>(tile, lane, out),
            Self::F16 => read_lane::<f16>(tile, lane, out),
            Self::Bf16 => read_lane::<bf16>(tile, lane, out),
        }
    }
}

/// Transposes rows of numbers of `SIZE` bytes. The lanes that have no row of their own repeat the last.
fn transpose_rows<const SIZE: usize>(matrix: &OpenMatrix, rows: Range<usize>, tile: &mut [u8]) {
    let cols = matrix.cols();
    let sources: [&[[u8; SIZE]]; LANES] = std::array::from_fn(|lane| {
        let row = (rows.start + lane).min(rows.end - 1);
        &matrix.float_row(row).as_chunks::<SIZE>().0[..cols]
    });
    let columns = tile.as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
    for (col, column) in columns[..cols].iter_mut().enumerate() {
        *column = std::array::from_fn(|lane| sources[lane][col]);
    }
}

fn multiply_tiles<S: Simd, E: Element>(simd: S, stored: &[u8], cols: usize, x: Lhs, out: &mut [Lanes]) {
    for (tile, out) in cast_slice::<_, E>(stored).chunks(cols).zip(out.chunks_mut(x.rows)) {
        gemm(simd, x, Rhs { data: tile, stride: 0, tiles: 1 }, cols, out, 1);
    }
}

/// Columns past the end of the matrix become zeros.
fn convert_groups<S: Simd, E: Element>(simd: S, tile: &[u8], groups: Range<usize>, mut writer: AmxWeightWriter) {
    let columns = &cast_slice::<_, E>(tile)[GROUP * groups.start..];
    let zero = E::zeroed();
    vectorized!(simd, {
        for pair in 0..GROUP / 2 * groups.len() {
            let first = columns.get(2 * pair).unwrap_or(&zero);
            let second = columns.get(2 * pair + 1).unwrap_or(&zero);
            writer.write_pair(simd, pair, first.widen(simd), second.widen(simd));
        }
    })
}

fn read_lane<T: Pod + Into<f32>>(tile: &[u8], lane: usize, out: &mut [f32]) {
    for (out, column) in out.iter_mut().zip(cast_slice::<_, T>(tile).chunks(LANES)) {
        *out = column[lane].into();
    }
}
