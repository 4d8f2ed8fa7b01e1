//! Stands in for a matrix's calibrated rounding, at a small part of its cost.
//!
//! How much GPTQ gains differs severalfold among matrices, so the errors must be real ones. But all rows meet the same
//! inputs, so their errors are alike but for their size. A sample of the rows is rounded, and each other row borrows
//! the error of the sampled one that is nearest in norm, scaled to its own and with a random sign.

use crate::{
    Result,
    encode::{self, InputInfo},
    floats,
    input_stats::InputStats,
    linalg::{TINY, difference, row_major, sum_of_squares},
    pending::PendingMatrix,
};
use lowbeam_codec::Tensor;
use rayon::prelude::*;
use std::ops::Range;

const SAMPLED_ROWS: usize = 128;
/// Errors are fed forward only within segments of so many columns, whose Hessians are cheap.
const MAX_SEGMENT_COLUMNS: usize = 2048;

/// The Hessian of a linear input, without the correlations between its segments.
pub struct SegmentedStats(Vec<(Range<usize>, InputStats)>);

impl SegmentedStats {
    /// `activations` has rows of `width`, which is a multiple of `block_len`. There is at least one.
    pub fn new(activations: &[f32], width: usize, block_len: usize) -> Self {
        let len = width.div_ceil(width.div_ceil(MAX_SEGMENT_COLUMNS)).next_multiple_of(block_len);
        let segment = |start: usize| {
            let columns = start..width.min(start + len);
            let stats = InputStats::new(row_major(activations, width).subcols(start, columns.len()));
            (columns, stats)
        };
        Self((0..width).step_by(len).map(segment).collect())
    }
}

/// The matrix in floats, with errors like those of its rounding to its target. Without `stats`, that is to the nearest.
pub fn with_rounding_noise(matrix: &PendingMatrix, stats: Option<&SegmentedStats>, seed: u64) -> Result<Tensor> {
    let source = &matrix.source;
    let cols = source.shape()[1];
    let mut weights = floats::decode(&source.matrix()?)?;
    let norms: Vec<f32> = weights.par_chunks(cols).map(|row| sum_of_squares(row).sqrt() as f32).collect();
    let mut by_norm: Vec<usize> = (0..norms.len()).collect();
    by_norm.sort_by(|&a, &b| norms[a].total_cmp(&norms[b]));
    let strata: Vec<&[usize]> = by_norm.chunks(norms.len().div_ceil(SAMPLED_ROWS)).collect();
    let sampled_rows: Vec<usize> = strata.iter().map(|rows| rows[rows.len() / 2]).collect();

    let segments: Vec<(Range<usize>, InputInfo)> = match stats {
        Some(stats) => stats.0.iter().map(|(columns, stats)| (columns.clone(), InputInfo::Calibrated(stats))).collect(),
        None => vec![(0..cols, InputInfo::Unknown)],
    };
    let mut errors = vec![Vec::new(); sampled_rows.len()];
    for (columns, inputs) in segments {
        let sample: Vec<f32> =
            sampled_rows.iter().flat_map(|row| &weights[row * cols..][columns.clone()]).copied().collect();
        let tensor = Tensor::from_f32(source.name(), vec![sampled_rows.len(), columns.len()], &sample);
        let rounded = encode::matrix(&tensor, matrix.target, inputs, None)?.to_f32()?;
        for (error, segment) in errors.iter_mut().zip(difference(&rounded, &sample).chunks(columns.len())) {
            error.extend_from_slice(segment);
        }
    }

    let mut rng = fastrand::Rng::with_seed(seed);
    for ((rows, sampled_row), error) in strata.into_iter().zip(sampled_rows).zip(errors) {
        for &row in rows {
            let sign = if rng.bool() { 1.0 } else { -1.0 };
            let scale = sign * norms[row] / norms[sampled_row].max(TINY);
            for (weight, error) in weights[row * cols..][..cols].iter_mut().zip(&error) {
                *weight += scale * error;
            }
        }
    }
    Ok(floats::into_tensor(source.name(), cols, weights)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::Target;
    use faer::Mat;
    use lowbeam_codec::Codec;

    #[test]
    fn the_noise_changes_the_results_as_much_as_rounding_does() {
        const ROWS: usize = 1000;
        const COLS: usize = 128;
        let mut rng = fastrand::Rng::with_seed(0);
        let mut random = |rows, cols| Mat::from_fn(rows, cols, |_, _| rng.f32() - 0.5);
        let as_rows =
            |matrix: Mat<f32>| -> Vec<f32> { matrix.row_iter().flat_map(|row| row.iter()).copied().collect() };
        // The inputs are correlated, so that GPTQ gains much. The rows differ in size, and some are zero.
        let activations = as_rows(random(512, 16) * random(16, COLS) + random(512, COLS) * 0.2);
        let unscaled = random(ROWS, COLS);
        let weights = as_rows(Mat::from_fn(ROWS, COLS, |row, col| unscaled[(row, col)] * (row % 10) as f32));
        let source = Tensor::from_f32("w", vec![ROWS, COLS], &weights);
        let matrix = PendingMatrix { source, target: Target::Fixed(Codec::Q4tp), has_token_rows: false };

        let stats = InputStats::new(row_major(&activations, COLS));
        let energy = |tensor: Tensor| stats.output_energy(&difference(&tensor.to_f32().unwrap(), &weights));
        let rounded = |inputs| energy(encode::matrix(&matrix.source, matrix.target, inputs, None).unwrap());
        let noisy = |stats| energy(with_rounding_noise(&matrix, stats, 0).unwrap());
        let segmented = SegmentedStats::new(&activations, COLS, 32);
        assert!(rounded(InputInfo::Calibrated(&stats)) < 0.5 * rounded(InputInfo::Unknown));
        assert!((noisy(Some(&segmented)) / rounded(InputInfo::Calibrated(&stats)) - 1.0).abs() < 0.15);
        assert!((noisy(None) / rounded(InputInfo::Unknown) - 1.0).abs() < 0.15);
    }
}
