//! What calibration learns about the inputs of a matrix: their Hessian, and a correction of the weights.
//!
//! GPTQ minimises the error of a matrix's results on the inputs that it gets. But the matrices before it have been
//! quantised too, so those inputs differ from the original model's. The *correction* changes the weights so that the
//! actual inputs give the original's results, as far as a linear map can.

use crate::{
    Result,
    linalg::{self, Damping, difference, gram, row_major, sum_of_squares},
    ridge,
};
use faer::{Accum, Mat, MatMut, Par, linalg::matmul::matmul};

/// With [`Outliers::Shrink`], no token's activations count as longer than this many times the median.
const MAX_NORM_OVER_MEDIAN: f64 = 3.0;

/// One value of the model on the same tokens, with a row for each, in the original model and in the one that is being
/// quantised.
pub struct Paired {
    pub original: Vec<f32>,
    pub quantised: Vec<f32>,
}

impl Paired {
    /// What the quantised model lacks.
    fn error(&self) -> Vec<f32> {
        difference(&self.original, &self.quantised)
    }
}

/// What a matrix meets on the calibration tokens.
pub struct Observations<'a> {
    /// The matrix's inputs, in rows of `width`.
    pub inputs: Paired,
    pub width: usize,
    /// The number of tokens that ran as one sequence.
    pub window: usize,
    /// The residual stream, if the matrix's results are added straight to it.
    pub residual: Option<&'a Paired>,
}

/// What to do about the few tokens with huge activations.
#[derive(Clone, Copy)]
pub enum Outliers {
    Keep,
    /// After coarse quantisation the errors are large, and those tokens would decide the whole fit.
    Shrink,
}

pub struct InputStats {
    /// `Σ x·xᵀ` over the inputs `x`, damped. An error `e` in a row of weights costs `eᵀ · hessian · e`.
    pub hessian: Mat<f32>,
    correction: Option<Correction>,
}

/// Linear maps that predict the quantised model's errors from the matrix's inputs `x` in that model.
struct Correction {
    /// `[inputs, inputs]`: the error of the inputs is about `xᵀ · input_error`.
    input_error: Mat<f32>,
    /// `[inputs, outputs]`: the error of the residual stream is about `xᵀ · residual_error`.
    residual_error: Option<Mat<f32>>,
}

impl InputStats {
    /// Takes only the Hessian, from inputs in rows of `width`.
    pub fn new(inputs: &[f32], width: usize) -> Self {
        let inputs = row_major(inputs, width);
        Self { hessian: damped(gram(inputs), inputs.nrows()), correction: None }
    }

    /// Takes the Hessian, and fits a correction. There is none if no fit helps on tokens that it has not seen.
    pub fn with_correction(observations: Observations, outliers: Outliers) -> Result<Self> {
        let Observations { inputs, width, window, residual } = observations;
        let token_count = inputs.quantised.len() / width;
        let mut token_scales = vec![1.0; token_count];
        if let Outliers::Shrink = outliers {
            shrink_outliers(&inputs.quantised, &mut token_scales);
            shrink_outliers(&inputs.original, &mut token_scales);
            if let Some(residual) = residual {
                shrink_outliers(&residual.original, &mut token_scales);
            }
        }

        let mut errors = vec![inputs.error()];
        errors.extend(residual.map(Paired::error));
        let mut x = inputs.quantised;
        drop(inputs.original);
        scale_rows(&mut x, &token_scales);
        for error in &mut errors {
            scale_rows(error, &token_scales);
        }

        let x = row_major(&x, width);
        let training_rows = ridge::training_rows(token_count, window);
        let (training, held_out) = x.split_at_row(training_rows);
        let mut hessian = gram(training);
        let targets: Vec<_> = errors.iter().map(|error| row_major(error, error.len() / token_count)).collect();
        let correction = ridge::fit(x, training_rows, &hessian, &targets)?.map(|mut maps| {
            let input_error = maps.remove(0);
            Correction { input_error, residual_error: maps.pop() }
        });
        hessian += gram(held_out);
        Ok(Self { hessian: damped(hessian, token_count), correction })
    }

