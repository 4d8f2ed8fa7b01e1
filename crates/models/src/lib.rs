//! Turns a checkpoint into a plan. Internal to lowbeam.
//!
//! A family and a format together read the config into one typed description. The one decoder then follows that
//! description, taking each weight by its role and checking its shape.

mod config;
mod decoder;
mod draft_head;
mod export;
mod families;
mod formats;
pub mod limits;
mod lora;
mod random;
mod rope;
mod spec;
mod stored;
mod weights;

pub use export::{Export, Role, export};
pub use lora::{Lora, bake, exact_enough};
pub use lowbeam_plan::{Error, Result};
pub use random::{SHAPES, TINY_FAMILIES, random, random_tiny};

use lowbeam_codec::Tensor;
use lowbeam_format::{Checkpoint, Format};
use lowbeam_plan::{Plan, Remedy, ensure};
use std::sync::Arc;

#[derive(Clone)]
pub struct Model {
    pub plan: Plan,
    /// The same for every format: `llama`, `qwen3_moe`, `gemma3` and so on.
    pub family: String,
    pub layers: usize,
    pub hidden: usize,
    /// The most positions that it was trained for.
    pub context: usize,
    /// What the checkpoint holds and the plan knowingly leaves out, in words.
    pub skipped: Vec<String>,
    anatomy: Arc<Anatomy>,
}

/// What it takes to fit an adapter to a plan.
struct Anatomy {
    family: &'static families::Family,
    spec: spec::Spec,
    /// The layer and the role of each weight, but for a draft head's.
    parts: Vec<(usize, weights::Part)>,
}

/// Reads only the small tensors; the matrices stay unread until a back end compiles the plan.
pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let (family, spec, mut stored) = read(checkpoint)?;
    let model = decoder::build(family, spec, &mut stored, None)?;
    Ok(Model { skipped: stored.finish(family.name)?, ..model })
}

/// The same with its multi-token prediction head, if it has any tensors of one.
pub fn build_with_head(checkpoint: &Checkpoint) -> Result<Option<Model>> {
    let (family, spec, mut stored) = read(checkpoint)?;
    let mut head = draft_head::stored(checkpoint, &spec)?;
    if !head.any("") {
        return Ok(None);
    }
    let model = decoder::build(family, spec, &mut stored, Some(&mut head))?;
    head.finish(family.name)?;
    let mut skipped = stored.finish(family.name)?;
    skipped.retain(|what| !what.starts_with(formats::MTP));
    Ok(Some(Model { skipped, ..model }))
}

/// A CMF model with a skill's tensors in place of its own, and with the skill's file's description of it.
pub fn replace(base: &Checkpoint, file: &Checkpoint, tensors: &[Tensor]) -> Result<Checkpoint> {
    tensors.iter().try_for_each(|tensor| check_replacement(base, tensor))?;
    let mut changed = base.clone();
    changed.tensors.extend(tensors.iter().map(|tensor| (tensor.name().into(), tensor.clone())));
    changed.config["arch"] = file.config["arch"].clone();
    Ok(changed)
}

/// A skill's tensor has the shape of its base's. But a feed-forward network may be narrower, and a head new.
pub fn check_replacement(base: &Checkpoint, tensor: &Tensor) -> Result<()> {
    let (name, shape) = (tensor.name(), tensor.shape());
    let tied = base.tensors.get("model.embed_tokens.weight").filter(|_| name == "lm_head.weight");
    let lacking = || Error::new(format!("the base has no tensor {name}: the skill is for another base"));
    let old = base.tensors.get(name).or(tied).ok_or_else(lacking)?.shape();
    let narrower =
        name.contains(".mlp.") && shape.len() == old.len() && shape.iter().zip(old).all(|(new, old)| new <= old);
    let long = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    ensure!(narrower || long(shape) == long(old), "tensor {name} has shape {shape:?}, but the base's is {old:?}");
    Ok(())
}

/// The config as a description, and the tensors that are to follow it.
fn read(checkpoint: &Checkpoint) -> Result<(&'static families::Family, spec::Spec, stored::Stored<'_>)> {
    ensure!(!checkpoint.is_skill(), "this file is a skill, not a model: run the base model that it was made for");
    ensure!(!checkpoint.is_adapter(), [Remedy::LoadAsSkill], "this is an adapter, not a model");
    let mut stored = stored::Stored::new(checkpoint);
    let (family, spec) = match checkpoint.format {
        Format::HuggingFace => formats::hf::read(&checkpoint.config, &mut stored),
        Format::Gguf => formats::gguf::read(&checkpoint.config, &mut stored),
        Format::Cmf => formats::cmf::read(&checkpoint.config, &mut stored),
    }?;
    Ok((family, spec, stored))
}

/// Text from a file, made fit for a one-line message.
fn shown(text: impl ToString) -> String {
    const LONGEST: usize = 120;
    let text = text.to_string();
    let kept = text.chars().take(LONGEST).map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c });
    kept.chain(text.chars().nth(LONGEST).map(|_| '…')).collect()
}
