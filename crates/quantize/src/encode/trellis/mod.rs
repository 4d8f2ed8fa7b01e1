//! Encodes a matrix in a trellis codec: rotates its rows, chooses their scales, and has their symbols searched.
//!
//! The codes have the spread of a Gaussian, and end at 2.8 times that. A scale that is too small clips the targets,
//! whose errors are then fed forward and make the next targets larger still. So a few rows are tried at several scales
//! first, and a row that still loses unusually much is searched again with a larger one.

mod beam;
mod ldlq;
mod nearest;
#[cfg(test)]
mod tests;

pub use ldlq::Ldlq;

use crate::{Error, Result, linalg::sum_of_squares};
use half::f16;
use ldlq::{RoundedRow, RowInput};
use lowbeam_codec::{Trellis, TrellisRow};
use rayon::prelude::*;

/// The rows that one thread searches side by side, so that the feedback is a matmul.
const BAND_ROWS: usize = 32;
/// For each width, the best RMS of the levels over that of Gaussian weights, when no errors are fed forward.
const GAUSSIAN_SPREADS: [f64; 8] = [0.98, 1.06, 1.11, 1.17, 1.21, 1.25, 1.29, 1.32];
/// The multiples of that which are tried.
const TRIAL_FACTORS: [f64; 4] = [0.98, 1.04, 1.12, 1.25];
/// The trials take about so many weights, but no more than one row in [`ROWS_PER_TRIAL_ROW`].
const TRIAL_WEIGHTS: usize = 1 << 15;
const ROWS_PER_TRIAL_ROW: usize = 32;
/// A row is searched again if it loses so many times more, for its size, than the trials' median row.
const RETRY_LOSS_RATIO: f64 = 1.3;
const RETRY_FACTOR: f64 = 1.2;
const MAX_RETRIES: usize = 6;

/// Fills a slice with whole rows of the weights, from the row with this index on.
pub type ReadRows<'a> = &'a (dyn Fn(usize, &mut [f32]) -> Result<()> + Sync);

/// The payload of a matrix with so many rows.
pub fn encode(name: &str, trellis: Trellis, ldlq: &Ldlq, row_count: usize, read_rows: ReadRows) -> Result<Vec<u8>> {
    let encoder = MatrixEncoder { name, trellis, ldlq, read_rows };
    let best = encoder.best_trial(row_count)?;
    let encode_band = |first_row: usize| encoder.encode_band(first_row, BAND_ROWS.min(row_count - first_row), &best);
    let bands = (0..row_count).into_par_iter().step_by(BAND_ROWS).with_max_len(1).map(encode_band);
    let rows: Vec<TrellisRow> = bands.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    Ok(trellis.payload(&rows))
}

struct MatrixEncoder<'a> {
    name: &'a str,
    trellis: Trellis,
    ldlq: &'a Ldlq,
    read_rows: ReadRows<'a>,
}

struct RotatedRow {
    weights: Vec<f32>,
    mean_square: f64,
}

/// How the trial rows fared with one spread.
struct Trial {
    spread: f64,
    /// Each row's loss over its mean square, from the least up.
    relative_losses: Vec<f64>,
}

impl MatrixEncoder<'_> {
    fn best_trial(&self, row_count: usize) -> Result<Trial> {
        let count = (TRIAL_WEIGHTS / self.ldlq.rotation.width()).min(row_count / ROWS_PER_TRIAL_ROW).max(1);
        let mut rows = Vec::new();
        for index in 0..count {
            rows.extend(self.rotated_rows((2 * index + 1) * row_count / (2 * count), 1)?);
        }
        let rows: Vec<&RotatedRow> = rows.iter().filter(|row| row.mean_square > 0.0).collect();
        let try_factor = |factor: f64| {
            let spread = factor * GAUSSIAN_SPREADS[self.trellis.index()];
            let rounded = self.round(&rows, spread)?;
            let mut relative_losses: Vec<f64> =
                rounded.iter().zip(&rows).map(|(rounded, row)| rounded.loss / row.mean_square).collect();
            relative_losses.sort_by(f64::total_cmp);
            Ok(Trial { spread, relative_losses })
        };
        let trials = TRIAL_FACTORS.into_par_iter().map(try_factor).collect::<Result<Vec<_>>>()?;
        // Logarithms keep one unusual row from deciding.
        let score = |trial: &Trial| trial.relative_losses.iter().map(|&loss| loss.ln()).sum::<f64>();
        Ok(trials.into_iter().min_by(|a, b| score(a).total_cmp(&score(b))).expect("there are trials"))
    }

    fn encode_band(&self, first_row: usize, count: usize, best: &Trial) -> Result<Vec<TrellisRow>> {
        let rows = self.rotated_rows(first_row, count)?;
        let mut spread = best.spread;
        let mut rounded = self.round(&rows.iter().collect::<Vec<_>>(), spread)?;

        let usual_loss = best.relative_losses.get(best.relative_losses.len() / 2).unwrap_or(&0.0);
        let mut doubtful: Vec<usize> = (0..count).collect();
        for _ in 0..MAX_RETRIES {
            doubtful.retain(|&row| rounded[row].loss > RETRY_LOSS_RATIO * usual_loss * rows[row].mean_square);
            if doubtful.is_empty() {
                break;
            }
            spread *= RETRY_FACTOR;
            let retried = self.round(&doubtful.iter().map(|&row| &rows[row]).collect::<Vec<_>>(), spread)?;
            // A row that gains nothing is not tried further.
            for (row, retry) in std::mem::take(&mut doubtful).into_iter().zip(retried) {
                if retry.loss < rounded[row].loss {
                    rounded[row] = retry;
                    doubtful.push(row);
                }
            }
        }
        Ok(rounded.into_iter().map(|rounded| rounded.row).collect())
    }

    /// Searches rows, with scales that make the RMS of the levels so many times their own.
    fn round(&self, rows: &[&RotatedRow], spread: f64) -> Result<Vec<RoundedRow>> {
        let mut inputs = Vec::new();
        for row in rows {
            let scale = f16::from_f64(spread * row.mean_square.sqrt() / f64::from(Trellis::LEVEL_RMS));
            if !scale.is_finite() {
                return Err(Error::model(format!("tensor {}: its weights are too large for an f16 scale", self.name)));
            }
            inputs.push(RowInput { weights: &row.weights, scale });
        }
        Ok(self.ldlq.round(self.trellis, &inputs))
    }

    fn rotated_rows(&self, first_row: usize, count: usize) -> Result<Vec<RotatedRow>> {
        let width = self.ldlq.rotation.width();
        let mut rows = vec![0.0; count * width];
        (self.read_rows)(first_row, &mut rows)?;
        let rotate = |row: &[f32]| {
            let mut weights = vec![0.0; width];
            self.ldlq.rotation.apply(row, &mut weights);
            RotatedRow { mean_square: sum_of_squares(&weights) / width as f64, weights }
        };
        Ok(rows.chunks(width).map(rotate).collect())
    }
}
