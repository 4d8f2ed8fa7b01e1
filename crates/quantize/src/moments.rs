//! What calibration learns about the inputs of a matrix.

use crate::{
    Result,
    algebra::{damp, inverse, product, rows, symmetric},
};
use faer::{Accum, Mat, MatMut, MatRef, Par, linalg::matmul::matmul};

pub struct Moments {
    /// `Σ x·xᵀ`, damped: an error `e` in a row of weights costs `eᵀ · second · e`.
    pub second: Mat<f32>,
    /// What the inputs have lost, as far as it is a linear function of them: `original − x ≈ xᵀ · drift`.
    drift: Option<Mat<f32>>,
    /// Likewise for the residual that the results are added to.
    residual: Option<Mat<f32>>,
}

impl Moments {
    /// `x` is rows of `width`. The fewer they are, the less is believed of how their columns go together.
    pub fn new(x: &[f32], width: usize) -> Self {
        let x = rows(x, width);
        let (mut second, doubt) = (symmetric(x.transpose(), x), 0.1 * width as f32 / x.nrows() as f32);
        damp(&mut second, 0.01 + doubt, 0.001 + 0.1 * doubt);
        Self { second, drift: None, residual: None }
    }

    /// For inputs `x` that stand for the original model's, which were `x + missing`.
    pub fn aimed(x: &[f32], width: usize, missing: &[f32], missing_residual: Option<&[f32]>) -> Result<Self> {
        let (moments, x) = (Self::new(x, width), rows(x, width));
        let against = |y: &[f32]| product(x.transpose(), rows(y, y.len() / x.nrows()));
        let (inverse, (drift, residual)) =
            rayon::join(|| inverse(moments.second.as_ref()), || (against(missing), missing_residual.map(against)));
        let inverse = inverse?;
        let fit = |sums: Mat<f32>| product(inverse.as_ref(), sums.as_ref());
        Ok(Self { drift: Some(fit(drift)), residual: residual.map(fit), ..moments })
    }

    /// What rows of errors cost.
    pub fn cost(&self, errors: &[f32]) -> f64 {
        let errors = rows(errors, self.second.nrows()).transpose();
        let weighed = product(self.second.as_ref(), errors);
        (0..errors.ncols()).map(|row| f64::from(errors.col(row).transpose() * weighed.col(row))).sum()
    }

    /// Changes rows of weights, from row `first` on, to those that come nearest to the original model's results.
    pub fn aim(&self, first: usize, weights: &mut [f32]) {
        let Some(drift) = &self.drift else { return };
        let (old, width) = (weights.to_vec(), drift.nrows());
        let mut new = MatMut::from_row_major_slice_mut(weights, old.len() / width, width);
        matmul(new.as_mut(), Accum::Add, rows(&old, width), drift.transpose(), 1.0, Par::Seq);
        if let Some(residual) = &self.residual {
            let own: MatRef<f32> = residual.subcols(first, new.nrows()).transpose();
            new += own;
        }
    }
}
