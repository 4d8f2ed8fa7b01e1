//! The Qwen3.5 hybrids: gated delta nets, with gated attention in every few layers; dense or with experts.

use super::{Family, qwen};
use crate::{
    Result,
    config::Config,
    formats::{gguf, hf},
    limits::*,
    spec::{DeltaSpec, Layers, MoeSpec, SharedExpert, Spec},
    stored::Stored,
    weights::Part,
};
use lowbeam_plan::{Activation, ensure};
use serde_json::{Value, json};

pub const DENSE: Family =
    Family { name: "qwen3_5", class: "Qwen3_5", gguf_name: "qwen35", hf: dense, gguf: dense_gguf };
pub const MOE: Family =
    Family { name: "qwen3_5_moe", class: "Qwen3_5Moe", gguf_name: "qwen35moe", hf: moe, gguf: moe_gguf };

fn dense(config: &Config) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "head_dim": 256, "max_position_embeddings": 32_768, "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    }));
    config.expect("attn_output_gate", true)?;
    // These also choose the activations inside the delta net.
    for key in ["hidden_act", "output_gate_type"] {
        if config.activation(key)? != Activation::Silu {
            return Err(config.unsupported(key, config.text(key)?));
        }
    }
    let mut spec = hf::with_rope(config, hf::decoder(config)?, Some(0.25))?;
    let layers = hf::layer_types(config, spec.layers, "linear_attention")?.map_or_else(|| periodic(config), Ok)?;
    spec.layout.centred_gains = true;
    Ok(hybrid(spec, delta(config, layers)?))
}

fn moe(config: &Config) -> Result<Spec> {
    config.expect("norm_topk_prob", true)?;
    let width = config.optional_size("shared_expert_intermediate_size", MAX_WIDTH)?;
    let moe = MoeSpec { shared: Some(SharedExpert { width, weighted: true }), ..qwen::mixture(config, true)? };
    Ok(Spec { moe: Some(moe), ..dense(config)? })
}

/// Reads the keys that Hugging Face and CMF spell alike.
pub fn delta(config: &Config, layers: Layers) -> Result<DeltaSpec> {
    Ok(DeltaSpec {
        layers,
        key_heads: config.size("linear_num_key_heads", MAX_HEADS)?,
        value_heads: config.size("linear_num_value_heads", MAX_HEADS)?,
        key_dim: config.size("linear_key_head_dim", MAX_HEAD_DIM)?,
        value_dim: config.size("linear_value_head_dim", MAX_HEAD_DIM)?,
        taps: config.size("linear_conv_kernel_dim", MAX_CONV_TAPS)?,
    })
}

fn dense_gguf(config: &Config, stored: &mut Stored) -> Result<Spec> {
    let mut spec = gguf::rotary_decoder(config, stored, true)?;
    spec.layout.name =
        |part, layer| gguf::name(if part == Part::FfnNorm { Part::MixerOutputNorm } else { part }, layer);
    let listed = config.list("attention.recurrent_layers", config.size("block_count", MAX_LAYERS)?, Value::as_bool)?;
    let value_heads = config.size("ssm.time_step_rank", MAX_HEADS)?;
    let width = config.size("ssm.inner_size", value_heads * MAX_HEAD_DIM)?;
    ensure!(width.is_multiple_of(value_heads), "the config's ssm.inner_size is not {value_heads} equal heads");
    let delta = DeltaSpec {
        layers: listed.map(Layers::Listed).unwrap_or(periodic(config)?),
        key_heads: config.size("ssm.group_count", MAX_HEADS)?,
        value_heads,
        key_dim: config.size("ssm.state_size", MAX_HEAD_DIM)?,
        value_dim: width / value_heads,
        taps: config.size("ssm.conv_kernel", MAX_CONV_TAPS)?,
    };
    Ok(hybrid(spec, delta))
}

fn moe_gguf(config: &Config, stored: &mut Stored) -> Result<Spec> {
    let moe = MoeSpec { shared: Some(SharedExpert { width: None, weighted: true }), ..gguf::mixture(config)? };
    Ok(Spec { moe: Some(moe), ..dense_gguf(config, stored)? })
}

fn periodic(config: &Config) -> Result<Layers> {
    Ok(Layers::ExceptEvery(config.optional_size("full_attention_interval", usize::MAX)?.unwrap_or(4)))
}

fn hybrid(mut spec: Spec, delta: DeltaSpec) -> Spec {
    (spec.attention.head_norms, spec.attention.gated, spec.delta) = (true, true, Some(delta));
    spec
}
