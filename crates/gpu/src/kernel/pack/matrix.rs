//! Lays out the sections of a packed matrix: its headers, column factors, grid, chunks and outliers.

use super::grid;
use crate::kernel::layout::{CHUNK_COLUMNS, FETCH_BYTES, Layout, ROW_HEADER_BYTES, TILE_HEADER_BYTES, TILE_ROWS};
use half::f16;
use rayon::prelude::*;
use std::collections::BTreeMap;

/// A matrix as the kernels read it.
pub struct Packed {
    pub layout: Layout,
    /// Includes any rows of zeros that pad a blr factor.
    pub rows: usize,
    pub cols: usize,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub rows: usize,
    /// The rows, and the rows of zeros that follow them.
    pub padded_rows: usize,
    pub cols: usize,
}

impl Shape {
    pub fn unpadded(rows: usize, cols: usize) -> Self {
        Self { rows, padded_rows: rows, cols }
    }
}

/// What a kernel reads before a row's chunks. It is stored as four f32, of which only `vbit.rs` uses the last.
pub(super) struct RowHeader {
    /// Multiplies the stored scales. For a ladder it is the base-2 logarithm of the scale at rung 0.
    pub scale_factor: f32,
    /// What each rung of a ladder adds to that logarithm.
    pub ladder_step: f32,
    /// Multiplies the row's results.
    pub result_factor: f32,
}

/// The outliers of each row that has any: their columns, and the amounts to add there.
pub(super) type Outliers = BTreeMap<usize, Vec<(u32, f32)>>;

impl Packed {
    /// Packs the tiles in parallel. `write_row(scratch, row index, the chunks of its tile)` writes one row, and returns
    /// its header.
    pub(super) fn from_rows<Scratch: Default>(
        layout: Layout,
        shape: Shape,
        column_factors: &[f16],
        write_row: impl Fn(&mut Scratch, usize, &mut [u8]) -> RowHeader + Sync,
    ) -> Self {
        let tiles = shape.padded_rows.div_ceil(TILE_ROWS);
        let tile_bytes = shape.cols.div_ceil(CHUNK_COLUMNS) * layout.chunk_bytes();
        let header_bytes = tiles * TILE_HEADER_BYTES;
        let factor_bytes = size_of_val(column_factors);

        let mut bytes = vec![0; layout.matrix_bytes(shape.padded_rows, shape.cols)];
        let (headers, rest) = bytes.split_at_mut(header_bytes);
        let (factors, rest) = rest.split_at_mut(factor_bytes);
        let (table, chunks) = rest.split_at_mut(layout.table_bytes());
        factors.copy_from_slice(bytemuck::cast_slice(column_factors));
        if let Some(grid) = layout.grid.filter(|_| !table.is_empty()) {
            table.copy_from_slice(&grid::table(&grid));
        }

        let each_tile = headers.par_chunks_mut(TILE_HEADER_BYTES).zip(chunks.par_chunks_mut(tile_bytes));
        each_tile.enumerate().for_each_init(Scratch::default, |scratch, (tile, (headers, chunks))| {
            let headers = headers.chunks_mut(ROW_HEADER_BYTES);
            for (row_index, header) in (tile * TILE_ROWS..shape.rows).zip(headers) {
                let RowHeader { scale_factor, ladder_step, result_factor } = write_row(scratch, row_index, chunks);
                header.copy_from_slice(bytemuck::bytes_of(&[scale_factor, ladder_step, result_factor, 0.0]));
            }
        });
        Self { layout, rows: shape.padded_rows, cols: shape.cols, bytes }
    }

    /// Appends the outliers, if there are any, in CSR form: the index at which each row's start, and then the pairs of
    /// a column and an amount.
    pub(super) fn append_outliers(&mut self, outliers: &Outliers) {
        if outliers.is_empty() {
            return;
        }
        self.layout.outliers = true;
        self.bytes.truncate(self.bytes.len() - FETCH_BYTES);

        // One more index ends the last row, and another aligns the pairs to 8 bytes.
        let mut start = 0u32;
        for row_index in 0..self.rows.next_multiple_of(TILE_ROWS) + 2 {
            self.bytes.extend(start.to_le_bytes());
            start += outliers.get(&row_index).map_or(0, Vec::len) as u32;
        }
        for (column, amount) in outliers.values().flatten() {
            self.bytes.extend(column.to_le_bytes());
            self.bytes.extend(amount.to_le_bytes());
        }
        self.bytes.extend([0; FETCH_BYTES]);
    }
}
