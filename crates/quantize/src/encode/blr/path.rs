//! One path of a blr matrix, and its refinement by coordinate descent.

use crate::{
    Result,
    linalg::{Damping, gram, matmul, solve, symmetric_matmul},
};
use faer::{Col, ColMut, Mat, MatRef};
use lowbeam_codec::BlrPath;

/// How often the signs of one column are gone through.
const SWEEPS: usize = 3;
/// This keeps a scale that the data does not settle where it is.
const SCALE_DAMPING: Damping = Damping { of_entry: 1e-3, of_mean: 1e-6 };

/// `diag(h) · U · diag(l) · V · diag(g)`.
pub(super) struct Path {
    /// A scale for each row.
    pub h: Col<f32>,
    /// The outer signs, `[rows, rank]`.
    pub u: Mat<f32>,
    /// A scale for each rank.
    pub l: Col<f32>,
    /// The inner signs, `[rank, cols]`.
    pub v: Mat<f32>,
    /// A scale for each column.
    pub g: Col<f32>,
}

/// What a path `P` is to minimise: `trace((T − P) · H · (T − P)ᵀ)`, for a target `T` and the Hessian `H`.
#[derive(Clone, Copy)]
pub(super) struct Objective<'a> {
    pub hessian: MatRef<'a, f32>,
    /// `T · H`, which is all that is needed of the target.
    pub weighted_target: MatRef<'a, f32>,
}

impl Objective<'_> {
    /// `rows · H · rowsᵀ`.
    fn weighted_gram(self, rows: &Mat<f32>) -> Mat<f32> {
        symmetric_matmul(matmul(rows.as_ref(), self.hessian).as_ref(), rows.transpose())
    }
}

impl Path {
    pub fn to_dense(&self) -> Mat<f32> {
        let outer = scale_both(&self.h, self.u.as_ref(), &self.l);
        let inner = scale_cols(self.v.as_ref(), &self.g);
        matmul(outer.as_ref(), inner.as_ref())
    }

    /// Flips the signs of `V` that lower the error, one column at a time.
    ///
    /// As a function of `V`, the error is `⟨rank_gram · V · column_gram, V⟩ − 2⟨linear_term, V⟩` and a constant.
    pub fn flip_inner_signs(&mut self, objective: Objective) {
        let outer = scale_both(&self.h, self.u.as_ref(), &self.l);
        let linear_term = scale_cols(matmul(outer.transpose(), objective.weighted_target).as_ref(), &self.g);
        let rank_gram = gram(outer.as_ref());
        let column_gram = scale_both(&self.g, objective.hessian, &self.g);

        // This is `(V · column_gram)ᵀ`. It couples the columns, and so is kept up to date as signs flip.
        let mut coupling = matmul(column_gram.as_ref(), self.v.transpose());
        for col in 0..self.v.ncols() {
            let old_signs = self.v.col(col).to_owned();
            let mut slope = linear_term.col(col) - &rank_gram * coupling.row(col).transpose().to_owned();
            flip_column(self.v.col_mut(col), slope.as_mut(), &rank_gram, column_gram[(col, col)]);
            for k in 0..old_signs.nrows() {
                if self.v[(k, col)] != old_signs[k] {
                    let step = 2.0 * old_signs[k];
                    faer::zip!(coupling.col_mut(k), column_gram.col(col))
                        .for_each(|faer::unzip!(value, gram_entry)| *value -= step * *gram_entry);
                }
            }
        }
    }

    /// Flips the signs of `U` that lower the error. Its rows do not bear on each other.
    pub fn flip_outer_signs(&mut self, objective: Objective) {
        let inner = scale_both(&self.l, self.v.as_ref(), &self.g);
        let linear_term = scale_cols(matmul(inner.as_ref(), objective.weighted_target.transpose()).as_ref(), &self.h);
        let rank_gram = objective.weighted_gram(&inner);
        let h_squared = Col::from_fn(self.h.nrows(), |row| self.h[row] * self.h[row]);

        // These two have a column for each row of `U`.
        let mut signs = self.u.transpose().to_owned();
        let mut slopes = linear_term - scale_cols(matmul(rank_gram.as_ref(), signs.as_ref()).as_ref(), &h_squared);
        for row in 0..signs.ncols() {
            flip_column(signs.col_mut(row), slopes.col_mut(row), &rank_gram, h_squared[row]);
        }
        self.u = signs.transpose().to_owned();
    }

