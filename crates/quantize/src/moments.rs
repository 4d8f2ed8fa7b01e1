//! What calibration learns about the inputs of a matrix.

use crate::{
    Result,
    algebra::{damp, product, rows, symmetric},
    blocks::difference,
    matrix::squares,
    regression,
};
use faer::{Accum, Mat, MatMut, MatRef, Par, linalg::matmul::matmul};

/// In a coarse fit, no row counts as longer than this many times the median.
const LONGEST: f64 = 3.0;

/// What a matrix meets, with a row for each token.
pub struct Samples<'a> {
    pub width: usize,
    /// The tokens that ran as one sequence.
    pub window: usize,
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
    /// `x` is rows of `width`.
    pub fn new(x: &[f32], width: usize) -> Self {
        let x = rows(x, width);
        Self::of_gram(symmetric(x.transpose(), x), x.nrows())
    }

    /// The fewer the rows are, the less is believed of how their columns go together.
    fn of_gram(mut second: Mat<f32>, count: usize) -> Self {
        let doubt = 0.1 * second.nrows() as f32 / count as f32;
        damp(&mut second, 0.01 + doubt, 0.001 + 0.1 * doubt);
        Self { second, drift: None, residual: None }
    }

    /// For inputs that stand for the original model's.
    ///
    /// After `coarse` matrices much is missing, and the few tokens with huge activations would decide the whole fit. So
    /// those are shrunk.
    pub fn aimed(Samples { width, window, mut x, original, residual }: Samples, coarse: bool) -> Result<Self> {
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

        let x = rows(&x, width);
        let fitted = regression::fitted_rows(count, window);
        let (seen, held_out) = x.split_at_row(fitted);
        let mut gram = symmetric(seen.transpose(), seen);
        let targets = Vec::from_iter([&missing].into_iter().chain(&missing_residual).map(|y| rows(y, y.len() / count)));
        let mut fits = regression::fit(x, fitted, &gram, &targets)?.into_iter().flatten();
        gram += symmetric(held_out.transpose(), held_out);
        Ok(Self { drift: fits.next(), residual: fits.next(), ..Self::of_gram(gram, count) })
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

    const WIDTH: usize = 64;

    /// By how much a row of ones is moved, as a share of its squared length.
    fn change(x: &[f32], original: &[f32], coarse: bool) -> f64 {
        let samples = Samples { width: WIDTH, window: 32, x: x.into(), original: original.into(), residual: None };
        let mut weights = [1.0; WIDTH];
        Moments::aimed(samples, coarse).unwrap().aim(0, &mut weights);
        squares(&difference(&weights, &[1.0; WIDTH])) / WIDTH as f64
    }

    fn random(seed: u64, tokens: usize) -> Vec<f32> {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..tokens * WIDTH).map(|_| rng.f32() - 0.5).collect()
    }

    /// What is missing is noise, and huge in one token; so the best weights for other texts are the old ones.
    #[test]
    fn no_fit_learns_noise() {
        for (tokens, huge, coarse) in [(96, 1.0, false), (256, 1000.0, false), (256, 1000.0, true)] {
            let x = random(1, tokens);
            let mut original = random(2, tokens);
            original[..WIDTH].iter_mut().for_each(|noise| *noise *= huge);
            original.iter_mut().zip(&x).for_each(|(noise, x)| *noise += x);
            let change = change(&x, &original, coarse);
            assert!(change < 0.05, "{change} for {tokens} tokens");
        }
    }

    #[test]
    fn a_loss_that_every_token_has_is_made_up_for() {
        let x = random(1, 1024);
        let doubled: Vec<f32> = x.iter().map(|x| 2.0 * x).collect();
        assert!((0.9..1.0).contains(&change(&x, &doubled, false)));
    }
}
