//! Merges a LoRA adapter into its matrix.

use crate::Result;
use lowbeam_codec::{Codec, Encoder, Matrix, Tensor};
use lowbeam_plan::Adapter;
use std::sync::Arc;

/// A codec that keeps a small change to a matrix. The matrix's own would round most of it away.
pub fn exact_enough(codec: Codec) -> Codec {
    if codec.is_float() { Codec::F32 } else { Codec::Q8TwoField }
}

/// Encodes a matrix with an adapter's term added to it.
pub fn bake(name: &str, matrix: &Matrix, adapter: Option<&Adapter>, codec: Codec) -> Result<Tensor> {
    let base = matrix.open()?;
    let rows = matrix.rows();
    let columns = matrix.cols();
    let rank = adapter.map_or(0, Adapter::rank);
    let [down, up] = adapter.map(Adapter::values).transpose()?.unwrap_or_default();
    let read_merged = |first_row: usize, out: &mut [f32]| {
        base.take_rows(first_row, out);
        for (row, out_row) in (first_row..).zip(out.chunks_mut(columns)) {
            for (factor, down_row) in up[row * rank..].iter().zip(down.chunks(columns)) {
                for (weight, down) in out_row.iter_mut().zip(down_row) {
                    *weight += factor * down;
                }
            }
        }
    };
    let bytes = Encoder::new(codec, rows, columns).encode(&read_merged);
    let bytes = bytes.map_err(|error| error.map_cause(|cause| format!("tensor {name}: {cause}")))?;
    Tensor::new(name, codec, vec![rows, columns], Arc::new(bytes))
}
