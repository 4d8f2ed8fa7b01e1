//! Ridge regression whose strength is chosen on rows that it is not fitted on.
//!
//! A matrix has thousands of inputs, and calibration hardly more tokens. So a plain fit learns them by heart, and ruins
//! the model for any other text.

use crate::{
    Result,
    algebra::{damp, not_finite, product},
};
use faer::{
    Mat, MatRef, Side,
    linalg::solvers::{DenseSolveCore, Llt, Solve},
};

/// The ridges that are tried, in units of the columns for each fitted row.
const RIDGES: [f32; 6] = [0.1, 0.3, 1.0, 3.0, 10.0, 100.0];
/// Where the search starts. It goes on for as long as the error falls.
const FIRST_RIDGE: usize = 1;
/// The most held-out rows that are predicted for each ridge.
const MAX_JUDGED_ROWS: usize = 1024;

/// The rows that are fitted, of so many. The rest are whole windows where there are enough, so that they hold a first
/// token, whose activations are unlike all others. They are the same tokens for every matrix, so no earlier fit has seen
/// them either.
pub fn fitted_rows(rows: usize, window: usize) -> usize {
    rows - if rows >= 2 * window { (rows / 8).max(window) / window * window } else { rows / 4 }
}

struct Trial {
    factor: Llt<f32>,
    /// The mean over the targets of the held-out squared error, as a share of that with no fit.
    error: f32,
}

/// For each target `y`, the `c` with `y ≈ x · c`; or nothing if no fit predicts the held-out rows better than 0 does.
/// `gram` is `xᵀ · x` over the first `fitted` rows.
pub fn fit(x: MatRef<f32>, fitted: usize, gram: &Mat<f32>, targets: &[MatRef<f32>]) -> Result<Option<Vec<Mat<f32>>>> {
    let judged = (x.nrows() - fitted).min(MAX_JUDGED_ROWS);
    if judged == 0 {
        return Ok(None);
    }
    let sums: Vec<_> =
        targets.iter().map(|y| product(x.subrows(0, fitted).transpose(), y.subrows(0, fitted))).collect();
    let try_ridge = |at: usize| -> Result<Trial> {
        let ridge = 0.01 + RIDGES[at] * x.ncols() as f32 / fitted as f32;
        let mut ridged = gram.clone();
        damp(&mut ridged, ridge, 0.1 * ridge);
        let factor = ridged.llt(Side::Lower).map_err(|_| not_finite())?;
        let solved = factor.solve(x.subrows(fitted, judged).transpose());
        let error_share = |(y, sums): (&MatRef<f32>, &Mat<f32>)| {
            let y = y.subrows(fitted, judged);
            (product(solved.transpose(), sums.as_ref()) - y).squared_norm_l2() / y.squared_norm_l2().max(1e-30)
        };
        let error = targets.iter().zip(&sums).map(error_share).sum::<f32>() / targets.len() as f32;
        Ok(Trial { factor, error })
    };

    let (first, stronger) = rayon::join(|| try_ridge(FIRST_RIDGE), || try_ridge(FIRST_RIDGE + 1));
    let (first, stronger) = (first?, stronger?);
    let (mut best, onwards): (_, Vec<_>) = match stronger.error < first.error {
        true => (stronger, (FIRST_RIDGE + 2..RIDGES.len()).collect()),
        false => (first, (0..FIRST_RIDGE).rev().collect()),
    };
    for at in onwards {
        let next = try_ridge(at)?;
        if next.error >= best.error {
            break;
        }
        best = next;
    }
    Ok((best.error < 1.0).then(|| {
        let inverse = best.factor.inverse();
        sums.iter().map(|sums| product(inverse.as_ref(), sums.as_ref())).collect()
    }))
}
