//! The tensors that go with GGUF's `NVFP4` and `F8_E4M3` weights.
//!
//! For `NAME.weight`, `NAME.scale` has a factor for the matrix, or for each expert. `NAME.input_scale` calibrates the
//! quantisation of its activations, for which lowbeam has formats of its own.

use crate::{Checkpoint, Fault};
use lowbeam_codec::Codec;

/// Makes each scale a part of its weights, and drops the input scales. The scales of other types stay as they are, so
/// that a model refuses them as unused.
pub(super) fn fold_into_weights(checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    let tensors = &mut checkpoint.tensors;
    let scalable = tensors.values().filter(|tensor| matches!(tensor.codec(), Codec::GgufNvfp4 | Codec::GgufFp8));
    for weights in scalable.cloned().collect::<Vec<_>>() {
        let Some(stem) = weights.name().strip_suffix(".weight") else { continue };
        tensors.remove(&format!("{stem}.input_scale"));
        if let Some(scales) = tensors.remove(&format!("{stem}.scale")) {
            tensors.insert(weights.name().into(), weights.scaled_by(&scales)?);
        }
    }
    Ok(())
}
