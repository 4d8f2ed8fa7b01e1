//! Storage for rows of activations, quantised for the matrices that they will meet.
//!
//! A pass first [reserves](QuantizedActivations::reserve) room for each matrix's rows. Its tasks then fill that side by
//! side, through an [`ActivationWriter`]. After that, the matmuls read it as their
//! [input](QuantizedActivations::input).

use super::amx_gemm::AmxGemm;
use super::int16_tiles::Int16Tiles;
use super::operands::MatmulInput;
use super::packed::PackedMatrix;
use super::q8::{GROUP, Q8Block};
use super::sign_tables::{SignTables, fill_sign_tables};
use crate::gemm::Lhs;
use crate::memory::{AlignedBuffer, SharedSlice, grow_to, reserve};
use crate::simd::amx::{AmxLine, BLOCK_SIDE};
use crate::simd::{Pair, Simd};
use std::ops::Range;

/// The quantised activations of one pass. It keeps its memory from step to step.
#[derive(Default)]
pub struct QuantizedActivations {
    blocks: Vec<Q8Block>,
    sign_tables: Vec<SignTables>,
    amx_blocks: AlignedBuffer,
    pairs: AlignedBuffer,
    reserved: ReservedCounts,
}

/// How many items of each list have been reserved.
#[derive(Default)]
struct ReservedCounts {
    blocks: usize,
    sign_tables: usize,
    amx_blocks: usize,
    pairs: usize,
}

/// Where one matrix's rows lie in [`QuantizedActivations`].
#[derive(Clone, Copy)]
pub struct Reservation(ReservedForm);

#[derive(Clone, Copy)]
enum ReservedForm {
    /// The matrix takes the f32 activations as they are.
    Floats,
    Q8 {
        first_block: usize,
        blocks_per_row: usize,
        first_sign_table: Option<usize>,
    },
    Amx {
        gemm: AmxGemm,
        first_block: usize,
    },
    Int16 {
        format: Int16Tiles,
        first_pair: usize,
    },
}

/// Lets tasks fill [`QuantizedActivations`] side by side.
pub struct ActivationWriter<'a> {
    blocks: SharedSlice<'a, Q8Block>,
    sign_tables: SharedSlice<'a, SignTables>,
    amx_lines: SharedSlice<'a, AmxLine>,
    pairs: SharedSlice<'a, Pair>,
}

impl QuantizedActivations {
    /// Drops all reservations.
    pub fn clear(&mut self) {
        self.reserved = ReservedCounts::default();
    }

    /// Reserves room for `rows` rows, in the form in which `matrix` takes that many.
    pub fn reserve(&mut self, matrix: &PackedMatrix, rows: usize) -> Reservation {
        let reserved = &mut self.reserved;
        if let Some(gemm) = matrix.amx_gemm(rows) {
            let first_block = reserve(&mut reserved.amx_blocks, gemm.activation_blocks(rows));
            return Reservation(ReservedForm::Amx { gemm, first_block });
        }
        if let Some(format) = matrix.int16() {
            let first_pair = reserve(&mut reserved.pairs, rows * format.row_len());
            return Reservation(ReservedForm::Int16 { format, first_pair });
        }
        let Some(format) = matrix.quantized() else { return Reservation(ReservedForm::Floats) };
        let blocks_per_row = format.blocks_per_row();
        let count = rows * blocks_per_row;
        let first_block = reserve(&mut reserved.blocks, count);
        let first_sign_table = format.needs_sign_tables(rows).then(|| reserve(&mut reserved.sign_tables, count));
        Reservation(ReservedForm::Q8 { first_block, blocks_per_row, first_sign_table })
    }

