//! DeepSeek V3 and GLM-4.7-Flash: multi-head latent attention (MLA), a few dense layers, and then a mixture of experts
//! with grouped routing. Their GGUF files are alike.

use super::glm4_moe::GLM4_MOE;
use super::prelude::*;
use crate::blocks::attention::inverse_sqrt;
use crate::blocks::moe::{ROUTER, ROUTER_BIAS};
use crate::rope::{RopeArgs, Scaling};
use lowbeam_error::ensure;

pub const DEEPSEEK_V3: Family = Family {
    name: "deepseek_v3",
    class: "DeepseekV3",
    gguf_name: "deepseek2",
    hf_layout: GLM4_MOE.hf_layout,
    gguf_layout: Layout::GGUF,
    from_hf,
    from_gguf,
    tiny_config: |hidden| {
        json!({
            "num_key_value_heads": 4, "q_lora_rank": hidden, "kv_lora_rank": hidden, "qk_nope_head_dim": hidden,
            "qk_rope_head_dim": 32, "v_head_dim": hidden / 4, "first_k_dense_replace": 1, "n_routed_experts": 3,
            "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.5,
        })
    },
};

pub const GLM4_MOE_LITE: Family =
    Family { name: "glm4_moe_lite", class: "Glm4MoeLite", from_hf: glm_from_hf, ..DEEPSEEK_V3 };

struct DeepseekV3 {
    config: DecoderConfig,
    attention: LatentAttentionArgs,
    moe: MoeArgs,
    sparse_layers: LayerSet,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 4096, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "first_k_dense_replace": 3, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }));
    read_hf(config, LayerSet::From(config.count("first_k_dense_replace", MAX_LAYERS)?))
}

fn glm_from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "qk_nope_head_dim": 192,
        "v_head_dim": 256, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8,
    }));
    let is_sparse = |kind: &serde_json::Value| (kind == "sparse" || kind == "dense").then(|| kind == "sparse");
    let listed = config.list("mlp_layer_types", config.size("num_hidden_layers", MAX_LAYERS)?, is_sparse)?;
    if listed.is_none() {
        config.expect("first_k_dense_replace", 1)?;
    }
    read_hf(config, listed.map_or(LayerSet::From(1), LayerSet::Listed))
}

