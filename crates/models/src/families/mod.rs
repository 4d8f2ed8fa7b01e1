//! The model families. Each file has one family's config, its tensor names, and its forward pass.

mod gemma3;
mod gpt2;
mod granite;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod smollm3;

use crate::config::shown;
use crate::family::Family;
use crate::{Error, Result};

/// Where two families have the same GGUF architecture, a GGUF file gets the first.
pub const ALL: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    qwen2::QWEN2,
    qwen3::QWEN3,
    qwen3::QWEN3_MOE,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_5_MOE,
    gemma3::GEMMA3,
    gpt2::GPT2,
    smollm3::SMOLLM3,
    granite::GRANITE,
];

/// The family of a Hugging Face `model_type`, or of a CMF `arch_name`.
pub fn of_model_type(model_type: &str) -> Result<&'static Family> {
    let name = model_type.strip_suffix("_text").unwrap_or(model_type);
    ALL.iter().find(|family| family.name == name).ok_or_else(|| unsupported(model_type, |family| family.name))
}

/// The family of a GGUF file's `general.architecture`.
pub fn of_gguf_architecture(architecture: &str) -> Result<&'static Family> {
    let family = ALL.iter().find(|family| family.gguf_name == architecture);
    family.ok_or_else(|| unsupported(architecture, |family| family.gguf_name))
}

fn unsupported(architecture: &str, name_of: fn(&Family) -> &'static str) -> Error {
    let mut known: Vec<&str> = ALL.iter().map(name_of).collect();
    known.dedup();
    Error::new(format!("the architecture {} is not supported: lowbeam runs {}", shown(architecture), known.join(", ")))
}

/// What a family's file needs.
mod prelude {
    pub use crate::Result;
    pub use crate::blocks::*;
    pub use crate::builder::{Dimensions, ModelBuilder};
    pub use crate::config::Config;
    pub use crate::family::{Architecture, Family};
    pub use crate::formats::hf::Rotary;
    pub use crate::formats::{DecoderConfig, gguf, hf};
    pub use crate::limits::*;
    pub use crate::weights::{Layout, Name, Weights};
    pub use lowbeam_plan::{Activation, Value};
    pub use serde_json::json;
}
