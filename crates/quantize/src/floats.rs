//! Matrices in f32, on their way from and to tensors.

use lowbeam_codec::{Codec, Matrix, Result, Storage, Tensor};
use rayon::prelude::*;
use std::sync::Arc;

const ROWS_PER_TASK: usize = 32;

/// All weights of a matrix, row by row. They are decoded in parallel.
pub fn decode(matrix: &Matrix) -> Result<Vec<f32>> {
    let open = matrix.open()?;
    let mut weights = vec![0.0; matrix.rows() * matrix.cols()];
    let tasks = weights.par_chunks_mut(ROWS_PER_TASK * matrix.cols()).enumerate();
    tasks.for_each(|(task, rows)| open.take_rows(task * ROWS_PER_TASK, rows));
    Ok(weights)
}

/// The tensor of these rows of `cols` weights, which are not copied.
pub fn into_tensor(name: &str, cols: usize, weights: Vec<f32>) -> Result<Tensor> {
    Tensor::new(name, Codec::F32, vec![weights.len() / cols, cols], Arc::new(Floats(weights)))
}

struct Floats(Vec<f32>);

impl Storage for Floats {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}
