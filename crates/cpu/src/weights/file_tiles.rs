//! The tiles of a matrix that stays in its mapped file.
//!
//! Each task repacks the few tiles that it is about to multiply, into the expert cache or else into scratch memory.
//! They have the bytes that loading would have given them, and so the results have the same bits.

use super::packed::TileFormat;
use crate::memory::AlignedBuffer;
use crate::simd::{LANES, Lanes};
use lowbeam_codec::{Form, OpenMatrix, Row};
use std::ops::Range;

/// A matrix that [has plain rows](lowbeam_codec::Matrix::has_plain_rows), in its file.
pub(super) struct FileMatrix {
    pub source: OpenMatrix,
    /// The vectors of row factors that each tile has: 1 if the codec has any, and otherwise 0.
    pub factors_per_tile: usize,
}

/// One thread's scratch memory for repacking.
#[derive(Default)]
pub struct RepackScratch {
    pub(super) unpacked: Row,
    pub(super) tiles: AlignedBuffer,
    pub(super) factors: AlignedBuffer,
}

impl FileMatrix {
    pub fn new(source: OpenMatrix) -> Self {
        let has_factors = matches!(source.form(), Form::Plane(plane) if plane.scheme().row_factor);
        Self { source, factors_per_tile: has_factors.into() }
    }

    /// Repacks some rows, the first of which begins a tile, and writes their factors if the codec has any.
    pub fn repack(
        &self,
        format: &TileFormat,
        rows: Range<usize>,
        unpacked: &mut Row,
        tiles: &mut [u8],
        factors: &mut [Lanes],
    ) {
        let form = self.source.form();
        for (index, tile) in tiles.chunks_mut(format.tile_bytes(self.source.cols())).enumerate() {
            let first_row = rows.start + index * LANES;
            let tile_rows = first_row..rows.end.min(first_row + LANES);
            // Packing expects zeros, as an arena has them.
            tile.fill(0);
            match (format, &form) {
                (TileFormat::Float(format), _) => format.pack_tile(&self.source, tile_rows, tile),
                (_, Form::Plane(plane)) => {
                    for (lane, row) in tile_rows.enumerate() {
                        plane.unpack_row(row, unpacked);
                        format.pack_row(lane, unpacked, tile);
                        if let Some(factors) = factors.get_mut(index) {
                            factors[lane..].fill(unpacked.factor);
                        }
                    }
                }
                _ => unreachable!("the format was chosen for the matrix's form"),
            }
        }
    }
}
