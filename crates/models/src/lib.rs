//! Turns a checkpoint into a plan. Internal to lowbeam.
//!
//! A family and a format together read the config into one typed description. The one decoder then follows that
//! description, taking each weight by its role and checking its shape.

mod config;
mod decoder;
mod export;
mod families;
mod formats;
pub mod limits;
mod random;
mod rope;
mod spec;
mod stored;
mod weights;

pub use export::{Export, Role, export};
pub use lowbeam_plan::{Error, Result};
pub use random::{SHAPES, TINY_FAMILIES, random, random_tiny};

use lowbeam_format::{Checkpoint, Format};
use lowbeam_plan::{Plan, ensure};

#[derive(Clone, Debug)]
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
}

/// Reads only the small tensors; the matrices stay unread until a back end compiles the plan.
pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let (family, spec, mut stored) = read(checkpoint)?;
    let model = decoder::build(family.name, &spec, &mut stored)?;
    Ok(Model { skipped: stored.finish(family.name)?, ..model })
}

/// The config as a description, and the tensors that are to follow it.
fn read(checkpoint: &Checkpoint) -> Result<(&'static families::Family, spec::Spec, stored::Stored<'_>)> {
    ensure!(!checkpoint.is_skill(), "this file is a skill, not a model: run the base model that it was made for");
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
