//! Error feedback for trellis rows (LDLQ; Chee et al., 2023), in the rotated basis and in the columns' own order.
//!
//! As in `gptq`, the Hessian is `Fᵀ · D · F`, and each column's target is its weight plus `F` times the errors so far.

use super::beam::{BLOCK_LEN, BLOCK_SYMBOLS, Beam, BlockInput, BlockMetric};
use crate::{
    Result,
    linalg::{cholesky, row_major},
};
use faer::{Accum, Mat, MatRef, Par, linalg::matmul::matmul};
use half::f16;
use lowbeam_codec::{InputTransform, Trellis, TrellisRow};
use rayon::prelude::*;

/// The factorised Hessian of the matrices that share an input. It serves every width of trellis.
pub struct Ldlq {
    pub rotation: InputTransform,
    blocks: Vec<ColumnBlock>,
}

struct ColumnBlock {
    /// Its entries of `D`, whose mean over the row is 1, and its columns of `F` down to the end of the next block.
    metric: BlockMetric,
    /// `[BLOCK_LEN, decided columns]`: its rows of `F`, up to the start of the block before.
    far_feedback: Mat<f32>,
}

/// A row to encode.
#[derive(Clone, Copy)]
pub struct RowInput<'a> {
    /// These are in the rotated basis.
    pub weights: &'a [f32],
    pub scale: f16,
}

pub struct RoundedRow {
    pub row: TrellisRow,
    /// Its errors' cost by the Hessian, up to a factor that all rows share.
    pub loss: f64,
}

impl Ldlq {
    pub fn new(hessian: MatRef<f32>) -> Result<Self> {
        let width = hessian.nrows();
        let rotation = Trellis::rotation(width)?;
        let rotated =
            rotate_rows(row_major(&rotate_rows(hessian.transpose(), &rotation), width).transpose(), &rotation);

        // If the Hessian is reversed in both directions, its Cholesky factor is `√D · F`, transposed and reversed.
        let factorisation = cholesky(row_major(&rotated, width).transpose().reverse_rows_and_cols().to_owned())?;
        drop(rotated);
        let scaled_f = factorisation.lower().reverse_rows_and_cols().transpose();
        let d = |k: usize| scaled_f[(k, k)].powi(2);
        let f = |k: usize, j: usize| if j < k && k < width { scaled_f[(k, j)] / scaled_f[(k, k)] } else { 0.0 };
        let mean_d = (0..width).map(|k| d(k) / width as f32).sum::<f32>();

        let block_at = |first: usize| ColumnBlock {
            metric: BlockMetric {
                importance: std::array::from_fn(|k| d(first + k) / mean_d),
                feedback: std::array::from_fn(|j| std::array::from_fn(|k| f(first + k, first + j))),
            },
            far_feedback: Mat::from_fn(BLOCK_LEN, first.saturating_sub(BLOCK_LEN), |k, j| f(first + k, j)),
        };
        let blocks = (0..width).into_par_iter().step_by(BLOCK_LEN).map(block_at).collect();
        Ok(Self { rotation, blocks })
    }

    /// Finds the symbols of some rows, on one thread.
    pub fn round(&self, trellis: Trellis, rows: &[RowInput]) -> Vec<RoundedRow> {
        // Twice the paths lower the error by about 4%, and take twice the time. That pays where symbols are few.
        if trellis.bits() <= 2.5 { self.round_with::<32>(trellis, rows) } else { self.round_with::<16>(trellis, rows) }
    }

    fn round_with<const PATHS: usize>(&self, trellis: Trellis, rows: &[RowInput]) -> Vec<RoundedRow> {
        let mut searches: Vec<_> = rows.iter().map(|&input| RowSearch::<PATHS>::new(trellis, input)).collect();
        // These two have a column for each row of weights, and are in codes.
        let mut errors = Mat::<f32>::zeros(self.rotation.width(), rows.len());
        let mut far_shifts = Mat::<f32>::zeros(BLOCK_LEN, rows.len());
        for (index, ColumnBlock { metric, far_feedback }) in self.blocks.iter().enumerate() {
            let decided = errors.subrows(0, far_feedback.ncols());
            matmul(far_shifts.as_mut(), Accum::Replace, far_feedback, decided, 1.0, Par::Seq);
            for (row, search) in searches.iter_mut().enumerate() {
                let weights = search.weights_in_codes(index);
                let targets = std::array::from_fn(|col| weights[col] + far_shifts[(col, row)]);
                let symbols = search.beam.advance(&BlockInput { weights, targets }, metric);
                if index > 0 {
                    search.decide(symbols, errors.col_as_slice_mut(row));
                }
            }
        }
        searches.into_iter().map(RowSearch::finish).collect()
    }
}

struct RowSearch<'a, const PATHS: usize> {
    trellis: Trellis,
    input: RowInput<'a>,
    beam: Beam<PATHS>,
    /// The symbols that are decided, and the window of the last.
    symbols: Vec<u16>,
    window: u32,
}

impl<'a, const PATHS: usize> RowSearch<'a, PATHS> {
    fn new(trellis: Trellis, input: RowInput<'a>) -> Self {
        let symbols = Vec::with_capacity(input.weights.len() / 2);
        Self { trellis, input, beam: Beam::new(trellis), symbols, window: 0 }
    }

    fn weights_in_codes(&self, block: usize) -> [f32; BLOCK_LEN] {
        let scale = self.input.scale.to_f32();
        let codes_per_weight = if scale == 0.0 { 0.0 } else { scale.recip() };
        self.input.weights.as_chunks().0[block].map(|weight| weight * codes_per_weight + f32::from(Trellis::ZERO_CODE))
    }

    /// Appends a block's symbols, and writes its part of the row's errors.
    fn decide(&mut self, symbols: [u16; BLOCK_SYMBOLS], errors: &mut [f32]) {
        let block = self.symbols.len() / BLOCK_SYMBOLS;
        let errors: &mut [f32; BLOCK_LEN] = &mut errors.as_chunks_mut().0[block];
        *errors = self.weights_in_codes(block);
        for (symbol, [first, second]) in symbols.into_iter().zip(errors.as_chunks_mut().0) {
            self.window = self.trellis.next_window(self.window, symbol.into());
            let codes = self.trellis.codes(self.window);
            *first -= f32::from(codes[0]);
            *second -= f32::from(codes[1]);
        }
        self.symbols.extend(symbols);
    }

    fn finish(mut self) -> RoundedRow {
        let (last_symbols, cost) = self.beam.finish();
        self.symbols.extend(last_symbols);
        let scale = self.input.scale;
        RoundedRow { row: TrellisRow { symbols: self.symbols, scale }, loss: f64::from(cost) * scale.to_f64().powi(2) }
    }
}

/// The rotated rows of a matrix, one after another.
fn rotate_rows(matrix: MatRef<f32>, rotation: &InputTransform) -> Vec<f32> {
    // So many rows are copied together, which is fast whichever way the matrix lies.
    const ROWS_PER_TASK: usize = 16;
    let width = matrix.ncols();
    let mut rotated = vec![0.0; matrix.nrows() * width];
    rotated.par_chunks_mut(ROWS_PER_TASK * width).enumerate().for_each(|(task, out)| {
        let rows = matrix.subrows(task * ROWS_PER_TASK, out.len() / width).transpose().to_owned();
        for (row, out) in out.chunks_mut(width).enumerate() {
            rotation.apply(rows.col_as_slice(row), out);
        }
    });
    rotated
}
