//! Chooses the width, in bits, of each row of a vbit matrix. Rows with larger or more important weights get more.

use crate::{
    knapsack::{self, Candidate},
    linalg::sum_of_squares,
};
use lowbeam_codec::{Encoder, OpenMatrix};
use rayon::prelude::*;

/// Each further bit halves the step between levels, and so multiplies the squared error by this.
pub const ERROR_PER_BIT: f64 = 0.25;
/// The scales take an f16 for each 32 weights.
const SCALE_BITS_PER_WEIGHT: f64 = 0.5;

/// Each row's sum of squares, times its importance if that is known. A row's error is proportional to this.
pub fn row_energies(matrix: &OpenMatrix, row_importance: Option<&[f64]>) -> Vec<f64> {
    let energy = |weights: &mut Vec<f32>, row: usize| {
        matrix.take_rows(row, weights);
        let importance = row_importance.and_then(|importance| importance.get(row)).unwrap_or(&1.0);
        sum_of_squares(weights) * importance
    };
    (0..matrix.rows()).into_par_iter().map_init(|| vec![0.0; matrix.cols()], energy).collect()
}

/// The widths that lose least, at so many bits a weight with the scales.
pub fn choose_widths(row_energies: &[f64], bits: f64) -> Vec<u8> {
    let candidates = |&energy: &f64| {
        Encoder::WIDTHS.map(|width| Candidate { size: width.into(), loss: energy * ERROR_PER_BIT.powi(width.into()) })
    };
    let rows: Vec<_> = row_energies.iter().map(candidates).collect();
    let chosen = knapsack::allocate(&rows, width_budget(rows.len(), bits));
    chosen.into_iter().map(|index| Encoder::WIDTHS[index]).collect()
}

/// The most that the widths of all rows may add up to.
pub fn width_budget(rows: usize, bits: f64) -> u64 {
    ((bits - SCALE_BITS_PER_WEIGHT) * rows as f64) as u64
}
