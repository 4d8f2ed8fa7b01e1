//! Ridge regression whose strength is chosen on held-out rows.
//!
//! A matrix has thousands of inputs, and calibration hardly more tokens. So a plain fit learns them by heart, and ruins
//! the model for any other text.
//!
//! With a diagonal penalty `P`, the fit is `(xᵀx + λP)⁻¹ · xᵀy`. That *primal* form solves a system as wide as `x`. The
//! *dual* form, `P⁻¹xᵀ · (x · P⁻¹xᵀ + λI)⁻¹ · y`, is the same fit from a system with an equation for each row.

use crate::{
    Result,
    hardware::Multiplier,
    linalg::{Cholesky, Damping, TINY, cholesky, from_fn, matmul},
};
use faer::{Mat, MatRef};
use serde::{Deserialize, Serialize};

/// The strengths that may be tried. Each is multiplied by the number of columns over that of training rows.
const STRENGTHS: [f32; 6] = [0.1, 0.3, 1.0, 3.0, 10.0, 100.0];
/// The penalty for a ridge of 1.
const PENALTY: Damping = Damping { of_entry: 1.0, of_mean: 0.1 };
/// The most held-out rows that are predicted for each strength.
const MAX_VALIDATION_ROWS: usize = 1024;

/// An index into [`STRENGTHS`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Strength(usize);

impl Default for Strength {
    fn default() -> Self {
        Self(2)
    }
}

/// How many of the first rows are trained on, where each `window` rows were one sequence.
///
/// The held-out rows are whole windows where there are enough, so that they include a first token, whose activations
/// are unlike all others. They are the same tokens for every matrix, so no earlier fit has seen them either.
pub fn training_rows(row_count: usize, window: usize) -> usize {
    let held_out = if row_count >= 2 * window { (row_count / 8).max(window) / window * window } else { row_count / 4 };
    row_count - held_out
}

/// Finds the `c` with `y ≈ x · c`. Gives `None` if no fit predicts the held-out rows better than zero does.
///
/// `training_gram` is `xᵀ · x` over the first `training_rows` rows. The search starts from `strength`, and leaves the
/// best one there.
pub fn fit(
    x: MatRef<f32>,
    y: MatRef<f32>,
    training_rows: usize,
    training_gram: MatRef<f32>,
    strength: &mut Strength,
    multiplier: Multiplier,
) -> Result<Option<Mat<f32>>> {
    let validation_rows = (x.nrows() - training_rows).min(MAX_VALIDATION_ROWS);
    if validation_rows == 0 {
        return Ok(None);
    }
    let x = x.subrows(0, training_rows + validation_rows);
    let (training_x, validation_x) = x.split_at_row(training_rows);
    let (training_y, validation_y) = y.subrows(0, x.nrows()).split_at_row(training_rows);
    let penalty = PENALTY.amounts(training_gram);
    let columns_per_row = x.ncols() as f32 / training_rows as f32;

    if training_rows >= x.ncols() {
        let cross_products = multiplier.matmul(training_x.transpose(), training_y)?;
        let system = System {
            matrix: training_gram,
            penalty: &penalty,
            right_side: cross_products.as_ref(),
            validation_x,
            validation_y,
            columns_per_row,
        };
        return system.solve(strength);
    }

    let column_scales: Vec<f32> = penalty.iter().map(|penalty| penalty.sqrt().recip()).collect();
    let scaled_rows = from_fn(x.ncols(), x.nrows(), |col, row| x[(row, col)] * column_scales[col]);
    let kernel = multiplier.gram(scaled_rows.as_ref())?;
    drop(scaled_rows);
    let (training_kernel, validation_kernel) = kernel.subcols(0, training_rows).split_at_row(training_rows);
    let system = System {
        matrix: training_kernel,
        penalty: &vec![1.0; training_rows],
        right_side: training_y,
        validation_x: validation_kernel,
        validation_y,
        columns_per_row,
    };
    Ok(system.solve(strength)?.map(|row_weights| {
        let unscaled = matmul(training_x.transpose(), row_weights.as_ref());
        from_fn(unscaled.nrows(), unscaled.ncols(), |row, col| unscaled[(row, col)] / penalty[row])
    }))
}

