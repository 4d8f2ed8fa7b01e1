//! MiniMax-M2, which is Mixtral with a sigmoid router, RoPE of a part of each head, and one QK-norm of all heads.

use super::mixtral::{MIXTRAL, Mixtral};
use super::prelude::*;

pub const MINIMAX_M2: Family = Family {
    name: "minimax_m2",
    class: "MiniMaxM2",
    gguf_name: "minimax-m2",
    gguf_layout: Layout::GGUF,
    from_hf,
    from_gguf,
    tiny_config: |hidden| json!({"rotary_dim": hidden / 8}),
    ..MIXTRAL
};

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 196_608, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6,
        "num_experts_per_tok": 8,
    }));
    // The published configs have these keys for their own code. transformers knows only these values.
    config.expect("use_qk_norm", true)?;
    config.expect("qk_norm_type", "per_layer")?;
    config.expect("use_routing_bias", true)?;
    config.expect("scoring_func", "sigmoid")?;
    config.expect("shared_intermediate_size", 0)?;
    config.refuse(&["sliding_window"])?;

    let head_dim = config.size("head_dim", MAX_HEAD_DIM)?;
    let rotary_dim = config.optional_size("rotary_dim", head_dim)?.unwrap_or(head_dim);
    let mixtral = Mixtral::read_hf(config, Rotary::Partial(rotary_dim as f64 / head_dim as f64))?;
    Ok(complete(mixtral.config, mixtral.moe.with_sigmoid_router()))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    Ok(complete(gguf::partly_rotary_decoder(config, weights)?, gguf::sigmoid_moe(config, true)?))
}

fn complete(mut config: DecoderConfig, moe: MoeArgs) -> Box<dyn Architecture> {
    config.attention.qk_norm = Some(config.layer.norm);
    config.attention.qk_norm_spans_heads = true;
    Box::new(Mixtral { config, moe, dense_layers: 0 })
}
