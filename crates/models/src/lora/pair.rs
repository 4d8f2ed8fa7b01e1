//! The two tensors of a LoRA adapter for one stored matrix.

use crate::Result;
use lowbeam_codec::Tensor;
use lowbeam_error::ensure;
use lowbeam_plan::Adapter;
use std::ops::Range;

/// `scale · up · down`, as the adapter's file stores it. `down` is LoRA's `A`, and `up` its `B`.
#[derive(Clone)]
pub struct Pair {
    pub down: Tensor,
    pub up: Tensor,
    pub scale: f32,
}

impl Pair {
    /// The adapter of a whole matrix of `[rows, columns]`.
    pub fn whole(&self, shape: [usize; 2]) -> Result<Adapter> {
        self.slice(shape, 0..shape[0])
    }

    /// The adapter of some rows of a matrix of `[rows, columns]`.
    pub fn slice(&self, shape: [usize; 2], rows: Range<usize>) -> Result<Adapter> {
        self.check_shapes(&[], shape)?;
        Ok(Adapter { down: self.down.matrix()?, up: self.up.matrix()?.slice_rows(rows)?, scale: self.scale })
    }

    /// The adapter of one expert's matrix of `[rows, columns]`, where the tensors pack those of all experts.
    pub fn of_expert(&self, expert: usize, shape: [usize; 2]) -> Result<Adapter> {
        self.check_shapes(&[self.up.shape()[0]], shape)?;
        let slice = |tensor: &Tensor, rows: usize| tensor.matrix()?.slice_rows(expert * rows..(expert + 1) * rows);
        Ok(Adapter { down: slice(&self.down, self.rank())?, up: slice(&self.up, shape[0])?, scale: self.scale })
    }

    /// An embedding's pair adapts the table's transpose. This gives the pair of the table itself. GGUF has transposed
    /// the first tensor already.
    pub fn transposed(&self, is_gguf: bool) -> Result<Self> {
        let transpose = |tensor: &Tensor| Tensor::view(tensor.name(), tensor.matrix()?.transposed()?, None);
        let up = if is_gguf { self.down.clone() } else { transpose(&self.down)? };
        Ok(Self { down: transpose(&self.up)?, up, scale: self.scale })
    }

    fn rank(&self) -> usize {
        self.up.shape().last().copied().unwrap_or(0)
    }

    /// `outer` has the dimensions that come before those of one matrix.
    fn check_shapes(&self, outer: &[usize], [rows, columns]: [usize; 2]) -> Result<()> {
        for (tensor, inner) in [(&self.down, [self.rank(), columns]), (&self.up, [rows, self.rank()])] {
            let wanted = [outer, &inner].concat();
            ensure!(
                tensor.shape() == wanted,
                "tensor {} has shape {:?}, but the base needs {wanted:?}: it is for another base",
                tensor.name(),
                tensor.shape()
            );
        }
        Ok(())
    }
}
