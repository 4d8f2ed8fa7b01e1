//! A matrix as a block asks for it, and as the block gets it.

use super::layout::{Channels, Name};
use crate::Result;
use lowbeam_codec::{Codec, Matrix, Tensor};
use lowbeam_plan::{Vector, WeightRole};
use std::{ops::Range, sync::Arc};

/// A matrix of `[rows, columns]`, which is `[outputs, inputs]`, that a block needs.
#[derive(Clone, Copy)]
pub struct MatrixSpec {
    pub name: Name,
    pub rows: usize,
    pub columns: usize,
    pub has_bias: bool,
    pub role: WeightRole,
    pub channels: Channels,
}

impl MatrixSpec {
    /// An ordinary projection with no bias.
    pub fn new(name: Name, rows: usize, columns: usize) -> Self {
        Self { name, rows, columns, has_bias: false, role: WeightRole::Projection, channels: Channels::Plain }
    }

    pub fn bias(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }

    pub fn role(self, role: WeightRole) -> Self {
        Self { role, ..self }
    }

    pub fn channels(self, channels: Channels) -> Self {
        Self { channels, ..self }
    }
}

/// A matrix and its bias, which have been taken from the checkpoint but are not in the plan yet.
pub struct Projection {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
    /// The index of the matrix's entry in the record.
    pub(super) parameter: usize,
    /// The rows of the recorded matrix that this has, if not all.
    pub(super) rows: Option<Arc<[usize]>>,
}

impl Projection {
    /// A projection with only some of a whole matrix's outputs, which must exist.
    pub fn select_rows(&self, rows: impl Iterator<Item = usize>) -> Result<Self> {
        let rows: Arc<[usize]> = rows.collect();
        let matrix = self.matrix.select_rows(rows.iter().copied())?;
        let bias = self.bias.as_ref().map(|bias| rows.iter().map(|&row| bias[row]).collect());
        Ok(Self { matrix, bias, parameter: self.parameter, rows: Some(rows) })
    }

    /// A projection of only some inputs, with no bias. A codec's blocks cannot be cut, so it is in floats or 8 bits.
    pub fn select_columns(&self, columns: Range<usize>) -> Result<Self> {
        let codec = if self.matrix.codec().is_float() { self.matrix.codec() } else { Codec::Q8TwoField };
        let view = Tensor::view(self.matrix.name(), self.matrix.clone(), Some(columns.collect()))?;
        Ok(Self { matrix: view.matrix()?.encode(codec)?, bias: None, parameter: self.parameter, rows: None })
    }
}
