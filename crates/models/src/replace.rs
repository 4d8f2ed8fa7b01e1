//! Skills that replace some tensors of a CMF model.

use crate::load::hadamard;
use crate::{Error, Result};
use lowbeam_codec::Tensor;
use lowbeam_error::ensure;
use lowbeam_format::Checkpoint;

/// The base model with a skill's tensors in place of its own, and with the `arch` of the skill's file.
pub fn replace(base: &Checkpoint, skill_file: &Checkpoint, tensors: &[Tensor]) -> Result<Checkpoint> {
    let mut changed = base.clone();
    for tensor in tensors {
        check_replacement(base, tensor)?;
        changed.tensors.insert(tensor.name().into(), tensor.clone());
    }
    changed.config["arch"] = skill_file.config["arch"].clone();
    Ok(changed)
}

/// A skill's tensor must have the shape of its base's. But a feed-forward network may be narrower, and a base with tied
/// embeddings may get an LM head.
pub fn check_replacement(base: &Checkpoint, tensor: &Tensor) -> Result<()> {
    // Nothing says in which basis the skill's tensor would be.
    ensure!(
        base.config["arch"][hadamard::CMF_KEY].is_null(),
        "a skill cannot replace the tensors of a model in a Hadamard basis: load it as a LoRA adapter, or convert the base"
    );
    let name = tensor.name();
    let shape = tensor.shape();
    let tied_head = base.tensors.get("model.embed_tokens.weight").filter(|_| name == "lm_head.weight");
    let Some(replaced) = base.tensors.get(name).or(tied_head) else {
        return Err(Error::new(format!("the base has no tensor {name}: the skill is for another base")));
    };
    let base_shape = replaced.shape();
    let is_pruned = name.contains(".mlp.")
        && shape.len() == base_shape.len()
        && shape.iter().zip(base_shape).all(|(size, base_size)| size <= base_size);
    let fits = is_pruned || crate::weights::same_but_for_ones(shape, base_shape);
    ensure!(fits, "tensor {name} has shape {shape:?}, but the base's is {base_shape:?}");
    Ok(())
}
