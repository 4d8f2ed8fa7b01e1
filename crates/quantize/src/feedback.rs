//! Rounding that feeds each error forward into the weights not yet rounded (GPTQ; Frantar et al., 2022).
//!
//! With `second = Fᵀ·D·F` and `F` unit lower triangular, a row's cost is `Σ D[k] · (F·e)[k]²`, and term `k` depends only
//! on the errors up to `k`. So each weight is rounded to cancel what came before it. The columns with the largest
//! inputs go first, as far as their groups allow.

use crate::{Result, algebra::cholesky};
use faer::{Accum, Mat, MatRef, Par, linalg::matmul::matmul, linalg::triangular_solve};
use lowbeam_codec::{Band, Metric};

pub struct Feedback {
    groups: Vec<Group>,
}

struct Group {
    columns: Vec<usize>,
    importance: Vec<f32>,
    /// Its own square of `F`, row by row.
    within: Vec<f32>,
    /// From the errors of all earlier groups to the change of its weights.
    earlier: Mat<f32>,
}

impl Feedback {
    pub fn new(second: MatRef<f32>, size: usize) -> Result<Self> {
        let width = second.nrows();
        let larger_first = |&a: &usize, &b: &usize| second[(b, b)].total_cmp(&second[(a, a)]);
        let mut order: Vec<usize> = (0..width).collect();
        let mut groups: Vec<&mut [usize]> = order.chunks_mut(size).collect();
        groups.iter_mut().for_each(|columns| columns.sort_by(larger_first));
        groups.sort_by(|a, b| larger_first(&a[0], &b[0]));
        let order: Vec<usize> = groups.iter().flat_map(|columns| columns.iter().copied()).collect();

        // Cholesky's factor of the reversed matrix is F, transposed and reversed.
        let back = |k: usize| width - 1 - k;
        let lower = cholesky(Mat::from_fn(width, width, |i, j| second[(order[back(i)], order[back(j)])]).as_ref())?;
        let pivot = |k: usize| lower[(back(k), back(k))];
        let factor = |k: usize, j: usize| if j <= k { lower[(back(j), back(k))] / pivot(k) } else { 0.0 };
        let group = |first: usize| {
            let within: Vec<f32> = (0..size * size).map(|at| factor(first + at / size, first + at % size)).collect();
            let mut earlier = Mat::from_fn(size, first, |k, j| factor(first + k, j));
            let square = MatRef::from_row_major_slice(&within, size, size);
            triangular_solve::solve_unit_lower_triangular_in_place(square, earlier.as_mut(), Par::Seq);
            let importance = (first..first + size).map(|k| pivot(k).powi(2)).collect();
            Group { columns: order[first..first + size].into(), importance, within, earlier }
        };
        Ok(Self { groups: (0..width).step_by(size).map(group).collect() })
    }

    pub fn round(&self, band: &mut Band) {
        let (rows, size) = (band.rows(), self.groups[0].columns.len());
        let width = size * self.groups.len();
        // A column for each row of weights.
        let (mut errors, mut changes) = (Mat::<f32>::zeros(width, rows), Mat::<f32>::zeros(size, rows));
        for Group { columns, importance, within, earlier } in &self.groups {
            let first = earlier.ncols();
            matmul(changes.as_mut(), Accum::Replace, earlier, errors.subrows(0, first), 1.0, Par::Seq);
            for row in 0..rows {
                let (weights, errors) = (changes.col_as_slice_mut(row), &mut errors.col_as_slice_mut(row)[first..]);
                for (k, column) in columns.iter().enumerate() {
                    errors[k] = band.values()[row * width + column];
                    weights[k] += errors[k];
                }
                band.round(row, columns, weights, Metric { importance, feedback: within });
                errors.iter_mut().zip(weights).for_each(|(error, rounded)| *error -= *rounded);
            }
        }
    }
}
