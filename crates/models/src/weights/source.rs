//! Where tensors come from: a checkpoint, or a generator of random weights.

use super::record::VectorKind;
use crate::{Error, Result};
use lowbeam_codec::Tensor;
use lowbeam_plan::WeightRole;

/// What a tensor is wanted for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Matrix(WeightRole),
    Vector(VectorKind),
}

pub trait Source {
    /// The shape of a tensor that is stored and has not been taken yet.
    fn shape(&self, name: &str) -> Option<&[usize]>;

    /// The tensor, if it has this shape. Each can be taken once.
    fn take(&mut self, name: &str, purpose: Purpose, shape: &[usize]) -> Result<Tensor>;

    /// Accounts for a tensor that the model has no use for, if it is stored.
    fn discard(&mut self, _name: &str) {}

    /// The values of a short list of 64-bit integers, if one is stored under this name.
    fn take_integers(&mut self, _name: &str) -> Option<&[u64]> {
        None
    }
}

pub fn missing_tensor(name: &str) -> Error {
    Error::new(format!("the checkpoint lacks tensor {name}: it is incomplete, or its config belongs to another model"))
}

/// Compares shapes. Formats differ in whether they keep a dimension of 1.
pub fn same_but_for_ones(a: &[usize], b: &[usize]) -> bool {
    a.iter().filter(|&&size| size != 1).eq(b.iter().filter(|&&size| size != 1))
}
