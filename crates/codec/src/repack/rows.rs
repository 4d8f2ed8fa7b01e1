//! Makes the repacked payload of some rows, in parallel.

use super::{
    CodeLayout, Repacker, Zeros,
    codes::{pack_signed_bytes, split_gguf_nvfp4},
    scales::{BlockValues, Decoded, row_factor},
    tile::{TILE_ROWS, Tile},
};
use crate::{
    BLOCK_LEN, Codec, IntCodec, Result, ensure,
    layout::repacked::{FP8_BLOCK_LEN, NVFP4_BLOCK_LEN, RowParts},
    row_map::RowMap,
};
use rayon::prelude::*;
use std::ops::Range;

/// The largest E4M3 code that is neither NaN nor negative.
const LARGEST_E4M3: u8 = 0x7e;
/// The most that a min may be after the division by its row's factor. It is what 8-bit codes can make up for.
const MIN_RANGE: f32 = 256.0;

/// One row of the new payload.
struct OutRow<'a> {
    /// The row of the source that it is made from.
    source: usize,
    parts: RowParts<&'a mut [u8]>,
}

/// The memory that a thread keeps from task to task.
#[derive(Default)]
struct Scratch {
    tile: Tile,
    scales: Decoded,
    mins: Decoded,
    zero_points: Vec<u8>,
}

impl Repacker {
    pub fn payload_len(&self, rows: usize) -> usize {
        self.codec.strips_len(rows, self.stack.cols)
    }

    /// The payload of a matrix that has just these rows. Their source pages are released.
    pub fn repack(&self, shown: &RowMap) -> Result<Vec<u8>> {
        self.check_group_indices()?;
        let mut payload = vec![0; self.payload_len(shown.len())];
        let mut rows = self.split_into_rows(shown, &mut payload);
        // In this order, the rows that share a tile or a page of the source are neighbours.
        rows.sort_by_key(|row| row.source);
        let tasks = rows.par_chunk_by_mut(|a, b| a.source / TILE_ROWS == b.source / TILE_ROWS);
        tasks.try_for_each_init(Scratch::default, |scratch, rows| {
            self.write_codes(rows, &mut scratch.tile)?;
            rows.iter_mut().try_for_each(|row| self.write_scales(row, scratch))
        })?;

        let parts = &self.parts;
        let covered = self.code_range(shown.covering_span(0..shown.len()));
        parts.codes.release(if parts.layout.is_transposed() { 0..parts.codes.bytes().len() } else { covered });
        parts.scales.iter().for_each(BlockValues::release);
        parts.zeros.release();
        Ok(payload)
    }

