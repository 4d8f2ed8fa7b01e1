//! The matrices with which latent attention (MLA) makes each head's key and value from the latent.

use super::{Container, ExpertNames, MatrixSpec, Name, Projection, Taken, TensorKey, Weights};
use crate::Result;
use lowbeam_codec::{Codec, Matrix, Tensor};
use lowbeam_plan::WeightRole;
use std::ops::Range;

/// One of the two matrices of every head.
#[derive(Clone, Copy)]
pub struct HeadMatrixSpec {
    pub names: ExpertNames,
    /// The rows that it has of each head in the joint tensor.
    pub joint_rows: usize,
    /// Whether it is the transpose of those rows.
    pub is_transposed: bool,
}

impl Weights<'_> {
    /// Two matrices for each head. A file stores them as it does those of experts, or as the one tensor `joint`, which
    /// has `columns` columns, and for each head in turn the rows of the first and then those of the second.
    pub fn head_matrices(
        &mut self,
        joint: Name,
        specs: [HeadMatrixSpec; 2],
        heads: usize,
        columns: usize,
    ) -> Result<[Vec<Projection>; 2]> {
        let head_rows = specs[0].joint_rows + specs[1].joint_rows;
        let total_rows = heads * head_rows;
        let mut whole = None;
        if self.has(joint) {
            whole = Some(self.take_tensor(self.key(joint), WeightRole::Projection, &[total_rows, columns])?.matrix()?);
        }
        let mut take_side = |spec: HeadMatrixSpec, first_row: usize| {
            let HeadMatrixSpec { names, joint_rows, is_transposed } = spec;
            let rows_of = |head: usize| head * head_rows + first_row..head * head_rows + first_row + joint_rows;
            let shape = if is_transposed { [columns, joint_rows] } else { [joint_rows, columns] };
            let matrices = match &whole {
                Some(whole) => (0..heads).map(|head| part_of(whole, rows_of(head), is_transposed)).collect(),
                None => self.take_experts(names, heads, shape),
            };
            let record = |(head, taken)| {
                let key = TensorKey { expert: Some(head), ..self.key(names.single) };
                let container =
                    Container::Head { key: self.key(joint), rows: rows_of(head), total_rows, is_transposed };
                self.record_matrix(MatrixSpec::new(names.single, shape[0], shape[1]), key, taken, Some(container))
            };
            matrices?.into_iter().enumerate().map(record).collect::<Result<Vec<_>>>()
        };
        Ok([take_side(specs[0], 0)?, take_side(specs[1], specs[0].joint_rows)?])
    }
}

/// Some rows of a matrix. A codec's blocks cannot be transposed, so a transposed part is in floats or 8 bits.
fn part_of(whole: &Matrix, rows: Range<usize>, is_transposed: bool) -> Result<Taken> {
    let part = whole.slice_rows(rows)?;
    if !is_transposed {
        return Ok(Taken::part(part));
    }
    let codec = if part.codec().is_float() { part.codec() } else { Codec::Q8TwoField };
    Ok(Taken::part(Tensor::view(whole.name(), part, None)?.matrix()?.transposed()?.encode(codec)?))
}
