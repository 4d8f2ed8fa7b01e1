//! Dense linear algebra whose bits do not depend on the number of threads.

use crate::{Error, Result};
use faer::{
    Accum, Mat, MatMut, MatRef, Par, Side,
    linalg::{
        solvers::DenseSolveCore,
        triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place},
    },
};
use rayon::prelude::*;

/// The columns of a result that one thread computes at a time. Being fixed, it fixes the order of each sum.
const COLUMNS_PER_TASK: usize = 144;
/// The columns of a Cholesky factor that are finished at a time.
const PANEL_COLUMNS: usize = 3 * COLUMNS_PER_TASK;

/// Stands in for a divisor of zero.
pub const TINY: f32 = 1e-30;

/// Views a slice as a matrix whose rows of `width` numbers lie one after another.
pub fn row_major(values: &[f32], width: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(values, values.len() / width, width)
}

/// The matrix whose entries are `entry(row, col)`, filled in parallel.
pub fn from_fn(rows: usize, cols: usize, entry: impl Fn(usize, usize) -> f32 + Sync) -> Mat<f32> {
    let mut result = Mat::zeros(rows, cols);
    for_each_task(result.as_mut(), &|first_col, columns| {
        for (col, column) in (first_col..).zip(columns.col_iter_mut()) {
            for (row, value) in column.iter_mut().enumerate() {
                *value = entry(row, col);
            }
        }
    });
    result
}

/// `a · b`, in parallel.
pub fn matmul(a: MatRef<f32>, b: MatRef<f32>) -> Mat<f32> {
    let mut result = Mat::zeros(a.nrows(), b.ncols());
    for_each_task(result.as_mut(), &|first_col, out| {
        let b_columns = b.subcols(first_col, out.ncols());
        faer::linalg::matmul::matmul(out, Accum::Replace, a, b_columns, 1.0, Par::Seq);
    });
    result
}

/// `a · b` where that is known to be symmetric, in about half the time.
pub fn symmetric_matmul(a: MatRef<f32>, b: MatRef<f32>) -> Mat<f32> {
    let mut result = Mat::zeros(a.nrows(), b.ncols());
    add_to_lower_triangle(result.as_mut(), a, b, 1.0);
    mirror_lower_triangle(result.as_mut());
    result
}

/// `xᵀ · x`.
pub fn gram(x: MatRef<f32>) -> Mat<f32> {
    symmetric_matmul(x.transpose(), x)
}

/// Adds `a` to `sum`, in parallel.
pub fn add(sum: MatMut<f32>, a: MatRef<f32>) {
    for_each_task(sum, &|first_col, mut columns| columns += a.subcols(first_col, columns.ncols()));
}

/// Adds `factor · a · b` to the lower triangle of a square matrix, and to some entries just above it.
pub fn add_to_lower_triangle(sum: MatMut<f32>, a: MatRef<f32>, b: MatRef<f32>, factor: f32) {
    for_each_task(sum, &|first_col, columns| {
        let (_, out) = columns.split_at_row_mut(first_col);
        let (_, a_rows) = a.split_at_row(first_col);
        let b_columns = b.subcols(first_col, out.ncols());
        faer::linalg::matmul::matmul(out, Accum::Add, a_rows, b_columns, factor, Par::Seq);
    });
}

/// Makes a square matrix symmetric, from its lower triangle.
pub fn mirror_lower_triangle(a: MatMut<f32>) {
    let half = a.nrows() / 2;
    if half > 0 {
        let (top_left, top_right, bottom_left, bottom_right) = a.split_at_mut(half, half);
        copy_in_tiles(top_right, bottom_left.as_ref().transpose());
        mirror_lower_triangle(top_left);
        mirror_lower_triangle(bottom_right);
    }
}

/// Copies a matrix by pieces that stay in the cache, whichever way the two are laid out.
pub fn copy_in_tiles(to: MatMut<f32>, from: MatRef<f32>) {
    const TILE_ROWS: usize = 8;
    for_each_task(to, &|first_col, mut columns| {
        for first_row in (0..from.nrows()).step_by(TILE_ROWS) {
            let rows = TILE_ROWS.min(from.nrows() - first_row);
            let tile = from.submatrix(first_row, first_col, rows, columns.ncols());
            columns.as_mut().subrows_mut(first_row, rows).copy_from(tile);
        }
    });
}