fn read_hf(config: &Config, sparse_layers: LayerSet) -> Result<Box<dyn Architecture>> {
    let mut config = config.with_defaults(json!({
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_shared_experts": 1, "norm_topk_prob": true,
    }));
    config.expect("moe_layer_freq", 1)?;
    let heads = config.size("num_attention_heads", MAX_HEADS)?;
    config.expect("num_key_value_heads", heads)?;
    // As in transformers, RoPE takes the rotated part for a whole head.
    let rotary_dim = config.size("qk_rope_head_dim", MAX_HEAD_DIM - 1)?;
    config.set("head_dim", rotary_dim);
    let parameters = hf::rope_parameters(&config)?;
    let decoder = hf::decoder(&config)?;
    let base = config.optional_number("rope_theta", ROPE_BASE)?.unwrap_or(1e4);
    let rope = hf::rope(&config, &parameters, &decoder, base, Rotary::WholeHead)?;

    let nope_dim = config.size("qk_nope_head_dim", MAX_HEAD_DIM)?;
    let mscale_all_dim = parameters.optional_number("mscale_all_dim", 0.0..=*FACTOR.end())?.unwrap_or(0.0);
    let attention = LatentAttentionArgs {
        heads,
        query_rank: config.optional_size("q_lora_rank", MAX_WIDTH)?,
        kv_rank: config.size("kv_lora_rank", MAX_HEAD_DIM - rotary_dim)?,
        nope_dim,
        value_dim: config.size("v_head_dim", MAX_HEAD_DIM)?,
        scale: score_scale(nope_dim, &rope, mscale_all_dim),
        rope,
        interleaved_rope: config.with_defaults(json!({"rope_interleave": true})).flag("rope_interleave")?,
        bias: decoder.attention.output_bias,
    };
    Ok(Box::new(DeepseekV3 { config: decoder, attention, moe: hf::grouped_moe(&config)?, sparse_layers }))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let heads = config.size("attention.head_count", MAX_HEADS)?;
    let rotary_dim = config.size("rope.dimension_count", MAX_HEAD_DIM - 1)?;
    let kv_rank = config.size("attention.kv_lora_rank", MAX_HEAD_DIM - rotary_dim)?;
    // Older files give the sizes of a head under the usual keys. Newer ones give those of the KV cache there.
    let mut suffix = "";
    if config.get("attention.key_length_mla").is_some() {
        config.expect("attention.key_length", rotary_dim + kv_rank)?;
        config.expect("attention.value_length", kv_rank)?;
        suffix = "_mla";
    }
    let key_dim = config.size(&format!("attention.key_length{suffix}"), MAX_HEAD_DIM)?;
    let value_dim = config.size(&format!("attention.value_length{suffix}"), MAX_HEAD_DIM)?;
    ensure!(key_dim > rotary_dim, "the config rotates {rotary_dim} values of a head of {key_dim}, which is too many");

    let mut usual_keys = config.clone();
    usual_keys.remove("attention.value_length");
    let mut decoder = gguf::partly_rotary_decoder(&usual_keys, weights)?;
    let mut rope = config.required("rope.dimension_count", decoder.attention.rope.take())?;
    // The file holds a tenth of `mscale_all_dim`, and no `mscale`. As llama.cpp does, this takes the two to be equal.
    let log_multiplier = config.optional_number("rope.scaling.yarn_log_multiplier", 0.0..=*FACTOR.end())?;
    let mscale_all_dim = 10.0 * log_multiplier.unwrap_or(0.0);
    if let Scaling::Yarn(yarn) = &rope.scaling
        && mscale_all_dim > 0.0
        && config.get("rope.scaling.yarn_attn_factor").is_none()
    {
        rope.magnitude /= yarn.magnitude(1.0);
    }
    let nope_dim = key_dim - rotary_dim;
    let attention = LatentAttentionArgs {
        heads,
        query_rank: Some(config.count("attention.q_lora_rank", MAX_WIDTH)?).filter(|&rank| rank > 0),
        kv_rank,
        nope_dim,
        value_dim,
        scale: score_scale(nope_dim, &rope, mscale_all_dim),
        rope,
        interleaved_rope: true,
        bias: decoder.attention.output_bias,
    };

    // Files of both GLM-4.7-Flash and DeepSeek V2 may name no gating function. Only the former's router has a bias.
    let layers = decoder.dimensions.layers;
    ensure!(
        weights.any_layer_has(layers, ROUTER_BIAS) || !weights.any_layer_has(layers, ROUTER),
        "its router has no tensor exp_probs_b, so it is DeepSeek V2 or a relative: lowbeam runs only V3's router"
    );
    let mut moe = gguf::sigmoid_moe(&with_groups_of_v3(config)?, false)?;
    moe.shared_expert = gguf::shared_experts(config)?;
    let sparse_layers = LayerSet::From(config.count("leading_dense_block_count", MAX_LAYERS)?);
    Ok(Box::new(DeepseekV3 { config: decoder, attention, moe, sparse_layers }))
}

/// Older files and Ollama's do not record the router's groups. Those of DeepSeek V3 and R1 are known by its size.
fn with_groups_of_v3(config: &Config) -> Result<Config> {
    const LAYERS: usize = 61;
    const EXPERTS: usize = 256;
    let is_v3 = gguf::mtp_blocks(config)?.start == LAYERS && config.count("expert_count", MAX_EXPERTS)? == EXPERTS;
    Ok(config.with_defaults(if is_v3 {
        json!({"expert_group_count": 8, "expert_group_used_count": 4})
    } else {
        json!({})
    }))
}

/// The scale of the scores. With YaRN it has the square of a magnitude, which so reaches all numbers of a head.
fn score_scale(nope_dim: usize, rope: &RopeArgs, mscale_all_dim: f64) -> f32 {
    let magnitude = if let Scaling::Yarn(yarn) = &rope.scaling { yarn.magnitude(mscale_all_dim) } else { 1.0 };
    inverse_sqrt((nope_dim + rope.rotary_dim) as f64) * magnitude.powi(2) as f32
}

impl DeepseekV3 {
    fn layer(&self, model: &mut ModelBuilder, x: Value, has_experts: bool) -> Result<Value> {
        decoder_layer(
            model,
            x,
            &self.config.layer,
            |model, x| latent_attention(model, x, &self.attention),
            |model, x| moe_or_mlp(model, x, has_experts.then_some(&self.moe), &self.config.mlp),
        )
    }
}

impl Architecture for DeepseekV3 {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let mut x = token_embedding(model, &self.config.embedding)?;
        for layer in 0..self.config.dimensions.layers {
            model.begin_layer(layer)?;
            x = self.layer(model, x, self.sparse_layers.contains(layer))?;
        }
        lm_head(model, x, &self.config.lm_head)
    }

    /// The head's layer always has experts.
    fn mtp_head(&self, model: &mut ModelBuilder) -> Result<Value> {
        mtp_head(model, &self.config.embedding, &self.config.lm_head, |model, x| self.layer(model, x, true))
    }
}
