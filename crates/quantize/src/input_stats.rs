//! What calibration learns about the inputs of a matrix: their Hessian, and a correction of the weights.
//!
//! GPTQ minimises the error of a matrix's results on the inputs that it gets. But the matrices before it have been
//! quantised too, so those inputs differ from the original model's. The *correction* changes the weights so that the
//! actual inputs give the original's results, as far as a linear map can.

use crate::{
    Result,
    hardware::Multiplier,
    linalg::{self, Damping, difference, gram, row_major, sum_of_squares},
    ridge::{self, Strength},
};
use faer::{Accum, Mat, MatMut, MatRef, Par, linalg::matmul::matmul};
use serde::{Deserialize, Serialize};
use std::{
    any::Any,
    borrow::Cow,
    sync::{Arc, Mutex},
};

/// With [`Outliers::Shrink`], no token's activations count as longer than this many times the median.
const MAX_NORM_OVER_MEDIAN: f64 = 3.0;

/// One value of the model on the same tokens, with a row for each, in the original model and in the one that is being
/// quantised.
#[derive(Serialize, Deserialize)]
pub struct Paired<Rows = Vec<f32>> {
    pub original: Rows,
    pub quantised: Rows,
}

/// What the matrices that share an input meet on the calibration tokens.
pub struct Observations<'a> {
    /// The inputs, in rows of `width`.
    pub inputs: Paired<&'a [f32]>,
    pub width: usize,
    /// The number of tokens that ran as one sequence.
    pub window: usize,
    /// With this, the errors of one matrix's results are fitted, and not those of the inputs.
    pub sole_reader: Option<SoleReader<'a>>,
}

/// The only matrix that reads an input.
pub struct SoleReader<'a> {
    /// Its weights, row by row.
    pub weights: Vec<f32>,
    /// The residual stream, if the matrix's results are added straight to it.
    pub residual: Option<&'a Paired>,
}

impl Observations<'_> {
    /// How much each token counts.
    fn token_scales(&self, outliers: Outliers) -> Vec<f32> {
        let mut token_scales = vec![1.0; self.inputs.quantised.len() / self.width];
        if let Outliers::Shrink = outliers {
            shrink_outliers(self.inputs.quantised, &mut token_scales);
            shrink_outliers(self.inputs.original, &mut token_scales);
            if let Some(SoleReader { residual: Some(residual), .. }) = self.sole_reader {
                shrink_outliers(&residual.original, &mut token_scales);
            }
        }
        token_scales
    }

    /// What the quantised model lacks, with a row for each token: in the inputs, or after their sole reader.
    fn errors(&self, multiplier: Multiplier) -> Result<Vec<f32>> {
        let input_errors = difference(self.inputs.original, self.inputs.quantised);
        let Some(SoleReader { weights, residual }) = &self.sole_reader else { return Ok(input_errors) };
        let by_token =
            multiplier.matmul(row_major(weights, self.width), row_major(&input_errors, self.width).transpose())?;
        let mut errors: Vec<f32> =
            (0..by_token.ncols()).flat_map(|token| by_token.col_as_slice(token)).copied().collect();
        if let Some(Paired { original, quantised }) = residual {
            for (error, stream_error) in errors.iter_mut().zip(difference(original, quantised)) {
                *error += stream_error;
            }
        }
        Ok(errors)
    }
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
    /// What [`factorised`](Self::factorised) has made, each with its block length.
    factorisations: Mutex<Vec<(usize, Arc<dyn Any + Send + Sync>)>>,
}

/// A linear map that predicts the quantised model's errors from the inputs `x` in that model, as `xᵀ · map`.
enum Correction {
    /// `[inputs, inputs]`, for the error of the inputs.
    OfInputs(Mat<f32>),
    /// `[inputs, outputs]`, for the error after their sole reader.
    OfOutputs(Mat<f32>),
}

impl InputStats {
    /// Takes only the Hessian, from inputs with a row for each token.
    pub fn new(inputs: MatRef<f32>) -> Self {
        Self { hessian: damped(gram(inputs), inputs.nrows()), correction: None, factorisations: Mutex::default() }
    }

