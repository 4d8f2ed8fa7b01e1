//! Converts a block's weights from their codecs to a format that the unit takes.
//!
//! This is done again for each step, into two buffers, so that the model is never held twice.

use super::unit::{WeightFormat, cut_side};
use half::{f16, slice::HalfFloatSliceExt};
use lowbeam_codec::OpenMatrix;
use lowbeam_plan::WeightId;
use rayon::prelude::*;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Each panel starts at a multiple of so many bytes within its buffer.
const PANEL_ALIGNMENT: usize = 64;

/// A matrix in its own codec, and the format in which it is staged.
pub struct SourceMatrix {
    pub id: WeightId,
    pub format: WeightFormat,
    pub matrix: OpenMatrix,
}

impl SourceMatrix {
    pub fn staged_bytes(&self) -> usize {
        self.matrix.rows() * self.matrix.cols() * self.format.bytes()
    }
}

/// A buffer for the even blocks and one for the odd, so that the next block is staged while the present one runs.
#[derive(Default)]
pub struct DoubleBuffer([Mutex<StagedBlock>; 2]);

impl DoubleBuffer {
    pub fn lock(&self, block: usize) -> MutexGuard<'_, StagedBlock> {
        self.0[block % 2].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One block's weights, as the unit takes them.
#[derive(Default)]
pub struct StagedBlock {
    /// The panels' bytes. They are kept as wider numbers so that they are aligned for f16.
    words: Vec<u64>,
    /// The scale of each row of each panel.
    scales: Vec<f32>,
    panels: HashMap<WeightId, Vec<Panel>>,
}

/// All rows of as many columns of a matrix as the unit takes at once.
pub struct Panel {
    pub format: WeightFormat,
    pub columns: Range<usize>,
    /// Where its weights lie in the block, row after row.
    bytes: Range<usize>,
    /// Where the scales of its rows lie in the block.
    scales: Range<usize>,
}

impl StagedBlock {
    /// Replaces the buffer's contents by these matrices.
    pub fn stage(&mut self, matrices: &[SourceMatrix], longest_side: usize) {
        self.panels.clear();
        let mut bytes_end = 0_usize;
        let mut scales_end = 0;
        for source in matrices {
            let rows = source.matrix.rows();
            let mut panels = Vec::new();
            for columns in cut_side(source.matrix.cols(), longest_side) {
                let bytes_start = bytes_end.next_multiple_of(PANEL_ALIGNMENT);
                bytes_end = bytes_start + rows * columns.len() * source.format.bytes();
                let scales = scales_end..scales_end + rows;
                scales_end = scales.end;
                let panel = Panel { format: source.format, columns, bytes: bytes_start..bytes_end, scales };
                self.fill(&panel, &source.matrix);
                panels.push(panel);
            }
            self.panels.insert(source.id, panels);
        }
    }

    /// A staged matrix's panels, in the order of their columns.
    pub fn panels(&self, id: WeightId) -> &[Panel] {
        &self.panels[&id]
    }

    /// The weights of some rows of a panel.
    pub fn weights(&self, panel: &Panel, rows: &Range<usize>) -> &[u8] {
        let row_bytes = panel.row_bytes();
        let bytes = &bytemuck::cast_slice::<_, u8>(&self.words)[panel.bytes.clone()];
        &bytes[rows.start * row_bytes..rows.end * row_bytes]
    }

    /// For each row of a panel, the factor that turns its staged weights back into the real ones.
    pub fn scales(&self, panel: &Panel) -> &[f32] {
        &self.scales[panel.scales.clone()]
    }

    /// Converts a panel's part of a matrix, and grows the buffer if it must.
    fn fill(&mut self, panel: &Panel, matrix: &OpenMatrix) {
        self.words.resize(self.words.len().max(panel.bytes.end.div_ceil(size_of::<u64>())), 0);
        self.scales.resize(self.scales.len().max(panel.scales.end), 0.0);
        let bytes = &mut bytemuck::cast_slice_mut::<_, u8>(&mut self.words)[panel.bytes.clone()];
        let rows = bytes.par_chunks_mut(panel.row_bytes()).zip(&mut self.scales[panel.scales.clone()]);
        rows.enumerate().for_each_init(
            || vec![0.0; matrix.cols()],
            |decoded, (row, (staged, scale))| {
                matrix.decode_row(row, decoded);
                let weights = &mut decoded[panel.columns.clone()];
                *scale = match panel.format {
                    WeightFormat::Int8 => store_as_int8(weights, staged),
                    WeightFormat::F16 => store_as_f16(weights, staged),
                };
            },
        );
    }
}

impl Panel {
    fn row_bytes(&self) -> usize {
        self.columns.len() * self.format.bytes()
    }
}

/// The greatest magnitude in a row. It is never 0, and it is not finite if some weight is not.
fn peak(weights: &[f32]) -> f32 {
    // Positive floats have the order of their bits, in which NaN is the greatest. `f32::max` would skip it.
    f32::from_bits(weights.iter().map(|weight| weight.abs().to_bits()).fold(f32::MIN_POSITIVE.to_bits(), u32::max))
}

/// Rounds a row to whole 127ths of its peak, and returns its scale.
fn store_as_int8(weights: &[f32], staged: &mut [u8]) -> f32 {
    // Adding 1.5 · 2²³ leaves the nearest whole number in a float's low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let peak = peak(weights);
    for (code, weight) in staged.iter_mut().zip(weights) {
        *code = (weight / peak * 127.0 + ROUNDER).to_bits() as u8;
    }
    // The unit reads the codes as 128ths.
    peak * (128.0 / 127.0)
}

/// Divides a row by a power of two, which loses no bit, stores it, and returns that scale.
fn store_as_f16(weights: &mut [f32], staged: &mut [u8]) -> f32 {
    let scale = peak(weights).log2().ceil().exp2();
    for weight in weights.iter_mut() {
        *weight /= scale;
    }
    bytemuck::cast_slice_mut::<_, f16>(staged).convert_from_f32_slice(weights);
    scale
}
