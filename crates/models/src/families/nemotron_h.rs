//! Nemotron-H, Nemotron Nano 2 and Nemotron 3. Each layer is a single block: Mamba-2, attention without RoPE, or a
//! feed-forward network with ReLU² and no gate. That network is dense, or an MoE, whose experts may work in a latent
//! space that is narrower than the model.

use super::llama::GGUF_LAYOUT;
use super::prelude::*;
use crate::blocks::layer::residual;
use crate::blocks::moe::{self, DOWN_EXPERTS, SHARED_DOWN_PROJ, SHARED_UP_PROJ, UP_EXPERTS};
use crate::weights::{Layer, MatrixSpec, TensorKey};

pub const NEMOTRON_H: Family = Family {
    name: "nemotron_h",
    class: "NemotronH",
    gguf_name: "nemotron_h",
    hf_layout: Layout {
        // The checkpoints call every kind of block `mixer`.
        synonyms: &[
            ("backbone.", "model."),
            (".embeddings.", ".embed_tokens."),
            (".norm_f.", ".norm."),
            (".mixer.q_proj.", ".self_attn.q_proj."),
            (".mixer.k_proj.", ".self_attn.k_proj."),
            (".mixer.v_proj.", ".self_attn.v_proj."),
            (".mixer.o_proj.", ".self_attn.o_proj."),
            (".mixer.up_proj.", ".mlp.up_proj."),
            (".mixer.down_proj.", ".mlp.down_proj."),
            (".mixer.gate.e_score_correction_bias", ".mlp.expert_bias"),
            (".mixer.gate.", ".mlp.gate."),
            (".mixer.experts.", ".mlp.experts."),
            (".mixer.shared_experts.", ".mlp.shared_expert."),
            // These two are MLX's.
            (".mixer.switch_mlp.fc1.", ".mlp.switch_mlp.up_proj."),
            (".mixer.switch_mlp.fc2.", ".mlp.switch_mlp.down_proj."),
            (".mixer.fc", ".mlp.fc"),
            (".mixer.", ".mamba."),
        ],
        ..Layout::HF
    },
    gguf_layout: GGUF_LAYOUT,
    from_hf,
    from_gguf,
    tiny_config: |hidden| tiny_config("M-*", hidden),
};

/// Only GGUF gives the MoE models a name of their own.
pub const NEMOTRON_H_MOE: Family = Family {
    name: "nemotron_h_moe",
    gguf_name: "nemotron_h_moe",
    tiny_config: |hidden| tiny_config("MEM", hidden),
    ..NEMOTRON_H
};

const NORM: Name = Name::new("{layer}.norm.weight", "{layer}.attn_norm.weight");
const TO_LATENT_PROJ: Name = Name::new("{layer}.mlp.fc1_latent_proj.weight", "{layer}.ffn_latent_down.weight");
const FROM_LATENT_PROJ: Name = Name::new("{layer}.mlp.fc2_latent_proj.weight", "{layer}.ffn_latent_up.weight");

#[derive(Clone, Copy, PartialEq, Eq)]
enum Block {
    Mamba2,
    Attention,
    Mlp,
    Moe,
}

struct NemotronH {
    config: DecoderConfig,
    blocks: Vec<Block>,
    mamba: Mamba2Args,
    /// This is present if any block is an MoE.
    moe: Option<LatentMoe>,
}

struct LatentMoe {
    args: MoeArgs,
    shared_width: Option<usize>,
    /// The width of the routed experts' inputs and results. Without it, they have the model's own.
    latent_width: Option<usize>,
}

