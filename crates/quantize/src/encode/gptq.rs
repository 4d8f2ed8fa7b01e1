//! Rounding that feeds each error forward into the weights not yet rounded (GPTQ; Frantar et al., 2022).
//!
//! Errors `e` in a row of weights cost `eᵀ · H · e`, where `H` is the Hessian. With `H = Fᵀ · D · F`, `F` unit lower
//! triangular and `D` diagonal, that is `Σ D[k] · (F·e)[k]²`, and term `k` depends only on the errors up to `k`. So
//! each weight is rounded to cancel what came before it.
//!
//! The columns with the largest inputs go first, as in GPTQ's act-order. But the columns of a block share a scale and
//! are rounded together, so it is the blocks that are sorted, and the columns within each.

use crate::{
    Result,
    linalg::{cholesky, from_fn},
};
use faer::{Accum, Mat, MatRef, Par, linalg::matmul::matmul, linalg::triangular_solve};
use lowbeam_codec::{Band, Metric};
use rayon::prelude::*;

/// The factorised Hessian of one linear input.
pub struct Gptq {
    block_len: usize,
    /// The blocks of a row, in the order of their rounding.
    blocks: Vec<ColumnBlock>,
}

/// The columns that share a scale, with their parts of `D` and `F`. All is in the order of rounding.
struct ColumnBlock {
    columns: Vec<usize>,
    /// Its entries of `D`.
    importance: Vec<f32>,
    /// Its square on the diagonal of `F`, row by row.
    inner_feedback: Vec<f32>,
    /// `[block_len, earlier columns]`: from the errors of all earlier blocks to the change of its weights.
    outer_feedback: Mat<f32>,
}

impl Gptq {
    pub fn new(hessian: MatRef<f32>, block_len: usize) -> Result<Self> {
        let width = hessian.nrows();
        let order = rounding_order(hessian, block_len);

        // If the Hessian is reversed in both directions, its Cholesky factor is `√D · F`, transposed and reversed.
        let reverse = |k: usize| width - 1 - k;
        let reversed_hessian = from_fn(width, width, |i, j| hessian[(order[reverse(i)], order[reverse(j)])]);
        let factorisation = cholesky(reversed_hessian)?;
        let lower = factorisation.lower();
        let sqrt_d = |k: usize| lower[(reverse(k), reverse(k))];
        let f = |k: usize, j: usize| if j <= k { lower[(reverse(j), reverse(k))] / sqrt_d(k) } else { 0.0 };

        let block_at = |first: usize| {
            let entry = |index: usize| f(first + index / block_len, first + index % block_len);
            let inner_feedback: Vec<f32> = (0..block_len * block_len).map(entry).collect();
            // Earlier errors `e` add `F_outer · e` to the block's terms, as if its weights moved by
            // `F_inner⁻¹ · F_outer · e`.
            let mut outer_feedback = Mat::from_fn(block_len, first, |k, j| f(first + k, j));
            let inner = MatRef::from_row_major_slice(&inner_feedback, block_len, block_len);
            triangular_solve::solve_unit_lower_triangular_in_place(inner, outer_feedback.as_mut(), Par::Seq);
            ColumnBlock {
                columns: order[first..first + block_len].into(),
                importance: (first..first + block_len).map(|k| sqrt_d(k).powi(2)).collect(),
                inner_feedback,
                outer_feedback,
            }
        };
        Ok(Self { block_len, blocks: (0..width).into_par_iter().step_by(block_len).map(block_at).collect() })
    }

    /// Rounds every block of every row of the band.
    pub fn round(&self, band: &mut Band) {
        let values = band.values().to_vec();
        self.round_rows(&values, |row, columns, weights, metric| band.round(row, columns, weights, metric));
    }

    /// Has every block of these rows rounded. `round_block` gets a row's index, the block's columns and their weights
    /// with the errors fed in, which it must replace by their rounded values.
    pub fn round_rows(&self, values: &[f32], mut round_block: impl FnMut(usize, &[usize], &mut [f32], Metric)) {
        let width = self.block_len * self.blocks.len();
        let rows = values.len() / width;
        // These two have a column for each row of weights, and are in the order of rounding.
        let mut errors = Mat::<f32>::zeros(width, rows);
        let mut adjusted_weights = Mat::<f32>::zeros(self.block_len, rows);
        for ColumnBlock { columns, importance, inner_feedback, outer_feedback } in &self.blocks {
            let done = outer_feedback.ncols();
            matmul(adjusted_weights.as_mut(), Accum::Replace, outer_feedback, errors.subrows(0, done), 1.0, Par::Seq);
            for row in 0..rows {
                let weights = adjusted_weights.col_as_slice_mut(row);
                let block_errors = &mut errors.col_as_slice_mut(row)[done..];
                for (k, column) in columns.iter().enumerate() {
                    let original = values[row * width + column];
                    weights[k] += original;
                    block_errors[k] = original;
                }
                round_block(row, columns, weights, Metric { importance, feedback: inner_feedback });
                for (error, rounded) in block_errors.iter_mut().zip(weights) {
                    *error -= *rounded;
                }
            }
        }
    }
}

/// All columns, with each block's sorted by the Hessian's diagonal, and the blocks by their largest entry of it.
fn rounding_order(hessian: MatRef<f32>, block_len: usize) -> Vec<usize> {
    let larger_first = |&a: &usize, &b: &usize| hessian[(b, b)].total_cmp(&hessian[(a, a)]);
    let columns: Vec<usize> = (0..hessian.nrows()).collect();
    let mut blocks: Vec<Vec<usize>> = columns.chunks(block_len).map(Vec::from).collect();
    for block in &mut blocks {
        block.sort_by(larger_first);
    }
    blocks.sort_by(|a, b| larger_first(&a[0], &b[0]));
    blocks.concat()
}
