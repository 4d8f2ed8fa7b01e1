//! What hardware must provide to become an [`F16Backend`](super::F16Backend).

use half::f16;
use lowbeam_plan::Result;
use std::ops::Range;

/// The number format in which weights reach a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// A signed byte that counts 128ths.
    Int8,
    F16,
}

impl WeightFormat {
    /// The size of one weight.
    pub fn bytes(self) -> usize {
        match self {
            Self::Int8 => 1,
            Self::F16 => 2,
        }
    }
}

/// The shape of `x · weightsᵀ`, where `x` is `[rows, inputs]` and the weights are `[outputs, inputs]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatmulShape {
    pub rows: usize,
    pub outputs: usize,
    pub inputs: usize,
    pub weight_format: WeightFormat,
}

/// Hardware that multiplies matrices, with activations and results in f16.
pub trait MatmulUnit: Send + Sync {
    fn describe(&self) -> String;

    /// The narrowest format of weights that it takes. Every unit also takes f16.
    fn narrowest_format(&self) -> WeightFormat;

    /// The most outputs, and the most inputs, that one matmul may have.
    fn longest_side(&self) -> usize;

    /// Computes `out = x · weightsᵀ`. All three matrices are row-major, with no padding.
    fn multiply(&self, shape: MatmulShape, x: &[f16], weights: &[u8], out: &mut [f16]) -> Result<()>;
}

/// Cuts one side of a matrix into the fewest nearly equal ranges that a unit takes.
pub(super) fn cut_side(side: usize, longest_side: usize) -> impl Iterator<Item = Range<usize>> {
    let piece_count = side.div_ceil(longest_side);
    let piece_len = side.div_ceil(piece_count);
    (0..side).step_by(piece_len).map(move |start| start..side.min(start + piece_len))
}
