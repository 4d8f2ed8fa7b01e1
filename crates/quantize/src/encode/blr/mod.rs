//! The encoder of blr, binary low rank: `W ≈ Σ diag(h) · U · diag(l) · V · diag(g)`, with signs in `U` and `V`.
//!
//! Each term of the sum is a *path*. Its signs come from an ADMM factorisation (`admm`), weighted by the sizes of the
//! inputs, as in NanoQuant (arXiv 2602.06694). A second path takes what the first left. Then the paths are refined in
//! turns against the whole Hessian (`path`): signs are flipped wherever that lowers the error, and the scales are
//! refitted by least squares.

mod admm;
mod path;

use crate::{
    Result,
    linalg::{diagonal_mean, matmul},
};
use faer::{Col, MatRef};
use lowbeam_codec::BlrPath;
use path::{Objective, Path, scale_cols};

pub const ADMM_ROUNDS: usize = 64;
/// With a whole Hessian the refinement decides the result, and more rounds only take time.
pub const CALIBRATED_ADMM_ROUNDS: usize = 16;
/// How often each path is refined.
const REFINEMENTS: usize = 3;
/// For ADMM, the inputs' mean squares are moved this far towards their mean.
const SHRINKAGE: f32 = 0.4;
/// Signs are stored eight to a byte, so a rank is a multiple of this.
const RANK_MULTIPLE: usize = 8;
const SCALE_BITS: f64 = 16.0;

#[derive(Clone, Copy)]
pub struct BlrShape {
    pub paths: usize,
    pub rank: usize,
}

impl BlrShape {
    /// The largest shape within so many bits a weight. By default it has one path, if that one's rank can be so high.
    pub fn new(rows: usize, cols: usize, bits: f64, paths: Option<usize>) -> Self {
        let round_down = |rank: usize| rank / RANK_MULTIPLE * RANK_MULTIPLE;
        let max_rank = round_down(rows.min(cols));
        // A path has `rank · (rows + cols)` signs, and a scale for each row, column and rank.
        let affordable_rank = |paths: usize| {
            let path_bits = bits * rows as f64 * cols as f64 / paths as f64;
            let sides = rows as f64 + cols as f64;
            round_down(((path_bits - SCALE_BITS * sides) / (sides + SCALE_BITS)) as usize)
        };
        let paths = paths.unwrap_or(if affordable_rank(1) <= max_rank { 1 } else { 2 });
        Self { paths, rank: affordable_rank(paths).min(max_rank).max(RANK_MULTIPLE) }
    }
}

/// Finds paths whose sum is near `weights`, where an error `e` in a row costs `eᵀ · hessian · e`.
pub fn encode(weights: MatRef<f32>, hessian: MatRef<f32>, shape: BlrShape, admm_rounds: usize) -> Result<Vec<BlrPath>> {
    let cols = weights.ncols();
    let mean = diagonal_mean(hessian);
    let input_sizes = Col::from_fn(cols, |col| ((1.0 - SHRINKAGE) * hessian[(col, col)] / mean + SHRINKAGE).sqrt());

    // This is what the paths so far do not account for.
    let mut remainder = weights.to_owned();
    let mut paths = Vec::new();
    for _ in 0..shape.paths {
        let mut path = admm::factorise(scale_cols(remainder.as_ref(), &input_sizes), shape.rank, admm_rounds)?;
        path.g = Col::from_fn(cols, |col| path.g[col] / input_sizes[col]);
        let weighted_target = matmul(remainder.as_ref(), hessian);
        path.refit_scales(Objective { hessian, weighted_target: weighted_target.as_ref() })?;
        remainder -= path.to_dense();
        paths.push(path);
    }
    for _ in 0..REFINEMENTS {
        for path in &mut paths {
            remainder += path.to_dense();
            let weighted_target = matmul(remainder.as_ref(), hessian);
            let objective = Objective { hessian, weighted_target: weighted_target.as_ref() };
            path.flip_inner_signs(objective);
            path.flip_outer_signs(objective);
            path.refit_scales(objective)?;
            remainder -= path.to_dense();
        }
    }
    Ok(paths.into_iter().map(Path::into_stored).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linalg::row_major;
    use faer::Mat;
    use lowbeam_codec::Tensor;

    /// Any code of these bits has an error of at least 0.25, and the signs of a truncated SVD have 0.64.
    #[test]
    fn a_gaussian_matrix_comes_near_the_limit_of_its_bits() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut gaussian = |_, _| (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
        let weights = Mat::from_fn(512, 512, &mut gaussian);
        let shape = BlrShape { paths: 1, rank: 256 };
        let paths = encode(weights.as_ref(), Mat::identity(512, 512).as_ref(), shape, ADMM_ROUNDS).unwrap();
        let decoded = Tensor::from_blr("w", &paths).unwrap().to_f32().unwrap();
        let error = (row_major(&decoded, 512) - &weights).squared_norm_l2() / weights.squared_norm_l2();
        assert!((0.25..=0.34).contains(&error), "{error}");
    }
}