    /// Refits `l`, `g` and `h` in turn by least squares, each with the others fixed.
    pub fn refit_scales(&mut self, objective: Objective) -> Result<()> {
        let outer = scale_rows(&self.h, self.u.as_ref());
        let outer_gram = gram(outer.as_ref());
        let projected_target = matmul(outer.transpose(), objective.weighted_target);

        let v_g = scale_cols(self.v.as_ref(), &self.g);
        let normal_matrix = hadamard(outer_gram.as_ref(), objective.weighted_gram(&v_g).as_ref());
        self.l = solve_near(normal_matrix, column_dots(projected_target.transpose(), v_g.transpose()), &self.l)?;

        let l_v = scale_rows(&self.l, self.v.as_ref());
        let column_gram = symmetric_matmul(l_v.transpose(), matmul(outer_gram.as_ref(), l_v.as_ref()).as_ref());
        let normal_matrix = hadamard(column_gram.as_ref(), objective.hessian);
        drop(column_gram);
        self.g = solve_near(normal_matrix, column_dots(l_v.as_ref(), projected_target.as_ref()), &self.g)?;

        // Each row has a scale of its own, so these need no system of equations.
        let inner = scale_cols(l_v.as_ref(), &self.g);
        let signs = self.u.transpose();
        let correlations = column_dots(signs, matmul(inner.as_ref(), objective.weighted_target.transpose()).as_ref());
        let norms = column_dots(signs, matmul(objective.weighted_gram(&inner).as_ref(), signs).as_ref());
        self.h = Col::from_fn(norms.nrows(), |row| if norms[row] > 0.0 { correlations[row] / norms[row] } else { 0.0 });
        Ok(())
    }

    /// Gives the three kinds of scale the same largest magnitude, which keeps them in the middle of f16's range.
    pub fn into_stored(self) -> BlrPath {
        let largest = |scales: &Col<f32>| scales.norm_max().max(1e-12);
        let geometric_mean: f32 = [&self.h, &self.l, &self.g].iter().map(|scales| largest(scales).cbrt()).product();
        let balanced = |scales: &Col<f32>| {
            let largest = largest(scales);
            scales.iter().map(|scale| scale / largest * geometric_mean).collect()
        };
        let bits = |signs: &Mat<f32>| signs.row_iter().flat_map(|row| row.iter().map(|&sign| sign > 0.0)).collect();
        BlrPath { h: balanced(&self.h), u: bits(&self.u), l: balanced(&self.l), v: bits(&self.v), g: balanced(&self.g) }
    }
}

/// Flips each sign that lowers a quadratic error, and keeps `slope` up to date. The error's gradient is `−2 · slope`,
/// and its second-order term is `curvature · rank_gram`.
fn flip_column(mut signs: ColMut<f32>, mut slope: ColMut<f32>, rank_gram: &Mat<f32>, curvature: f32) {
    for _ in 0..SWEEPS {
        for k in 0..rank_gram.nrows() {
            // A flip changes the error by four times this.
            let change = signs[k] * slope[k] + curvature * rank_gram[(k, k)];
            if change < 0.0 {
                let step = 2.0 * curvature * signs[k];
                faer::zip!(slope.as_mut(), rank_gram.col(k))
                    .for_each(|faer::unzip!(slope, gram_entry)| *slope += step * *gram_entry);
                signs[k] = -signs[k];
            }
        }
    }
}

/// Solves `normal_matrix · scales = right_side`, damped towards the `old` scales.
fn solve_near(mut normal_matrix: Mat<f32>, right_side: Col<f32>, old: &Col<f32>) -> Result<Col<f32>> {
    let residual = right_side - &normal_matrix * old;
    SCALE_DAMPING.apply(&mut normal_matrix);
    Ok(old + solve(normal_matrix.as_ref(), residual.as_mat())?.col(0))
}

/// The dot product of each column of `a` with the same column of `b`.
fn column_dots(a: MatRef<f32>, b: MatRef<f32>) -> Col<f32> {
    Col::from_fn(a.ncols(), |col| a.col(col).transpose() * b.col(col))
}

/// `a` times `b`, element by element.
fn hadamard(a: MatRef<f32>, b: MatRef<f32>) -> Mat<f32> {
    Mat::from_fn(a.nrows(), a.ncols(), |row, col| a[(row, col)] * b[(row, col)])
}

/// `diag(scales) · matrix`.
pub(super) fn scale_rows(scales: &Col<f32>, matrix: MatRef<f32>) -> Mat<f32> {
    Mat::from_fn(matrix.nrows(), matrix.ncols(), |row, col| scales[row] * matrix[(row, col)])
}

/// `matrix · diag(scales)`.
pub(super) fn scale_cols(matrix: MatRef<f32>, scales: &Col<f32>) -> Mat<f32> {
    Mat::from_fn(matrix.nrows(), matrix.ncols(), |row, col| matrix[(row, col)] * scales[col])
}

/// `diag(row_scales) · matrix · diag(col_scales)`.
fn scale_both(row_scales: &Col<f32>, matrix: MatRef<f32>, col_scales: &Col<f32>) -> Mat<f32> {
    Mat::from_fn(matrix.nrows(), matrix.ncols(), |row, col| row_scales[row] * matrix[(row, col)] * col_scales[col])
}
