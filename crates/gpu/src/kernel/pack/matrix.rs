//! Lays out the sections of a packed matrix: its headers, column factors, grid, chunks and outliers.

use super::grid;
use crate::kernel::layout::{CHUNK_COLUMNS, FETCH_BYTES, Layout, ROW_HEADER_BYTES, TILE_HEADER_BYTES, TILE_ROWS};
use half::f16;
use lowbeam_codec::Row;
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::ops::Range;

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

/// Where the sections of a packed matrix lie, if it has no outliers.
#[derive(Clone, Copy, Debug)]
pub struct Sections {
    pub layout: Layout,
    pub rows: usize,
    pub cols: usize,
}

impl Sections {
    /// The bytes of the whole matrix, with the zeros that follow its last chunk.
    pub fn bytes(&self) -> usize {
        self.layout.matrix_bytes(self.rows, self.cols)
    }

    pub(crate) fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    /// The bytes of one tile's chunks.
    pub(crate) fn tile_bytes(&self) -> usize {
        self.cols.div_ceil(CHUNK_COLUMNS) * self.layout.chunk_bytes()
    }

    /// The bytes that the headers of some tiles take.
    pub(crate) fn headers(&self, tiles: &Range<usize>) -> Range<usize> {
        tiles.start * TILE_HEADER_BYTES..tiles.end * TILE_HEADER_BYTES
    }

    /// The bytes that the chunks of some tiles take. The first tile also has the column factors and the grid before it.
    pub(crate) fn body(&self, tiles: &Range<usize>) -> Range<usize> {
        let chunks_end = self.bytes() - FETCH_BYTES;
        let tile_start = |tile: usize| chunks_end - (self.tiles() - tile) * self.tile_bytes();
        let start = if tiles.start == 0 { self.tiles() * TILE_HEADER_BYTES } else { tile_start(tiles.start) };
        start..tile_start(tiles.end)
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

/// The memory in which a thread holds one row at a time: unpacked, or else as floats.
#[derive(Default)]
pub(super) struct Scratch {
    pub row: Row,
    pub weights: Vec<f32>,
    pub halves: Vec<f16>,
}

/// Takes a row's index and the chunks of its tile. It writes that row there, and returns its header.
type WriteRow<'a> = dyn Fn(&mut Scratch, usize, &mut [u8]) -> RowHeader + Sync + 'a;

/// Packs any tiles of one matrix into the caller's memory, which need not be zeros.
pub struct Packer<'a> {
    sections: Sections,
    /// The rows that are not padding.
    rows: usize,
    /// The column factors and the grid's table.
    constants: Vec<u8>,
    write_row: Box<WriteRow<'a>>,
}

impl<'a> Packer<'a> {
    pub(super) fn of_rows(
        layout: Layout,
        shape: Shape,
        column_factors: &[f16],
        write_row: impl Fn(&mut Scratch, usize, &mut [u8]) -> RowHeader + Sync + 'a,
    ) -> Self {
        let mut constants = bytemuck::cast_slice(column_factors).to_vec();
        if let Some(grid) = layout.grid.filter(|_| layout.table_bytes() > 0) {
            constants.extend(grid::table(&grid));
        }
        let sections = Sections { layout, rows: shape.padded_rows, cols: shape.cols };
        Self { sections, rows: shape.rows, constants, write_row: Box::new(write_row) }
    }

    /// Packs the whole matrix, on all cores.
    ///
    /// # Panics
    /// If `out` does not have the [matrix's bytes](Sections::bytes).
    pub fn pack_into(&self, out: &mut [u8]) {
        assert_eq!(out.len(), self.sections.bytes());
        let all_tiles = 0..self.sections.tiles();
        let (headers, rest) = out.split_at_mut(self.sections.headers(&all_tiles).len());
        let (body, padding) = rest.split_at_mut(self.sections.body(&all_tiles).len());
        padding.fill(0);
        let chunks = self.write_constants(body);
        let tiles = headers.par_chunks_mut(TILE_HEADER_BYTES).zip(chunks.par_chunks_mut(self.sections.tile_bytes()));
        tiles.enumerate().for_each_init(Scratch::default, |scratch, (tile, (headers, chunks))| {
            self.pack_tile(scratch, tile, headers, chunks);
        });
    }

    /// Packs some tiles on this thread, into their [headers](Sections::headers) and their [body](Sections::body).
    pub(crate) fn pack_tiles(&self, tiles: Range<usize>, headers: &mut [u8], body: &mut [u8]) {
        let chunks = if tiles.start == 0 { self.write_constants(body) } else { body };
        let each_tile = headers.chunks_mut(TILE_HEADER_BYTES).zip(chunks.chunks_mut(self.sections.tile_bytes()));
        let mut scratch = Scratch::default();
        for (tile, (headers, chunks)) in tiles.zip(each_tile) {
            self.pack_tile(&mut scratch, tile, headers, chunks);
        }
    }

    /// Packs the whole matrix into new memory, on all cores.
    pub(super) fn pack(&self) -> Packed {
        let Sections { layout, rows, cols } = self.sections;
        let mut bytes = vec![0; self.sections.bytes()];
        self.pack_into(&mut bytes);
        Packed { layout, rows, cols, bytes }
    }

    /// Writes what comes before the first tile's chunks, and returns the rest.
    fn write_constants<'b>(&self, body: &'b mut [u8]) -> &'b mut [u8] {
        let (constants, chunks) = body.split_at_mut(self.constants.len());
        constants.copy_from_slice(&self.constants);
        chunks
    }

    fn pack_tile(&self, scratch: &mut Scratch, tile: usize, headers: &mut [u8], chunks: &mut [u8]) {
        // No row writes the padding, and a grid's rows add their bits to words that they share.
        headers.fill(0);
        chunks.fill(0);
        for (row_index, header) in (tile * TILE_ROWS..self.rows).zip(headers.chunks_mut(ROW_HEADER_BYTES)) {
            let RowHeader { scale_factor, ladder_step, result_factor } = (self.write_row)(scratch, row_index, chunks);
            header.copy_from_slice(bytemuck::bytes_of(&[scale_factor, ladder_step, result_factor, 0.0]));
        }
    }
}

/// The outliers of each row that has any: their columns, and the amounts to add there.
pub(super) type Outliers = BTreeMap<usize, Vec<(u32, f32)>>;

impl Packed {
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
