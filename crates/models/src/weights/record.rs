//! The record of every tensor that a model took: what it is, and what the plan made of it.

use super::layout::{Channels, Layout, TensorKey};
use lowbeam_codec::{Matrix, Tensor};
use lowbeam_plan::{Vector, WeightId, WeightRole};
use std::{ops::Range, sync::Arc};

pub struct Record {
    /// The layout of the recorded values. It is the file's, except that RoPE's rows are never interleaved.
    pub layout: Layout,
    /// These are in the order in which they were taken.
    pub parameters: Vec<Parameter>,
    /// Whether the config lets the token embedding serve as the LM head.
    pub ties_embeddings: bool,
}

/// One canonical tensor. A file may have stored it as a part of a larger one.
pub enum Parameter {
    Matrix(MatrixRecord),
    Vector(VectorRecord),
}

pub struct MatrixRecord {
    pub key: TensorKey,
    pub role: WeightRole,
    pub channels: Channels,
    /// The matrix as `[outputs, inputs]`.
    pub matrix: Matrix,
    /// The file's tensor, if the matrix is all of that, unchanged.
    pub whole_tensor: Option<Tensor>,
    /// Where else files and LoRA adapters may keep it.
    pub container: Option<Container>,
    /// The plan's weights that were made from it.
    pub uses: Vec<WeightUse>,
}

/// A tensor that holds several matrices.
#[derive(Clone)]
pub enum Container {
    /// Projections of one input, one after another. The matrix is `rows` among `total_rows`.
    Fused { key: TensorKey, rows: Range<usize>, total_rows: usize },
    /// Projections of one input, whose rows are interleaved. The matrix is `rows` among `total_rows`.
    Interleaved { key: TensorKey, rows: Arc<[usize]>, total_rows: usize },
    /// The matrices of all heads of latent attention. The matrix is `rows` among `total_rows`, or their transpose.
    Head { key: TensorKey, rows: Range<usize>, total_rows: usize, is_transposed: bool },
    /// The same matrix of every expert, as `[experts, rows, columns]`.
    Experts { key: TensorKey },
}

pub struct WeightUse {
    pub id: WeightId,
    /// The rows of the recorded matrix that the weight has, if not all.
    pub rows: Option<Arc<[usize]>>,
}

pub struct VectorRecord {
    pub key: TensorKey,
    pub kind: VectorKind,
    pub channels: Channels,
    /// The values as the layout stores them.
    pub values: Vector,
}

/// What a small tensor is, as far as layouts store that differently.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VectorKind {
    /// Some layouts store it less 1.
    NormWeight,
    /// Every layout stores it as it is.
    PlainNormWeight,
    Bias,
    /// Multiplies a whole layer, or each expert or head.
    Scale,
    /// The kernel of a depthwise convolution, as `[channels, taps]`.
    ConvKernel {
        taps: usize,
    },
    /// A delta net's rate of decay, which some layouts store as a logarithm.
    Decay,
    /// The divisors of RoPE's frequencies.
    RopeFactors,
}

impl Record {
    pub fn matrices(&self) -> impl Iterator<Item = &MatrixRecord> {
        self.parameters.iter().filter_map(|parameter| match parameter {
            Parameter::Matrix(matrix) => Some(matrix),
            Parameter::Vector(_) => None,
        })
    }
}

impl Parameter {
    pub fn key(&self) -> TensorKey {
        match self {
            Self::Matrix(matrix) => matrix.key,
            Self::Vector(vector) => vector.key,
        }
    }
}
