//! The model families. Each file says what sets its family apart, in each format.

mod gemma3;
pub mod gpt2;
mod llama;
mod qwen;
pub mod qwen3_5;

use crate::{Error, Result, config::Config, formats::gguf, shown, spec::Spec, stored::Stored, weights::Layout};

pub struct Family {
    /// Its `model_type` in Hugging Face and CMF; the text model inside a multimodal one adds `_text`.
    pub name: &'static str,
    /// How the names of its classes in transformers begin.
    pub class: &'static str,
    /// Its `general.architecture` in GGUF.
    pub gguf_name: &'static str,
    pub hf: fn(&Config) -> Result<Spec>,
    pub gguf: fn(&Config, &mut Stored) -> Result<Spec>,
}

const ALL: &[Family] = &[
    llama::LLAMA,
    llama::MISTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen3_5::DENSE,
    qwen3_5::MOE,
    gemma3::GEMMA3,
    gpt2::GPT2,
];

impl Family {
    pub fn of_model_type(model_type: &str) -> Result<&'static Self> {
        find(model_type, model_type.strip_suffix("_text").unwrap_or(model_type), |family| family.name)
    }

    pub fn of_gguf(architecture: &str) -> Result<&'static Self> {
        find(architecture, architecture, |family| family.gguf_name)
    }

    /// How llama.cpp's converter orders its rows.
    pub fn gguf_layout(&self) -> Layout {
        Layout { interleaved: self.gguf_name == llama::LLAMA.gguf_name, ..gguf::LAYOUT }
    }

    pub fn of_cmf(arch_name: &str) -> Result<&'static Self> {
        match arch_name == gpt2::GPT2.name {
            true => Err(Error::new("CMF cannot describe gpt2: use its Hugging Face folder or a GGUF file")),
            false => Self::of_model_type(arch_name),
        }
    }
}

fn find(given: &str, wanted: &str, name: fn(&Family) -> &'static str) -> Result<&'static Family> {
    ALL.iter().find(|family| name(family) == wanted).ok_or_else(|| {
        let mut known: Vec<_> = ALL.iter().map(name).collect();
        known.dedup();
        Error::new(format!("the architecture {} is not supported: lowbeam runs {}", shown(given), known.join(", ")))
    })
}