fn tiny_config(pattern: &str, hidden: usize) -> serde_json::Value {
    json!({
        "hybrid_override_pattern": pattern, "mamba_num_heads": 4, "mamba_head_dim": hidden / 4, "n_groups": 2,
        "ssm_state_size": 16, "n_routed_experts": 3, "moe_shared_expert_intermediate_size": hidden,
        "moe_latent_size": hidden,
    })
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let mut config = config.clone();
    for (older, key) in [
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_conv", "conv_kernel"),
        ("mamba_dt_limit", "time_step_limit"),
        ("mamba_conv_bias", "use_conv_bias"),
    ] {
        if let Some(value) = config.remove(older) {
            config.set(key, value);
        }
    }
    let head_dim = config.optional_size("attention_head_dim", MAX_HEAD_DIM)?.unwrap_or(128);
    let mut config = config.with_defaults(json!({
        "max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": head_dim, "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2", "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8,
        "conv_kernel": 4, "use_conv_bias": true, "norm_topk_prob": true,
    }));
    config.refuse(&["sliding_window", "block_configs"])?;
    config.expect("mamba_hidden_act", "silu")?;
    hf::refuse_time_step_limit(&config)?;
    let blocks = hf_blocks(&config)?;
    config.set("num_hidden_layers", blocks.len());
    config.set("rms_norm_eps", config.number("layer_norm_epsilon", EPSILON)?);

    let mut decoder = hf::decoder(&config)?;
    decoder.mlp.gate = None;
    decoder.mlp.activation = config.activation("mlp_hidden_act")?;
    decoder.mlp.bias = config.flag("mlp_bias")?;
    let mamba = Mamba2Args {
        heads: config.size("mamba_num_heads", MAX_HEADS)?,
        head_dim: config.size("mamba_head_dim", MAX_HEAD_DIM)?,
        groups: config.size("n_groups", MAX_HEADS)?,
        state_dim: config.size("ssm_state_size", MAX_HEAD_DIM)?,
        taps: config.size("conv_kernel", MAX_CONV_TAPS)?,
        conv_bias: config.flag("use_conv_bias")?,
        projection_bias: config.flag("use_bias")?,
        epsilon: decoder.layer.norm.epsilon,
    };
    let mut moe = None;
    if blocks.contains(&Block::Moe) {
        moe = Some(LatentMoe {
            args: hf::grouped_moe(&config)?,
            shared_width: config.optional_size("moe_shared_expert_intermediate_size", MAX_WIDTH)?,
            latent_width: config.optional_size("moe_latent_size", MAX_WIDTH)?,
        });
    }
    Ok(Box::new(NemotronH { config: decoder, blocks, mamba, moe }))
}

/// transformers 5 lists the blocks by name. The published configs have a character for each.
fn hf_blocks(config: &Config) -> Result<Vec<Block>> {
    const PATTERN: &str = "hybrid_override_pattern";
    let block_of = |name: &str| match name {
        "M" | "mamba" | "linear_attention" => Some(Block::Mamba2),
        "*" | "attention" | "full_attention" => Some(Block::Attention),
        "-" | "mlp" => Some(Block::Mlp),
        "E" | "moe" => Some(Block::Moe),
        _ => None,
    };
    for key in ["layer_types", "layers_block_type"] {
        if let Some(blocks) = config.entries(key, |name| block_of(name.as_str()?))? {
            return Ok(blocks);
        }
    }
    let names = config.text(PATTERN)?.chars().map(String::from);
    names.map(|name| block_of(&name).ok_or_else(|| config.unsupported(PATTERN, name))).collect()
}