/// Calls `task` in parallel on each run of [`COLUMNS_PER_TASK`] columns, with the index of the first.
fn for_each_task(mut matrix: MatMut<f32>, task: &(dyn Fn(usize, MatMut<f32>) + Sync)) {
    let mut tasks = Vec::new();
    for first_col in (0..matrix.ncols()).step_by(COLUMNS_PER_TASK) {
        let col_count = COLUMNS_PER_TASK.min(matrix.ncols());
        let (columns, later_columns) = matrix.split_at_col_mut(col_count);
        matrix = later_columns;
        tasks.push((first_col, columns));
    }
    tasks.into_par_iter().with_max_len(1).for_each(|(first_col, columns)| task(first_col, columns));
}

/// A positive definite matrix as `L · Lᵀ`, with a lower triangular `L`.
pub struct Cholesky(Mat<f32>);

/// Factorises a positive definite matrix in place and in parallel, from its lower triangle. Every matrix here has been
/// damped, so only NaN or infinity makes it fail.
pub fn cholesky(mut a: Mat<f32>) -> Result<Cholesky> {
    let mut rest = a.as_mut();
    while rest.ncols() > 0 {
        let width = PANEL_COLUMNS.min(rest.ncols());
        let (mut corner, mut above, mut below, mut trailing) = rest.split_at_mut(width, width);
        let corner_factor = corner.llt(Side::Lower).map_err(|_| Error::NotFinite)?;
        corner.copy_from(corner_factor.L());
        above.fill(0.0);
        for_each_task(below.as_mut().transpose_mut(), &|_, rows| {
            solve_lower_triangular_in_place(corner_factor.L(), rows, Par::Seq);
        });
        add_to_lower_triangle(trailing.as_mut(), below.as_ref(), below.as_ref().transpose(), -1.0);
        rest = trailing;
    }
    Ok(Cholesky(a))
}

impl Cholesky {
    /// `L`, with zeros above its diagonal.
    pub fn lower(&self) -> MatRef<'_, f32> {
        self.0.as_ref()
    }

    /// `(L · Lᵀ)⁻¹ · b`, in parallel.
    pub fn solve(&self, b: MatRef<f32>) -> Mat<f32> {
        let mut result = Mat::zeros(b.nrows(), b.ncols());
        copy_in_tiles(result.as_mut(), b);
        for_each_task(result.as_mut(), &|_, mut columns| {
            solve_lower_triangular_in_place(self.lower(), columns.as_mut(), Par::Seq);
            solve_upper_triangular_in_place(self.lower().transpose(), columns, Par::Seq);
        });
        result
    }
}

/// `a⁻¹ · b`, for a positive definite `a`.
pub fn solve(a: MatRef<f32>, b: MatRef<f32>) -> Result<Mat<f32>> {
    Ok(cholesky(a.to_owned())?.solve(b))
}

/// `a⁻¹`, for a positive definite `a`.
pub fn inverse(a: MatRef<f32>) -> Result<Mat<f32>> {
    Ok(a.llt(Side::Lower).map_err(|_| Error::NotFinite)?.inverse())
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
    /// What is added to each entry on the diagonal of `a`.
    pub fn amounts(self, a: MatRef<f32>) -> Vec<f32> {
        // Even a matrix of zeros becomes definite.
        const LEAST: f32 = 1e-20;
        let common = (self.of_mean * diagonal_mean(a)).max(LEAST);
        (0..a.nrows()).map(|i| self.of_entry * a[(i, i)] + common).collect()
    }

    pub fn apply(self, a: &mut Mat<f32>) {
        for (i, amount) in self.amounts(a.as_ref()).into_iter().enumerate() {
            a[(i, i)] += amount;
        }
    }
}

/// `a − b`, element by element.
pub fn difference(a: &[f32], b: &[f32]) -> Vec<f32> {
    const MIN_TASK_LEN: usize = 1 << 20;
    a.par_iter().zip(b).with_min_len(MIN_TASK_LEN).map(|(a, b)| a - b).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_factorisation_of_several_panels_is_right_and_does_not_depend_on_the_threads() {
        let size = 2 * PANEL_COLUMNS + 37;
        let mut rng = fastrand::Rng::with_seed(0);
        let x = Mat::from_fn(200, size, |_, _| rng.f32() - 0.5);
        let mut a = gram(x.as_ref());
        assert!((&a - x.transpose() * &x).norm_max() < 1e-3);
        Damping { of_entry: 0.1, of_mean: 0.0 }.apply(&mut a);

        let with_threads = |threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| cholesky(a.clone()).unwrap())
        };
        let factorisation = with_threads(3);
        assert!(factorisation.lower() == with_threads(1).lower());
        assert!((factorisation.lower() - a.llt(Side::Lower).unwrap().L()).norm_max() < 1e-3);
        assert!((&a * factorisation.solve(x.transpose()) - x.transpose()).norm_max() < 1e-3);
    }
}
