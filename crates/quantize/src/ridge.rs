//! Ridge regression whose strength is chosen on held-out rows.
//!
//! A matrix has thousands of inputs, and calibration hardly more tokens. So a plain fit learns them by heart, and ruins
//! the model for any other text.

use crate::{
    Result,
    linalg::{Damping, TINY, cholesky, matmul},
};
use faer::{
    Mat, MatRef,
    linalg::solvers::{DenseSolveCore, Llt, Solve},
};

/// The strengths that may be tried. Each is multiplied by the number of columns over that of training rows.
const STRENGTHS: [f32; 6] = [0.1, 0.3, 1.0, 3.0, 10.0, 100.0];
/// The search tries the strength at this index and the next. It then goes on from the better while the error falls.
const FIRST_STRENGTH: usize = 1;
/// The most held-out rows that are predicted for each strength.
const MAX_VALIDATION_ROWS: usize = 1024;

/// How many of the first rows are trained on, where each `window` rows were one sequence.
///
/// The held-out rows are whole windows where there are enough, so that they include a first token, whose activations
/// are unlike all others. They are the same tokens for every matrix, so no earlier fit has seen them either.
pub fn training_rows(row_count: usize, window: usize) -> usize {
    let held_out = if row_count >= 2 * window { (row_count / 8).max(window) / window * window } else { row_count / 4 };
    row_count - held_out
}

/// For each target `y`, finds the `c` with `y ≈ x · c`. Gives `None` if no fit predicts the held-out rows better than
/// zero does.
///
/// `training_gram` is `xᵀ · x` over the first `training_rows` rows.
pub fn fit(
    x: MatRef<f32>,
    training_rows: usize,
    training_gram: &Mat<f32>,
    targets: &[MatRef<f32>],
) -> Result<Option<Vec<Mat<f32>>>> {
    let validation_rows = (x.nrows() - training_rows).min(MAX_VALIDATION_ROWS);
    if validation_rows == 0 {
        return Ok(None);
    }
    let training_x = x.subrows(0, training_rows);
    let problem = Problem {
        training_rows,
        training_gram,
        cross_products: targets.iter().map(|y| matmul(training_x.transpose(), y.subrows(0, training_rows))).collect(),
        validation_x: x.subrows(training_rows, validation_rows),
        validation_targets: targets.iter().map(|y| y.subrows(training_rows, validation_rows)).collect(),
    };
    let best = problem.search()?;
    if best.validation_error < 1.0 {
        let inverse = best.factorisation.inverse();
        Ok(Some(problem.cross_products.iter().map(|cross| matmul(inverse.as_ref(), cross.as_ref())).collect()))
    } else {
        Ok(None)
    }
}

/// All of a regression that does not depend on the strength.
struct Problem<'a> {
    training_rows: usize,
    training_gram: &'a Mat<f32>,
    /// `xᵀ · y` over the training rows, for each target.
    cross_products: Vec<Mat<f32>>,
    validation_x: MatRef<'a, f32>,
    validation_targets: Vec<MatRef<'a, f32>>,
}

/// The outcome of one strength.
struct Trial {
    /// The factorisation of the Gram matrix with its ridge.
    factorisation: Llt<f32>,
    /// The squared error on the held-out rows as a share of that with no fit, averaged over the targets.
    validation_error: f32,
}

impl Problem<'_> {
    fn search(&self) -> Result<Trial> {
        let (weaker, stronger) = rayon::join(
            || self.try_strength(STRENGTHS[FIRST_STRENGTH]),
            || self.try_strength(STRENGTHS[FIRST_STRENGTH + 1]),
        );
        let weaker = weaker?;
        let stronger = stronger?;
        if stronger.validation_error < weaker.validation_error {
            self.improve(stronger, STRENGTHS[FIRST_STRENGTH + 2..].iter())
        } else {
            self.improve(weaker, STRENGTHS[..FIRST_STRENGTH].iter().rev())
        }
    }

    /// Tries these strengths in turn, for as long as each is better than the last.
    fn improve<'s>(&self, mut best: Trial, strengths: impl Iterator<Item = &'s f32>) -> Result<Trial> {
        for &strength in strengths {
            let trial = self.try_strength(strength)?;
            if trial.validation_error >= best.validation_error {
                break;
            }
            best = trial;
        }
        Ok(best)
    }

    fn try_strength(&self, strength: f32) -> Result<Trial> {
        let ridge = 0.01 + strength * self.validation_x.ncols() as f32 / self.training_rows as f32;
        let mut gram = self.training_gram.clone();
        Damping { of_entry: ridge, of_mean: 0.1 * ridge }.apply(&mut gram);
        let factorisation = cholesky(gram.as_ref())?;

        // The predictions are `x · gram⁻¹ · cross`. Solving for the few held-out rows is cheaper than for each target.
        let solved = factorisation.solve(self.validation_x.transpose());
        let errors = self.validation_targets.iter().zip(&self.cross_products).map(|(&y, cross)| {
            let predictions = matmul(solved.transpose(), cross.as_ref());
            (predictions - y).squared_norm_l2() / y.squared_norm_l2().max(TINY)
        });
        let validation_error = errors.sum::<f32>() / self.validation_targets.len() as f32;
        Ok(Trial { factorisation, validation_error })
    }
}
