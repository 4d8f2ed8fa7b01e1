//! Factorises a matrix into two scaled sign matrices by ADMM, the alternating direction method of multipliers.
//!
//! Each round updates one factor and then the other. An update solves for the real factor that best fits the target,
//! with a penalty for straying from the binary one, and projects the result back onto scaled signs. The dual variable
//! carries what the projection lost into the next round. The penalty grows from 0 to 1 over the rounds.

use super::path::{Path, scale_rows};
use crate::{
    Result,
    linalg::{TINY, inverse, matmul, symmetric_matmul},
};
use faer::{Col, Mat, MatRef, Scale};

/// The ridge of each update's regression.
const RIDGE: f32 = 0.03;
const POWER_ITERATIONS: usize = 2;

/// Finds a path of this rank that is near `target` in the plain squared error.
pub(super) fn factorise(mut target: Mat<f32>, rank: usize, rounds: usize) -> Result<Path> {
    let rows = target.nrows();
    let cols = target.ncols();
    let rms = (target.norm_l2() / (rows as f32 * cols as f32).sqrt()).max(TINY);
    target *= Scale(1.0 / rms);

    let mut rng = fastrand::Rng::with_seed(0);
    // A sum of twelve uniform numbers is nearly Gaussian, and needs no function that differs between platforms.
    let mut gaussian = |_, _| (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0;
    let mut outer = Factor::project(Mat::from_fn(rank, rows, &mut gaussian));
    let mut inner = Factor::project(Mat::from_fn(rank, cols, &mut gaussian));
    for round in 0..rounds {
        let penalty = round as f32 / (rounds - 1) as f32;
        outer = outer.updated(&inner, target.transpose(), penalty)?;
        inner = inner.updated(&outer, target.as_ref(), penalty)?;
    }
    // The inner factor was last fitted to the outer one's unit rows, so only its own scales of the ranks count.
    let u = outer.signs().transpose().to_owned();
    let v = inner.signs();
    Ok(Path { h: outer.channel_scales * Scale(rms), u, l: inner.rank_scales, v, g: inner.channel_scales })
}

/// One factor, as `[rank, channels]`. The outer factor's channels are the target's rows, and the inner's its columns.
struct Factor {
    /// The signs, times `rank_scales · channel_scalesᵀ` element by element.
    binary: Mat<f32>,
    dual: Mat<f32>,
    rank_scales: Col<f32>,
    /// This is a unit vector.
    channel_scales: Col<f32>,
}

impl Factor {
    /// The nearest matrix of signs with a scale for each row and each column. The dual is what that misses.
    fn project(mut matrix: Mat<f32>) -> Self {
        // The best scales are the leading singular vectors of the magnitudes.
        let mut magnitudes = matrix.clone();
        for col in 0..magnitudes.ncols() {
            for value in magnitudes.col_as_slice_mut(col) {
                *value = value.abs();
            }
        }
        let mut rank_scales = Col::<f32>::ones(matrix.nrows());
        let mut channel_scales = Col::zeros(0);
        for _ in 0..POWER_ITERATIONS {
            channel_scales = magnitudes.transpose() * &rank_scales;
            channel_scales *= Scale(1.0 / channel_scales.norm_l2().max(TINY));
            rank_scales = &magnitudes * &channel_scales;
        }

        // The binary factor takes over the memory of the magnitudes, and the dual that of the matrix.
        let mut binary = magnitudes;
        let rank_scale_slice: Vec<f32> = rank_scales.iter().copied().collect();
        for col in 0..binary.ncols() {
            let channel_scale = channel_scales[col];
            let entries = binary.col_as_slice_mut(col).iter_mut().zip(matrix.col_as_slice_mut(col));
            for ((projected, value), rank_scale) in entries.zip(&rank_scale_slice) {
                *projected = (rank_scale * channel_scale).copysign(*value);
                *value -= *projected;
            }
        }
        Self { binary, dual: matrix, rank_scales, channel_scales }
    }

    /// One update, with the other factor fixed. `target` is `[the other's channels, this one's]`.
    fn updated(&self, other: &Factor, target: MatRef<f32>, penalty: f32) -> Result<Self> {
        let basis = other.with_unit_rows();
        let mut gram = symmetric_matmul(basis.as_ref(), basis.transpose());
        for k in 0..gram.nrows() {
            gram[(k, k)] += penalty + RIDGE;
        }
        let (inverse, mut right_side) = rayon::join(|| inverse(gram.as_ref()), || matmul(basis.as_ref(), target));
        faer::zip!(&mut right_side, &self.binary, &self.dual)
            .for_each(|faer::unzip!(value, binary, dual)| *value += penalty * (*binary - *dual));
        let real_factor = matmul(inverse?.as_ref(), right_side.as_ref());
        Ok(Self::project(real_factor + &self.dual))
    }

    /// The binary factor without the scales of its ranks.
    fn with_unit_rows(&self) -> Mat<f32> {
        let inverse_scales = Col::from_fn(self.rank_scales.nrows(), |k| 1.0 / self.rank_scales[k].max(TINY));
        scale_rows(&inverse_scales, self.binary.as_ref())
    }

    fn signs(&self) -> Mat<f32> {
        Mat::from_fn(self.binary.nrows(), self.binary.ncols(), |row, col| 1f32.copysign(self.binary[(row, col)]))
    }
}
