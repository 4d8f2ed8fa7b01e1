//! The tiles of a matrix that stays in its mapped file.
//!
//! Each task repacks the few tiles that it is about to multiply, into memory that lies in its core's cache. They have
//! the bytes that loading would have given them, and so the results have the same bits.

use super::packed::TileFormat;
use super::row_factors::RowFactors;
use crate::memory::AlignedBuffer;
use crate::simd::{LANES, Lanes};
use lowbeam_codec::{Form, OpenMatrix, Row};
use std::ops::Range;

/// One thread's scratch memory, with the tiles that it has last repacked. They are numbered from 0.
#[derive(Default)]
pub struct FileTiles {
    unpacked: Row,
    memory: AlignedBuffer,
    /// The bytes of the memory that the tiles take.
    len: usize,
    pub(super) row_factors: Option<RowFactors>,
}

impl FileTiles {
    /// Repacks some rows of a matrix that [has plain rows](lowbeam_codec::Matrix::has_plain_rows). The first of them
    /// begins a tile.
    pub(super) fn repack(&mut self, source: &OpenMatrix, format: &TileFormat, rows: Range<usize>) {
        let tile_bytes = format.tile_bytes(source.cols());
        self.len = rows.len().div_ceil(LANES) * tile_bytes;
        let memory = self.memory.take::<u8>(self.len);
        // Packing expects zeros, as an arena has them.
        memory.fill(0);

        let form = source.form();
        let mut factors_by_tile: Vec<Lanes> = Vec::new();
        for (first_row, tile) in rows.clone().step_by(LANES).zip(memory.chunks_mut(tile_bytes)) {
            let tile_rows = first_row..rows.end.min(first_row + LANES);
            match (format, &form) {
                (TileFormat::Float(format), _) => format.pack_tile(source, tile_rows, tile),
                (_, Form::Plane(plane)) => {
                    let mut factors = [1.0; LANES];
                    for (lane, row) in tile_rows.enumerate() {
                        plane.unpack_row(row, &mut self.unpacked);
                        format.pack_row(lane, &self.unpacked, tile);
                        factors[lane..].fill(self.unpacked.factor);
                    }
                    if plane.scheme().row_factor {
                        factors_by_tile.push(factors);
                    }
                }
                _ => unreachable!("the format was chosen for the matrix's form"),
            }
        }
        self.row_factors = if factors_by_tile.is_empty() { None } else { RowFactors::new(factors_by_tile) };
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.memory.get(0..self.len)
    }
}