/// The equations `(matrix + ridge · penalty) · solution = right_side` of either form, where `validation_x · solution`
/// should be `validation_y`.
struct System<'a> {
    matrix: MatRef<'a, f32>,
    penalty: &'a [f32],
    right_side: MatRef<'a, f32>,
    validation_x: MatRef<'a, f32>,
    validation_y: MatRef<'a, f32>,
    /// The regression's inputs for each of its training rows.
    columns_per_row: f32,
}

/// The outcome of one strength.
struct Trial {
    strength: Strength,
    /// The factorisation of the matrix with its ridge.
    factorisation: Cholesky,
    /// The squared error on the held-out rows, as a share of that with no fit.
    validation_error: f32,
}

impl System<'_> {
    /// Goes from `strength` to weaker ones for as long as the error falls or, if it does not, to stronger ones.
    fn solve(&self, strength: &mut Strength) -> Result<Option<Mat<f32>>> {
        let start = strength.0;
        let mut best = self.improve(self.try_strength(*strength)?, (0..start).rev())?;
        if best.strength.0 == start {
            best = self.improve(best, start + 1..STRENGTHS.len())?;
        }
        *strength = best.strength;
        Ok((best.validation_error < 1.0).then(|| best.factorisation.solve(self.right_side)))
    }

    /// Tries these strengths in turn, for as long as each is better than the last.
    fn improve(&self, mut best: Trial, indices: impl Iterator<Item = usize>) -> Result<Trial> {
        for index in indices {
            let trial = self.try_strength(Strength(index))?;
            if trial.validation_error >= best.validation_error {
                break;
            }
            best = trial;
        }
        Ok(best)
    }

    fn try_strength(&self, strength: Strength) -> Result<Trial> {
        let ridge = 0.01 + STRENGTHS[strength.0] * self.columns_per_row;
        let mut matrix = self.matrix.to_owned();
        for (i, penalty) in self.penalty.iter().enumerate() {
            matrix[(i, i)] += ridge * penalty;
        }
        let factorisation = cholesky(matrix)?;

        // Solving for the few held-out rows is cheaper than solving for each column of the right side.
        let solved = factorisation.solve(self.validation_x.transpose());
        let errors = matmul(solved.transpose(), self.right_side) - self.validation_y;
        let validation_error = errors.squared_norm_l2() / self.validation_y.squared_norm_l2().max(TINY);
        Ok(Trial { strength, factorisation, validation_error })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linalg::gram;

    #[test]
    fn both_forms_solve_the_normal_equations_and_find_one_strength_from_any_start() {
        const COLS: usize = 60;
        let mut rng = fastrand::Rng::with_seed(0);
        let mut random = |rows, cols| Mat::from_fn(rows, cols, |_, _| rng.f32() - 0.5);
        for training_rows in [COLS - 1, COLS] {
            let x = random(100, 8) * random(8, COLS) + random(100, COLS) * 0.1;
            let y = &x * random(COLS, 5) + random(100, 5);
            let training_x = x.subrows(0, training_rows);
            let training_gram = gram(training_x);
            let mut found = Vec::new();
            for mut strength in (0..STRENGTHS.len()).map(Strength) {
                let c = fit(
                    x.as_ref(),
                    y.as_ref(),
                    training_rows,
                    training_gram.as_ref(),
                    &mut strength,
                    Multiplier::default(),
                );
                let ridge = 0.01 + STRENGTHS[strength.0] * COLS as f32 / training_rows as f32;
                let mut damped = training_gram.clone();
                Damping { of_entry: ridge, of_mean: 0.1 * ridge }.apply(&mut damped);
                let residual = damped * c.unwrap().unwrap() - training_x.transpose() * y.subrows(0, training_rows);
                assert!(residual.norm_max() < 1e-3, "{training_rows} rows");
                found.push(strength.0);
            }
            assert!(found.iter().all(|&index| index == found[0]), "{found:?}");
        }
    }
}
