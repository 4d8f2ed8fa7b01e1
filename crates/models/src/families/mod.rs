//! The model families. Each file has one family's config, its tensor names, and its forward pass.

mod bert;
mod deepseek_v3;
mod gemma2;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt2;
mod gpt_oss;
mod granite;
mod granite4;
mod laguna;
mod lfm2;
mod lfm3;
mod llama;
mod minimax_m2;
mod ministral3;
mod mistral;
mod mixtral;
mod muse_glimmer;
mod nemotron_h;
mod nomic_bert;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_next;
mod qwen4;
mod qwen_vl;
mod smollm3;

use crate::config::{Config, shown};
use crate::family::Family;
use crate::limits::MAX_EXPERTS;
use crate::{Error, Result};

/// Where two families have the same GGUF architecture, a GGUF file gets the first.
pub const ALL: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    mixtral::MIXTRAL,
    ministral3::MINISTRAL3,
    qwen2::QWEN2,
    qwen3::QWEN3,
    qwen3::QWEN3_MOE,
    qwen_vl::QWEN2_5_VL,
    qwen_vl::QWEN3_VL,
    qwen_vl::QWEN3_VL_MOE,
    qwen3_next::QWEN3_NEXT,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_5_MOE,
    qwen4::QWEN4_EXP,
    qwen4::QWEN4_MOE,
    qwen4::QWEN4,
    gemma3::GEMMA3,
    gemma2::GEMMA2,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED,
    gpt_oss::GPT_OSS,
    gpt2::GPT2,
    smollm3::SMOLLM3,
    phi3::PHI3,
    muse_glimmer::MUSE_GLIMMER,
    laguna::LAGUNA,
    glm4_moe::GLM4_MOE,
    deepseek_v3::DEEPSEEK_V3,
    deepseek_v3::GLM4_MOE_LITE,
    minimax_m2::MINIMAX_M2,
    lfm2::LFM2,
    lfm2::LFM2_MOE,
    lfm3::LFM3,
    granite::GRANITE,
    granite4::GRANITE4,
    nemotron_h::NEMOTRON_H,
    nemotron_h::NEMOTRON_H_MOE,
];

/// The families that are only ever encoders.
pub mod encoders {
    use super::{Family, bert, nomic_bert};

    pub const ALL: &[Family] = &[bert::BERT, bert::XLM_ROBERTA, nomic_bert::NOMIC_BERT];
}

/// The family of a Hugging Face `model_type`, or of a CMF `arch_name`.
pub fn of_model_type(model_type: &str) -> Result<&'static Family> {
    let name = model_type.strip_suffix("_text").unwrap_or(model_type);
    ALL.iter().find(|family| family.name == name).ok_or_else(|| unsupported(model_type, |family| family.name))
}

/// The family of a GGUF file, whose `general.architecture` is given. Mixtral's files say that they are Llama.
pub fn of_gguf_metadata(metadata: &Config, architecture: &str) -> Result<&'static Family> {
    if architecture == mixtral::MIXTRAL.gguf_name && metadata.count("llama.expert_count", MAX_EXPERTS)? > 0 {
        return Ok(&mixtral::MIXTRAL);
    }
    let family = ALL.iter().find(|family| family.gguf_name == architecture);
    family.ok_or_else(|| unsupported(architecture, |family| family.gguf_name))
}

fn unsupported(architecture: &str, name_of: fn(&Family) -> &'static str) -> Error {
    let mut known: Vec<&str> = ALL.iter().chain(encoders::ALL).map(name_of).collect();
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