/// GGUF lists each layer's KV heads and feed-forward width. A layer in which both are 0 is Mamba-2.
fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    const RMS_EPSILON: &str = "attention.layer_norm_rms_epsilon";
    let (config, without_attention) = &gguf::hybrid_config(config)?;
    let epsilon = config.optional_number("attention.layer_norm_epsilon", EPSILON)?;
    let epsilon = config.required(RMS_EPSILON, config.optional_number(RMS_EPSILON, EPSILON)?.or(epsilon))?;
    // The converter writes these, though the model has no RoPE.
    config.get("rope.dimension_count");
    config.get("rope.freq_base");
    let mut decoder = gguf::decoder(config, weights, NormArgs::rms(epsilon))?;
    decoder.mlp.gate = None;
    decoder.mlp.activation = Activation::ReluSquared;

    let mut moe = None;
    if config.count("expert_count", MAX_EXPERTS)? > 0 {
        // However many shared experts the file counts, they are one network.
        config.count("expert_shared_count", MAX_EXPERTS)?;
        // Ollama's files lack this key.
        let stated_width = Some(config.count("moe_latent_size", MAX_WIDTH)?).filter(|&width| width > 0);
        let latent_width = stated_width.or_else(|| stored_latent_width(weights, decoder.dimensions.layers));
        moe = Some(LatentMoe { args: gguf::sigmoid_moe(config, false)?, shared_width: None, latent_width });
    }
    let widths = gguf::sizes_by_layer(config, "feed_forward_length", gguf::mtp_blocks(config)?.end, 0..=MAX_WIDTH)?;
    let block_of = |layer: usize| match widths[layer] {
        0 if without_attention.contains(layer) => Block::Mamba2,
        0 => Block::Attention,
        _ if moe.is_some() => Block::Moe,
        _ => Block::Mlp,
    };
    let blocks = (0..decoder.dimensions.layers).map(block_of).collect();
    let mamba = gguf::mamba2(config, weights, &decoder)?;
    Ok(Box::new(NemotronH { config: decoder, blocks, mamba, moe }))
}

fn stored_latent_width(weights: &Weights, layers: usize) -> Option<usize> {
    let shape = (0..layers).find_map(|layer| weights.shape(TensorKey::new(TO_LATENT_PROJ, Layer::Model(layer))))?;
    shape.first().copied().filter(|width| (1..=MAX_WIDTH).contains(width))
}

impl LatentMoe {
    /// The experts have the activation and the biases of the `dense` network, but the routed ones have no biases.
    fn forward(&self, model: &mut ModelBuilder, x: Value, dense: &MlpArgs) -> Result<Value> {
        let hidden = model.dimensions.hidden;
        let spec = |name, rows, columns| MatrixSpec::new(name, rows, columns).bias(dense.bias);
        let scores = moe::router_scores(model, x, &self.args)?;
        let mut input = x;
        if let Some(latent_width) = self.latent_width {
            let to_latent = model.weights.projection(spec(TO_LATENT_PROJ, latent_width, hidden))?;
            input = model.linear(x, &to_latent)?;
        }
        let shared_args = MlpArgs { width: self.shared_width, up: SHARED_UP_PROJ, down: SHARED_DOWN_PROJ, ..*dense };
        let shared = mlp(model, x, &shared_args)?;

        let count = model.plan.shape(scores).width;
        let input_width = model.plan.shape(input).width;
        let width = self.args.width.map_or_else(|| model.weights.expert_columns(DOWN_EXPERTS, MAX_WIDTH), Ok)?;
        let up_projs = model.weights.experts(UP_EXPERTS, count, [width, input_width])?;
        let down_projs = model.weights.experts(DOWN_EXPERTS, count, [input_width, width])?;
        let route = moe::route(model, scores, &self.args)?;
        let y = moe::routed_linear(model, input, route, &up_projs)?;
        let y = model.plan.activate(y, dense.activation)?;
        let y = moe::routed_linear(model, y, route, &down_projs)?;
        let mut y = model.plan.combine(y, route)?;

        if let Some(latent_width) = self.latent_width {
            let from_latent = model.weights.projection(spec(FROM_LATENT_PROJ, hidden, latent_width))?;
            y = model.linear(y, &from_latent)?;
        }
        model.plan.add(y, shared)
    }
}

impl Architecture for NemotronH {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for (layer, &block) in self.blocks.iter().enumerate() {
            model.begin_layer(layer)?;
            if matches!(block, Block::Mlp | Block::Moe) {
                x = model.gather_in_last_layer(x)?;
            }
            x = residual(model, x, &config.layer, NORM, None, |model, x| match (block, &self.moe) {
                (Block::Mamba2, _) => mamba2(model, x, &self.mamba),
                (Block::Attention, _) => attention(model, x, &config.attention),
                (Block::Moe, Some(moe)) => moe.forward(model, x, &config.mlp),
                (Block::Mlp | Block::Moe, _) => mlp(model, x, &config.mlp),
            })?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
