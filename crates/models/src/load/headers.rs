//! Checks a model whose weights have not been downloaded.

use super::build;
use crate::Result;
use crate::formats::gguf::{LONG_ROPE_FACTORS, ROPE_FACTORS, SHORT_ROPE_FACTORS};
use crate::limits::MAX_HEAD_DIM;
use crate::weights::{Layer, Layout, TensorKey};
use lowbeam_codec::Tensor;
use lowbeam_format::Checkpoint;

/// Fails as [`build`] would, for a checkpoint from [`Checkpoint::open_headers`], whose tensors hold zeros.
pub fn check_headers(mut checkpoint: Checkpoint) -> Result<()> {
    replace_absent_values(&mut checkpoint);
    build(&checkpoint)?;
    Ok(())
}

/// Makes such a checkpoint one that [`build`] takes. Its plan has the right shapes, and computes nothing of use.
pub fn replace_absent_values(checkpoint: &mut Checkpoint) {
    // These are divisors, and so the only values that may not be zeros.
    for layout in [Layout::HF, Layout::GGUF] {
        for factors in [ROPE_FACTORS, SHORT_ROPE_FACTORS, LONG_ROPE_FACTORS] {
            let name = layout.describe(TensorKey::new(factors, Layer::Model(0)));
            if let Some(tensor) = checkpoint.tensors.get_mut(&name)
                && let &[len @ ..=MAX_HEAD_DIM] = tensor.shape()
            {
                *tensor = Tensor::from_f32(name, vec![len], &vec![1.0; len]);
            }
        }
    }
    // A model compares these with its config, so it must not see their zeros.
    let integers = std::mem::take(&mut checkpoint.integers);
    checkpoint.tables.retain(|name| !integers.contains_key(name));
}
