//! Skills: LoRA adapters, and the changed tensors of fine-tunes, that run beside their base model.

mod apply;
mod files;

pub use files::{SkillBuilder, SkillInfo, add_skill, remove_skill};