    /// Takes the Hessian, and fits a correction. There is none if no fit helps on tokens that it has not seen. The
    /// search for its ridge starts from `strength`, and leaves the best one there.
    pub fn with_correction(
        observations: Observations,
        outliers: Outliers,
        strength: &mut Strength,
        multiplier: Multiplier,
    ) -> Result<Self> {
        let token_scales = observations.token_scales(outliers);
        let token_count = token_scales.len();
        let mut x = Cow::from(observations.inputs.quantised);
        let mut errors = observations.errors(multiplier)?;
        if let Outliers::Shrink = outliers {
            scale_rows(x.to_mut(), &token_scales);
            scale_rows(&mut errors, &token_scales);
        }

        let x = row_major(&x, observations.width);
        let errors = row_major(&errors, errors.len() / token_count);
        let training_rows = ridge::training_rows(token_count, observations.window);
        let (training, held_out) = x.split_at_row(training_rows);
        let mut hessian = multiplier.gram(training)?;
        let map = ridge::fit(x, errors, training_rows, hessian.as_ref(), strength, multiplier)?;
        let correction = if observations.sole_reader.is_some() {
            map.map(Correction::OfOutputs)
        } else {
            map.map(Correction::OfInputs)
        };
        multiplier.add_gram(&mut hessian, held_out)?;
        Ok(Self { hessian: damped(hessian, token_count), correction, factorisations: Mutex::default() })
    }

    /// The result of `factorise(hessian, block_len)`. It is made once for each type and block length, and shared by the
    /// matrices that read these inputs.
    pub fn factorised<T: Any + Send + Sync>(
        &self,
        block_len: usize,
        factorise: impl FnOnce(MatRef<f32>, usize) -> Result<T>,
    ) -> Result<Arc<T>> {
        let factorisations = || self.factorisations.lock().expect("nothing panics with the lock");
        for (_, made) in factorisations().iter().filter(|(len, _)| *len == block_len) {
            if let Ok(made) = made.clone().downcast() {
                return Ok(made);
            }
        }
        let made = Arc::new(factorise(self.hessian.as_ref(), block_len)?);
        factorisations().push((block_len, made.clone()));
        Ok(made)
    }

    /// The sum of `rowᵀ · hessian · row`: the squared size of the results that these rows of weights give.
    pub fn output_energy(&self, rows: &[f32]) -> f64 {
        let rows = row_major(rows, self.hessian.nrows());
        let weighted = linalg::matmul(rows, self.hessian.as_ref());
        (0..rows.nrows()).map(|index| f64::from(rows.row(index) * weighted.row(index).transpose())).sum()
    }

    /// Changes whole rows of the matrix, from `first_row` on, to those that come nearest to the original's results.
    pub fn correct_weights(&self, first_row: usize, weights: &mut [f32]) {
        let width = self.hessian.nrows();
        let row_count = weights.len() / width;
        let mut corrected = MatMut::from_column_major_slice_mut(weights, width, row_count);
        match &self.correction {
            None => {}
            Some(Correction::OfInputs(map)) => {
                let original = corrected.to_owned();
                matmul(corrected, Accum::Add, map, original, 1.0, Par::Seq);
            }
            Some(Correction::OfOutputs(map)) => corrected += map.subcols(first_row, row_count),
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

    /// How far the correction moves a row of ones, as a share of its squared length: if the row shares its inputs, and
    /// if it is the first of their sole reader.
    fn correction_sizes(inputs: Paired, outliers: Outliers) -> [f64; 2] {
        let other_rows = random_rows(3, WIDTH / 2).into_iter().map(f32::signum);
        let weights = [1.0; WIDTH].into_iter().chain(other_rows).collect();
        [None, Some(SoleReader { weights, residual: None })].map(|sole_reader| {
            let inputs = Paired { original: &inputs.original[..], quantised: &inputs.quantised[..] };
            let observations = Observations { inputs, width: WIDTH, window: 32, sole_reader };
            let stats =
                InputStats::with_correction(observations, outliers, &mut Strength::default(), Multiplier::default())
                    .unwrap();
            let mut weights = [1.0; WIDTH];
            stats.correct_weights(0, &mut weights);
            sum_of_squares(&difference(&weights, &[1.0; WIDTH])) / WIDTH as f64
        })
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
            let sizes = correction_sizes(Paired { original, quantised }, outliers);
            assert!(sizes.iter().all(|&size| size < 0.05), "{sizes:?} for {tokens} tokens");
        }
    }

    #[test]
    fn a_loss_that_every_token_has_is_made_up_for() {
        let quantised = random_rows(1, 1024);
        let original = quantised.iter().map(|x| 2.0 * x).collect();
        let sizes = correction_sizes(Paired { original, quantised }, Outliers::Keep);
        assert!(sizes.iter().all(|size| (0.9..1.0).contains(size)), "{sizes:?}");
    }

    #[test]
    fn a_factorisation_is_made_once_for_each_type_and_block_length() {
        let stats = InputStats::new(row_major(&random_rows(1, 8), WIDTH));
        assert_eq!(*stats.factorised(16, |_, len| Ok(len)).unwrap(), 16);
        assert_eq!(*stats.factorised(32, |_, len| Ok(len)).unwrap(), 32);
        assert_eq!(*stats.factorised(16, |_, _| Ok("another type")).unwrap(), "another type");
        assert_eq!(*stats.factorised(16, |_, _| Ok(0_usize)).unwrap(), 16);
    }
}
