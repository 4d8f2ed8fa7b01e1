//! GLM-4.5 to GLM-4.7: a few dense layers, and then DeepSeek V3's mixture of experts. RoPE rotates half of each head,
//! and the larger models have QK-norm. Their checkpoints have an MTP head.

use super::mixtral::Mixtral;
use super::prelude::*;
use crate::blocks::attention::Q_NORM;

pub const GLM4_MOE: Family = Family {
    name: "glm4_moe",
    class: "Glm4Moe",
    gguf_name: "glm4moe",
    hf_layout: Layout {
        synonyms: &[(".shared_experts.", ".shared_expert."), (".gate.e_score_correction_bias", ".expert_bias")],
        ..Layout::HF
    },
    gguf_layout: Layout {
        renames: &[(LayerNorms::PRE_NORM.before_ffn, "{layer}.post_attention_norm.weight")],
        ..Layout::GGUF
    },
    from_hf,
    from_gguf,
    tiny_config: |_| {
        json!({
            "n_routed_experts": 3, "routed_scaling_factor": 1.5, "attention_bias": true, "use_qk_norm": true,
        })
    },
};

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "num_experts_per_tok": 8,
        "n_shared_experts": 1, "first_k_dense_replace": 1, "norm_topk_prob": true,
    }));
    let mut decoder = hf::rotary_decoder(config, Rotary::Partial(0.5))?;
    decoder.attention.output_bias = false;
    decoder.attention.qk_norm = config.flag("use_qk_norm")?.then_some(decoder.layer.norm);
    let dense_layers = config.count("first_k_dense_replace", MAX_LAYERS)?;
    Ok(Box::new(Mixtral { config: decoder, moe: hf::grouped_moe(config)?, dense_layers }))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let mut decoder = gguf::partly_rotary_decoder(config, weights)?;
    decoder.attention.qk_norm = weights.any_layer_has(decoder.dimensions.layers, Q_NORM).then_some(decoder.layer.norm);
    let mut moe = gguf::sigmoid_moe(config, false)?;
    moe.shared_expert = gguf::shared_experts(config)?;
    let dense_layers = config.count("leading_dense_block_count", MAX_LAYERS)?;
    Ok(Box::new(Mixtral { config: decoder, moe, dense_layers }))
}