    /// The sum of `rowᵀ · hessian · row`: the squared size of the results that these rows of weights give.
    pub fn output_energy(&self, rows: &[f32]) -> f64 {
        let columns = row_major(rows, self.hessian.nrows()).transpose();
        let weighted = linalg::matmul(self.hessian.as_ref(), columns);
        (0..columns.ncols()).map(|index| f64::from(columns.col(index).transpose() * weighted.col(index))).sum()
    }

    /// Changes whole rows of the matrix, from `first_row` on, to those that come nearest to the original's results.
    pub fn correct_weights(&self, first_row: usize, weights: &mut [f32]) {
        let Some(Correction { input_error, residual_error }) = &self.correction else { return };
        let original = weights.to_vec();
        let width = input_error.nrows();
        let row_count = original.len() / width;
        let mut corrected = MatMut::from_row_major_slice_mut(weights, row_count, width);
        matmul(corrected.as_mut(), Accum::Add, row_major(&original, width), input_error.transpose(), 1.0, Par::Seq);
        if let Some(residual_error) = residual_error {
            corrected += residual_error.subcols(first_row, row_count).transpose();
        }
    }
}

/// The fewer tokens there are for each column, the more the Hessian is damped: its correlations are then partly chance.
fn damped(mut hessian: Mat<f32>, token_count: usize) -> Mat<f32> {
    let extra = 0.1 * hessian.nrows() as f32 / token_count as f32;
    Damping { of_entry: 0.01 + extra, of_mean: 0.001 + 0.1 * extra }.apply(&mut hessian);
    hessian
}

/// Lowers each token's scale to what brings the norm of its row within [`MAX_NORM_OVER_MEDIAN`].
fn shrink_outliers(activations: &[f32], token_scales: &mut [f32]) {
    let width = activations.len() / token_scales.len();
    let norms: Vec<f64> = activations.chunks(width).map(|row| sum_of_squares(row).sqrt()).collect();
    let median = *norms.clone().select_nth_unstable_by(norms.len() / 2, f64::total_cmp).1;
    if median > 0.0 {
        for (scale, norm) in token_scales.iter_mut().zip(norms) {
            *scale = scale.min((MAX_NORM_OVER_MEDIAN * median / norm) as f32);
        }
    }
}

fn scale_rows(values: &mut [f32], row_scales: &[f32]) {
    let width = values.len() / row_scales.len();
    for (row, scale) in values.chunks_mut(width).zip(row_scales) {
        for value in row {
            *value *= scale;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WIDTH: usize = 64;

    /// How far the correction moves a row of ones, as a share of its squared length.
    fn correction_size(inputs: Paired, outliers: Outliers) -> f64 {
        let observations = Observations { inputs, width: WIDTH, window: 32, residual: None };
        let mut weights = [1.0; WIDTH];
        InputStats::with_correction(observations, outliers).unwrap().correct_weights(0, &mut weights);
        sum_of_squares(&difference(&weights, &[1.0; WIDTH])) / WIDTH as f64
    }

    fn random_rows(seed: u64, tokens: usize) -> Vec<f32> {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..tokens * WIDTH).map(|_| rng.f32() - 0.5).collect()
    }

    /// The inputs' error is noise, and huge in one token. So the best weights for other texts are the old ones.
    #[test]
    fn no_fit_learns_noise() {
        for (tokens, first_token_scale, outliers) in
            [(96, 1.0, Outliers::Keep), (256, 1000.0, Outliers::Keep), (256, 1000.0, Outliers::Shrink)]
        {
            let quantised = random_rows(1, tokens);
            let mut noise = random_rows(2, tokens);
            scale_rows(&mut noise[..WIDTH], &[first_token_scale]);
            let original = noise.iter().zip(&quantised).map(|(noise, x)| noise + x).collect();
            let size = correction_size(Paired { original, quantised }, outliers);
            assert!(size < 0.05, "{size} for {tokens} tokens");
        }
    }

    #[test]
    fn a_loss_that_every_token_has_is_made_up_for() {
        let quantised = random_rows(1, 1024);
        let original = quantised.iter().map(|x| 2.0 * x).collect();
        assert!((0.9..1.0).contains(&correction_size(Paired { original, quantised }, Outliers::Keep)));
    }
}
