//! Llama, which SmolLM2 also is, and Mistral, which adds a sliding window.

use super::Family;
use crate::{
    Result,
    config::Config,
    formats::{gguf, hf},
    limits::MAX_CONTEXT,
    spec::{Layers, Local, Spec},
    stored::Stored,
};
use serde_json::json;

pub const LLAMA: Family = Family { name: "llama", class: "Llama", gguf_name: "llama", hf: llama, gguf: from_gguf };
pub const MISTRAL: Family = Family { name: "mistral", class: "Mistral", hf: mistral, ..LLAMA };

fn llama(config: &Config) -> Result<Spec> {
    let config = &config.with_defaults(json!({"max_position_embeddings": 2048}));
    let mut spec = hf::with_rope(config, hf::decoder(config)?, None)?;
    spec.ffn.bias = config.flag("mlp_bias")?;
    Ok(spec)
}

fn mistral(config: &Config) -> Result<Spec> {
    let defaults = json!({"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096});
    let config = &config.with_defaults(defaults);
    let mut spec = llama(config)?;
    let layers = hf::layer_types(config, spec.layers, "sliding_attention")?.unwrap_or(Layers::From(0));
    let window = config.optional_size("sliding_window", MAX_CONTEXT)?;
    spec.attention.local = window.map(|window| Local { layers, window, rope: None });
    Ok(spec)
}

/// The converter reorders the rows of q and k for this family alone, and does not record Mistral's window.
fn from_gguf(config: &Config, stored: &mut Stored) -> Result<Spec> {
    let mut spec = gguf::rotary_decoder(config, stored, false)?;
    spec.layout.interleaved = true;
    Ok(spec)
}
