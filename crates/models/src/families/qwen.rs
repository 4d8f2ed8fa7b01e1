//! Qwen2 (biases on q, k and v), Qwen3 (a norm on each head of q and k) and Qwen3 with experts.

use super::Family;
use crate::{
    Result,
    config::Config,
    formats::{gguf, hf},
    limits::*,
    spec::{Layers, Local, MoeSpec, Spec},
    stored::Stored,
};
use serde_json::json;

pub const QWEN2: Family = Family { name: "qwen2", class: "Qwen2", gguf_name: "qwen2", hf: qwen2, gguf: qwen2_gguf };
pub const QWEN3: Family = Family { name: "qwen3", class: "Qwen3", gguf_name: "qwen3", hf: qwen3, gguf: qwen3_gguf };
pub const QWEN3_MOE: Family =
    Family { name: "qwen3_moe", class: "Qwen3Moe", gguf_name: "qwen3moe", hf: qwen3_moe, gguf: qwen3_moe_gguf };

fn qwen2(config: &Config) -> Result<Spec> {
    let mut spec = decoder(config, first_local(config)?)?;
    (spec.attention.qkv_bias, spec.attention.out_bias) = (true, false);
    Ok(spec)
}

fn qwen3(config: &Config) -> Result<Spec> {
    let mut spec = decoder(&config.with_defaults(json!({"head_dim": 128})), first_local(config)?)?;
    spec.attention.head_norms = true;
    Ok(spec)
}

fn qwen3_moe(config: &Config) -> Result<Spec> {
    let mut spec = decoder(config, 0)?;
    spec.attention.head_norms = true;
    spec.moe = Some(mixture(config, config.flag("norm_topk_prob")?)?);
    Ok(spec)
}

pub fn mixture(config: &Config, normalize: bool) -> Result<MoeSpec> {
    let experts = config.optional_size("num_experts", MAX_EXPERTS)?;
    Ok(MoeSpec {
        experts: config.optional_size("num_local_experts", MAX_EXPERTS)?.or(experts),
        width: config.optional_size("moe_intermediate_size", MAX_WIDTH)?,
        ..MoeSpec::new(config.size("num_experts_per_tok", MAX_EXPERTS)?, normalize)
    })
}

fn first_local(config: &Config) -> Result<usize> {
    config.with_defaults(json!({"max_window_layers": 28})).count("max_window_layers", usize::MAX)
}

/// With `use_sliding_window`, the layers from `first_local` on have a window, unless `layer_types` lists others.
fn decoder(config: &Config, first_local: usize) -> Result<Spec> {
    let config = &config.with_defaults(json!({"max_position_embeddings": 32_768, "sliding_window": 4096}));
    let mut spec = hf::with_rope(config, hf::decoder(config)?, None)?;
    let sliding = config.flag("use_sliding_window")?;
    let listed = hf::layer_types(config, spec.layers, if sliding { "sliding_attention" } else { "full_attention" })?;
    if sliding && let Some(window) = config.optional_size("sliding_window", MAX_CONTEXT)? {
        spec.attention.local = Some(Local { layers: listed.unwrap_or(Layers::From(first_local)), window, rope: None });
    }
    Ok(spec)
}

fn qwen2_gguf(config: &Config, stored: &mut Stored) -> Result<Spec> {
    gguf::rotary_decoder(config, stored, false)
}

fn qwen3_gguf(config: &Config, stored: &mut Stored) -> Result<Spec> {
    let mut spec = qwen2_gguf(config, stored)?;
    spec.attention.head_norms = true;
    Ok(spec)
}

fn qwen3_moe_gguf(config: &Config, stored: &mut Stored) -> Result<Spec> {
    Ok(Spec { moe: Some(gguf::mixture(config)?), ..qwen3_gguf(config, stored)? })
}
