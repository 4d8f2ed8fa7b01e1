//! Matrix products and solutions whose bits do not depend on the number of threads.

use crate::{Error, Result};
use faer::{
    Accum, Mat, MatRef, Par, Side, linalg::matmul::matmul, linalg::solvers::DenseSolveCore, linalg::solvers::Solve,
};
use rayon::prelude::*;

/// The columns of a result that one thread makes at a time.
const COLUMNS: usize = 144;

pub fn product(a: MatRef<f32>, b: MatRef<f32>) -> Mat<f32> {
    multiply(a, b, false)
}

/// A product that is known to be symmetric, in about half the time.
pub fn symmetric(a: MatRef<f32>, b: MatRef<f32>) -> Mat<f32> {
    let mut result = multiply(a, b, true);
    (0..result.ncols()).for_each(|j| (0..j).for_each(|i| result[(i, j)] = result[(j, i)]));
    result
}

fn multiply(a: MatRef<f32>, b: MatRef<f32>, only_lower: bool) -> Mat<f32> {
    let mut result = Mat::zeros(a.nrows(), b.ncols());
    let (mut rest, mut parts) = (result.as_mut(), Vec::new());
    for first in (0..b.ncols()).step_by(COLUMNS) {
        let count = COLUMNS.min(rest.ncols());
        let (part, later) = rest.split_at_col_mut(count);
        let skipped = if only_lower { first } else { 0 };
        parts.push((part.split_at_row_mut(skipped).1, a.split_at_row(skipped).1, b.subcols(first, count)));
        rest = later;
    }
    parts.into_par_iter().with_max_len(1).for_each(|(part, a, b)| matmul(part, Accum::Replace, a, b, 1.0, Par::Seq));
    result
}

/// Rows of so many numbers, one after another.
pub fn rows(values: &[f32], width: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(values, values.len() / width, width)
}

/// The lower factor of a positive definite matrix.
pub fn cholesky(a: MatRef<f32>) -> Result<Mat<f32>> {
    Ok(a.llt(Side::Lower).map_err(|_| not_finite())?.L().to_owned())
}

/// `a⁻¹ · b`, for a positive definite `a`.
pub fn solve(a: MatRef<f32>, b: MatRef<f32>) -> Result<Mat<f32>> {
    Ok(a.llt(Side::Lower).map_err(|_| not_finite())?.solve(b))
}

/// `a⁻¹`, for a positive definite `a`.
pub fn inverse(a: MatRef<f32>) -> Result<Mat<f32>> {
    Ok(a.llt(Side::Lower).map_err(|_| not_finite())?.inverse())
}

/// Raises the diagonal by a share of itself and by one of its mean, which makes a sum of outer products definite.
pub fn damp(a: &mut Mat<f32>, own: f32, common: f32) {
    let mean = (0..a.nrows()).map(|i| a[(i, i)] / a.nrows() as f32).sum::<f32>();
    (0..a.nrows()).for_each(|i| a[(i, i)] += own * a[(i, i)] + (common * mean).max(1e-20));
}

/// Damped matrices fail to factor only then.
pub fn not_finite() -> Error {
    Error::model("the model computed NaN or infinity: check it with `lowbeam verify`, or download it again")
}