    /// Allocates what has been reserved, for tasks to fill.
    pub fn writer(&mut self) -> ActivationWriter<'_> {
        ActivationWriter {
            blocks: SharedSlice::new(grow_to(&mut self.blocks, self.reserved.blocks)),
            sign_tables: SharedSlice::new(grow_to(&mut self.sign_tables, self.reserved.sign_tables)),
            amx_lines: SharedSlice::new(self.amx_blocks.take(BLOCK_SIDE * self.reserved.amx_blocks)),
            pairs: SharedSlice::new(self.pairs.take(self.reserved.pairs)),
        }
    }

    /// A filled reservation as the input of a matmul. `floats` are the same rows before they were quantised.
    pub fn input<'a>(&'a self, reservation: Reservation, floats: Lhs<'a>) -> MatmulInput<'a> {
        let mut input = MatmulInput { floats, blocks: &[], sign_tables: &[], amx_blocks: &[], pairs: &[] };
        match reservation.0 {
            ReservedForm::Floats => {}
            ReservedForm::Q8 { first_block, blocks_per_row, first_sign_table } => {
                let count = floats.rows * blocks_per_row;
                input.blocks = &self.blocks[first_block..][..count];
                if let Some(first) = first_sign_table {
                    input.sign_tables = &self.sign_tables[first..][..count];
                }
            }
            ReservedForm::Amx { gemm, first_block } => {
                input.amx_blocks = self.amx_blocks.get(first_block..first_block + gemm.activation_blocks(floats.rows));
            }
            ReservedForm::Int16 { format, first_pair } => {
                input.pairs = self.pairs.get(first_pair..first_pair + floats.rows * format.row_len());
            }
        }
        input
    }
}

impl ActivationWriter<'_> {
    /// Quantises one row of a reservation that was made for `matrix`.
    ///
    /// # Safety
    /// No other task may write this row.
    pub unsafe fn write_row<S: Simd>(
        &self,
        simd: S,
        matrix: &PackedMatrix,
        reservation: Reservation,
        row: usize,
        x: &[f32],
    ) {
        let blocks = 0..matrix.quantized().map_or(0, |format| format.blocks_per_row());
        // SAFETY: the caller has the whole row to itself.
        unsafe { self.write(simd, matrix, reservation, row, blocks, x) }
    }

    /// Quantises a part of one row, from `first_column` on, which is a multiple of 32. The matrix must have neither
    /// column factors nor refined activations.
    ///
    /// # Safety
    /// No other task may write these groups of this row.
    pub unsafe fn write_columns<S: Simd>(
        &self,
        simd: S,
        matrix: &PackedMatrix,
        reservation: Reservation,
        row: usize,
        first_column: usize,
        x: &[f32],
    ) {
        let blocks = first_column / GROUP..(first_column + x.len()).div_ceil(GROUP);
        // SAFETY: the caller has these groups to itself.
        unsafe { self.write(simd, matrix, reservation, row, blocks, x) }
    }

    /// Quantises `x` into some blocks of a row.
    ///
    /// # Safety
    /// No other task may write those blocks.
    unsafe fn write<S: Simd>(
        &self,
        simd: S,
        matrix: &PackedMatrix,
        reservation: Reservation,
        row: usize,
        blocks: Range<usize>,
        x: &[f32],
    ) {
        match reservation.0 {
            ReservedForm::Floats => {}
            ReservedForm::Q8 { first_block, blocks_per_row, first_sign_table } => {
                let format = matrix.quantized().expect("the reservation was made for this matrix");
                let offset = row * blocks_per_row + blocks.start;
                // SAFETY: reservations do not overlap, and the caller has these blocks of this one to itself.
                let quantized = unsafe { self.blocks.slice_mut(first_block + offset, blocks.len()) };
                format.quantize(simd, x, quantized);
                if let Some(first) = first_sign_table {
                    // SAFETY: each table belongs to one block, which the caller has to itself.
                    let tables = unsafe { self.sign_tables.slice_mut(first + offset, blocks.len()) };
                    fill_sign_tables(simd, quantized, tables);
                }
            }
            ReservedForm::Amx { gemm, first_block } => {
                let first_line = BLOCK_SIDE * first_block + gemm.activation_line(row, blocks.start);
                // SAFETY: reservations do not overlap, and the caller has these groups of this row to itself.
                unsafe { gemm.write_activations(simd, &self.amx_lines, first_line, x, matrix.col_factors()) };
            }
            ReservedForm::Int16 { format, first_pair } => {
                assert_eq!(x.len(), matrix.cols, "these weights take whole rows");
                // SAFETY: reservations do not overlap, and the caller has this whole row to itself.
                let pairs = unsafe { self.pairs.slice_mut(first_pair + row * format.row_len(), format.row_len()) };
                format.quantize_row(simd, x, pairs);
            }
        }
    }
}