    fn split_into_rows<'a>(&self, shown: &RowMap, payload: &'a mut [u8]) -> Vec<OutRow<'a>> {
        let strips = self.codec.strips(self.stack.cols);
        let (all_main, all_scales) = payload.split_at_mut(shown.len() * strips.main);
        let rows = shown.iter().zip(all_main.chunks_exact_mut(strips.main));
        if self.codec == Codec::Mxfp4 {
            let out_row = |((source, codes), scales)| OutRow {
                source,
                parts: RowParts { factor: &mut [][..], scales, zeros: &mut [][..], codes },
            };
            return rows.zip(all_scales.chunks_exact_mut(strips.scales)).map(out_row).collect();
        }
        let lens = RowParts::lens(self.codec, self.stack.cols);
        rows.map(|(source, bytes)| OutRow { source, parts: lens.split_mut(bytes) }).collect()
    }

    /// Where the codes of these rows lie, in a layout that is not transposed.
    fn code_range(&self, rows: Range<usize>) -> Range<usize> {
        let row_len = self.parts.codes.bytes().len() / (self.stack.matrices * self.stack.rows);
        rows.start * row_len..rows.end * row_len
    }

    /// The rows ascend, and lie in one tile.
    fn write_codes(&self, rows: &mut [OutRow], tile: &mut Tile) -> Result<()> {
        let layout = self.parts.layout;
        let codes = self.parts.codes.bytes();
        let bits = self.parts.element.bits();
        let span = rows[0].source..rows[rows.len() - 1].source + 1;

        if layout.is_transposed() || self.column_order.is_some() {
            tile.load(layout, codes, self.stack, span.start / TILE_ROWS * TILE_ROWS);
            if let Some(order) = &self.column_order {
                tile.reorder(bits, order);
            }
            let mut streams: Vec<_> = rows.iter_mut().map(|row| (row.source, &mut *row.parts.codes)).collect();
            tile.store(&mut streams);
            return Ok(());
        }
        for OutRow { source, parts } in rows {
            let stored = &codes[self.code_range(*source..*source + 1)];
            match layout {
                CodeLayout::SignedBytes => pack_signed_bytes(bits, stored, parts.codes)?,
                CodeLayout::GgufNvfp4 => split_gguf_nvfp4(stored, parts.scales, parts.codes),
                _ => parts.codes.copy_from_slice(stored),
            }
        }
        self.parts.codes.release(self.code_range(span));
        Ok(())
    }

    /// Writes all of a row but its codes.
    fn write_scales(&self, row: &mut OutRow, scratch: &mut Scratch) -> Result<()> {
        let stack = self.stack;
        let factor = match (self.codec, &self.parts.scales) {
            // GGUF's scales came with the codes.
            (_, None) => self.global_factor(row.source, scratch)?,
            (Codec::Int(int), Some(scales)) => self.write_int_scales(int, scales, row, scratch)?,
            (Codec::Fp8, Some(scales)) => {
                scales.read_row(stack, row.source, stack.cols, &mut scratch.scales)?;
                scratch.scales.first()
            }
            (Codec::Fp8Block, Some(scales)) => {
                scales.read_row(stack, row.source, FP8_BLOCK_LEN, &mut scratch.scales)?;
                let factor = row_factor(scales.number, scratch.scales.largest);
                scratch.scales.write_halves(factor, row.parts.scales);
                factor
            }
            (Codec::Nvfp4, Some(scales)) => {
                scales.copy_row(stack, row.source, NVFP4_BLOCK_LEN, row.parts.scales);
                let largest = row.parts.scales.iter().copied().max().unwrap_or(0);
                ensure!(largest <= LARGEST_E4M3, "a scale is NaN or negative; the file is damaged");
                self.global_factor(row.source, scratch)?
            }
            // These are mxfp4 and mxfp8, which any tensor checks for NaN as it is opened.
            (_, Some(scales)) => {
                scales.copy_row(stack, row.source, BLOCK_LEN, row.parts.scales);
                1.0
            }
        };
        if self.codec != Codec::Mxfp4 {
            row.parts.factor.copy_from_slice(&factor.to_le_bytes());
        }
        Ok(())
    }

    /// Writes a row's scales and its zero points or mins, and returns its factor.
    fn write_int_scales(
        &self,
        int: IntCodec,
        scales: &BlockValues,
        row: &mut OutRow,
        scratch: &mut Scratch,
    ) -> Result<f32> {
        let stack = self.stack;
        let [_, groups] = scales.counts(stack);
        let repeats = scales.block[1].div_ceil(int.group());
        scales.read_row(stack, row.source, int.group(), &mut scratch.scales)?;
        let mut factor = row_factor(scales.number, scratch.scales.largest);
        match &self.parts.zeros {
            Zeros::None => {}
            Zeros::Points(points) => {
                points.read_row(int.bits(), row.source, groups, repeats, row.parts.zeros);
                let all_bits = row.parts.zeros.iter().fold(0, |all, &point| all | usize::from(point));
                ensure!(all_bits >> int.bits() == 0, "a zero point is out of range; the file is damaged");
            }
            Zeros::Midpoints(points) => {
                scratch.zero_points.resize(groups, 0);
                points.read_row(int.bits(), row.source, groups, 1, &mut scratch.zero_points);
                ensure!(
                    scratch.zero_points.iter().all(|&point| point == 1 << (int.bits() - 1)),
                    "its zero points are not symmetric, so the config's sym or checkpoint_format is wrong; correct that"
                );
            }
            Zeros::Mins(mins) => {
                mins.read_row(stack, row.source, int.group(), &mut scratch.mins)?;
                factor = row_factor(scales.number, scratch.scales.largest.max(scratch.mins.largest / MIN_RANGE));
                scratch.mins.write_halves(factor, row.parts.zeros);
            }
        }
        scratch.scales.write_halves(factor, row.parts.scales);
        Ok(factor)
    }

    fn global_factor(&self, row: usize, scratch: &mut Scratch) -> Result<f32> {
        let Some(global) = &self.parts.global_scale else { return Ok(1.0) };
        global.values.read_row(self.stack, row, self.stack.cols, &mut scratch.scales)?;
        let value = scratch.scales.first();
        let factor = if global.is_divisor { global.multiplier / value } else { global.multiplier * value };
        ensure!(factor.is_finite(), "its global scale is zero; the file is damaged");
        Ok(factor)
    }
}
