//! What calibration learns about the inputs of a matrix.

use crate::{
    Result,
    algebra::{damp, inverse, product, rows, symmetric},
    blocks::difference,
    matrix::squares,
};
use faer::{Accum, Mat, MatMut, MatRef, Par, linalg::matmul::matmul};

/// In a coarse fit, no row counts as longer than this many times the median.
const LONGEST: f64 = 3.0;

/// What a matrix meets, with a row for each token.
pub struct Samples<'a> {
    pub width: usize,
    /// Its inputs in the model that is being encoded, and in the original.
    pub x: Vec<f32>,
    pub original: Vec<f32>,
    /// The residual that its results are added to, in the original and in the other.
    pub residual: Option<(&'a [f32], &'a [f32])>,
}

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

    /// For inputs that stand for the original model's.
    ///
    /// After `coarse` matrices much is missing, and a plain fit learns the text by heart, above all the few tokens with
    /// huge activations. So those are shrunk, and the fit gets a stronger ridge.
    pub fn aimed(Samples { width, mut x, original, residual }: Samples, coarse: bool) -> Result<Self> {
        let count = x.len() / width;
        let mut shares = vec![1.0; count];
        let kinds = [&x[..], &original].into_iter().chain(residual.map(|(original, _)| original));
        kinds.filter(|_| coarse).for_each(|kind| shrink_outliers(kind, &mut shares));
        let (mut missing, mut missing_residual) = (difference(&original, &x), residual.map(|(a, b)| difference(a, b)));
        drop(original);
        for values in [&mut x, &mut missing].into_iter().chain(&mut missing_residual) {
            let width = values.len() / count;
            values.chunks_mut(width).zip(&shares).for_each(|(row, share)| row.iter_mut().for_each(|x| *x *= share));
        }

        let (moments, x) = (Self::new(&x, width), rows(&x, width));
        let ridged = coarse.then(|| {
            let (mut second, doubt) = (moments.second.clone(), width as f32 / count as f32);
            damp(&mut second, doubt, 0.1 * doubt);
            second
        });
        let against = |y: &[f32]| product(x.transpose(), rows(y, y.len() / count));
        let (inverse, (drift, residual)) = rayon::join(
            || inverse(ridged.as_ref().unwrap_or(&moments.second).as_ref()),
            || (against(&missing), missing_residual.as_deref().map(against)),
        );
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

/// Lowers each row's share to what brings it within [`LONGEST`].
fn shrink_outliers(values: &[f32], shares: &mut [f32]) {
    let lengths = Vec::from_iter(values.chunks(values.len() / shares.len()).map(|row| squares(row).sqrt()));
    let median = *lengths.clone().select_nth_unstable_by(lengths.len() / 2, f64::total_cmp).1;
    for (share, length) in shares.iter_mut().zip(lengths).filter(|_| median > 0.0) {
        *share = share.min((LONGEST * median / length) as f32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is missing is noise, and huge in one token; so the best weights for other texts are the old ones.
    #[test]
    fn a_coarse_fit_does_not_learn_noise_from_a_huge_token() {
        let (mut rng, width) = (fastrand::Rng::with_seed(1), 32);
        let [x, mut original] = [(); 2].map(|()| Vec::from_iter((0..128 * width).map(|_| rng.f32() - 0.5)));
        original[..width].iter_mut().for_each(|noise| *noise *= 1000.0);
        original.iter_mut().zip(&x).for_each(|(noise, x)| *noise += x);
        let change = |coarse| {
            let samples = Samples { width, x: x.clone(), original: original.clone(), residual: None };
            let (old, mut new) = (vec![1.0; width], vec![1.0; width]);
            Moments::aimed(samples, coarse).unwrap().aim(0, &mut new);
            squares(&difference(&new, &old)) / squares(&old)
        };
        assert!(change(true) < 0.3 && change(false) > 10.0, "{} and {}", change(true), change(false));
    }
}
