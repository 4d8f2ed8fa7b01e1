//! Dense linear algebra whose bits do not depend on the number of threads.

use crate::{Error, Result};
use faer::{
    Accum, Mat, MatRef, Par, Side,
    linalg::solvers::{DenseSolveCore, Llt, Solve},
};
use rayon::prelude::*;

/// The columns of a matmul's result that one thread computes at a time. Being fixed, it fixes the order of each sum.
const COLUMNS_PER_TASK: usize = 144;

/// Stands in for a divisor of zero.
pub const TINY: f32 = 1e-30;

/// Views a slice as a matrix whose rows of `width` numbers lie one after another.
pub fn row_major(values: &[f32], width: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(values, values.len() / width, width)
}

/// `a · b`, in parallel.
pub fn matmul(a: MatRef<f32>, b: MatRef<f32>) -> Mat<f32> {
    matmul_region(a, b, Region::Whole)
}

/// `a · b` where that is known to be symmetric, in about half the time.
pub fn symmetric_matmul(a: MatRef<f32>, b: MatRef<f32>) -> Mat<f32> {
    let mut result = matmul_region(a, b, Region::LowerTriangle);
    for col in 0..result.ncols() {
        for row in 0..col {
            result[(row, col)] = result[(col, row)];
        }
    }
    result
}

/// `xᵀ · x`.
pub fn gram(x: MatRef<f32>) -> Mat<f32> {
    symmetric_matmul(x.transpose(), x)
}

/// The part of a result that must be computed.
#[derive(Clone, Copy)]
enum Region {
    Whole,
    LowerTriangle,
}

fn matmul_region(a: MatRef<f32>, b: MatRef<f32>, region: Region) -> Mat<f32> {
    let mut result = Mat::zeros(a.nrows(), b.ncols());
    let mut unassigned = result.as_mut();
    let mut tasks = Vec::new();
    for first_col in (0..b.ncols()).step_by(COLUMNS_PER_TASK) {
        let col_count = COLUMNS_PER_TASK.min(unassigned.ncols());
        let (columns, later_columns) = unassigned.split_at_col_mut(col_count);
        unassigned = later_columns;
        let first_row = match region {
            Region::Whole => 0,
            Region::LowerTriangle => first_col,
        };
        let (_, out) = columns.split_at_row_mut(first_row);
        let (_, a_rows) = a.split_at_row(first_row);
        tasks.push((out, a_rows, b.subcols(first_col, col_count)));
    }
    tasks.into_par_iter().with_max_len(1).for_each(|(out, a_rows, b_columns)| {
        faer::linalg::matmul::matmul(out, Accum::Replace, a_rows, b_columns, 1.0, Par::Seq);
    });
    result
}

/// The Cholesky factorisation of a positive definite matrix. Every matrix here has been damped, so only NaN or infinity
/// makes it fail.
pub fn cholesky(a: MatRef<f32>) -> Result<Llt<f32>> {
    a.llt(Side::Lower).map_err(|_| Error::not_finite())
}

/// `a⁻¹ · b`, for a positive definite `a`.
pub fn solve(a: MatRef<f32>, b: MatRef<f32>) -> Result<Mat<f32>> {
    Ok(cholesky(a)?.solve(b))
}

/// `a⁻¹`, for a positive definite `a`.
pub fn inverse(a: MatRef<f32>) -> Result<Mat<f32>> {
    Ok(cholesky(a)?.inverse())
}

pub fn diagonal_mean(a: MatRef<f32>) -> f32 {
    (0..a.nrows()).map(|i| a[(i, i)] / a.nrows() as f32).sum()
}

/// What is added to each entry on the diagonal of a Gram matrix, to make it positive definite.
#[derive(Clone, Copy)]
pub struct Damping {
    /// A share of the entry itself.
    pub of_entry: f32,
    /// A share of the diagonal's mean, like GPTQ's `percdamp`.
    pub of_mean: f32,
}

impl Damping {
    pub fn apply(self, a: &mut Mat<f32>) {
        // Even a matrix of zeros becomes definite.
        const LEAST: f32 = 1e-20;
        let common = (self.of_mean * diagonal_mean(a.as_ref())).max(LEAST);
        for i in 0..a.nrows() {
            a[(i, i)] += self.of_entry * a[(i, i)] + common;
        }
    }
}

/// `a − b`, element by element.
pub fn difference(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

/// Sums in eight interleaved parts, which the compiler vectorises.
pub fn sum_of_squares(values: &[f32]) -> f64 {
    const LANES: usize = 8;
    let square = |x: f32| f64::from(x) * f64::from(x);
    let (chunks, tail) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for chunk in chunks {
        sums = std::array::from_fn(|lane| sums[lane] + square(chunk[lane]));
    }
    sums.into_iter().chain(tail.iter().map(|&x| square(x))).sum()
}
