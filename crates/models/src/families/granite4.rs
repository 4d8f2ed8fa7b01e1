//! Granite 4. It has Granite's multipliers, and most of its layers have Mamba-2 in place of attention, which then has
//! no RoPE. Every layer has a dense feed-forward network, and in the larger models an MoE beside that.

use super::granite::{GRANITE, Granite};
use super::prelude::*;

pub const GRANITE4: Family = Family {
    name: "granitemoehybrid",
    class: "GraniteMoeHybrid",
    gguf_name: "granitehybrid",
    hf_layout: Layout {
        synonyms: &[
            // These three are MLX's, in a model with no experts.
            (".mlp.gate_proj.", ".shared_mlp.gate_proj."),
            (".mlp.up_proj.", ".shared_mlp.up_proj."),
            (".mlp.down_proj.", ".shared_mlp.output_linear."),
            (".block_sparse_moe.input_linear.weight", ".mlp.experts.gate_up_proj"),
            (".block_sparse_moe.output_linear.weight", ".mlp.experts.down_proj"),
            (".router.layer.", ".router."),
            (".block_sparse_moe.router.", ".mlp.gate."),
            (".block_sparse_moe.", ".mlp."),
        ],
        ..Layout::HF
    },
    from_hf,
    from_gguf,
    tiny_config: |hidden| {
        json!({
            "layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_expand": 1, "mamba_d_state": 16,
            "num_local_experts": 3, "intermediate_size": hidden, "shared_intermediate_size": hidden,
            "embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 1.5,
        })
    },
    ..GRANITE
};

/// The dense network of a model with no experts. Only converted files and MLX's store its gate and its up apart.
const MLP: MlpArgs = MlpArgs {
    gate: Some(Name::new("{layer}.shared_mlp.gate_proj.weight", "{layer}.ffn_gate.weight")),
    up: Name::new("{layer}.shared_mlp.up_proj.weight", "{layer}.ffn_up.weight"),
    down: Name::new("{layer}.shared_mlp.output_linear.weight", "{layer}.ffn_down.weight"),
    gate_up: Some(Name::hf_only("{layer}.shared_mlp.input_linear.weight")),
    ..MlpArgs::SWIGLU
};

/// Beside experts, GGUF calls the same network a shared expert.
const SHARED_MLP: MlpArgs = MlpArgs {
    gate: Some(Name::new("{layer}.shared_mlp.gate_proj.weight", "{layer}.ffn_gate_shexp.weight")),
    up: Name::new("{layer}.shared_mlp.up_proj.weight", "{layer}.ffn_up_shexp.weight"),
    down: Name::new("{layer}.shared_mlp.output_linear.weight", "{layer}.ffn_down_shexp.weight"),
    ..MLP
};

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256,
        "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": true,
    }));
    // This is also the activation after Mamba-2's convolution.
    config.expect("hidden_act", "silu")?;
    config.expect("normalization_function", "rmsnorm")?;
    let mut granite = Granite::read_hf(config)?;
    let decoder = &mut granite.config;
    match config.optional_text("position_embedding_type")? {
        Some("rope") => {}
        None | Some("nope") => decoder.attention.rope = None,
        Some(other) => return Err(config.unsupported("position_embedding_type", other)),
    }

    let is_mamba = |name: &serde_json::Value| match name.as_str()? {
        "mamba" | "linear_attention" => Some(true),
        "attention" | "full_attention" => Some(false),
        _ => None,
    };
    let layers = decoder.dimensions.layers;
    let listed =
        config.list("layer_types", layers, is_mamba)?.or(config.list("layers_block_type", layers, is_mamba)?);
    granite.mamba = Some((listed.map_or(LayerSet::From(0), LayerSet::Listed), hf_mamba2(config, decoder)?));

    if config.count("num_local_experts", MAX_EXPERTS)? > 0 {
        granite.moe = Some(MoeArgs { width: decoder.mlp.width, ..hf::moe(config, true)? });
    }
    decoder.mlp = MlpArgs { width: Some(config.size("shared_intermediate_size", MAX_WIDTH)?), ..MLP };
    Ok(Box::new(granite))
}

fn hf_mamba2(config: &Config, decoder: &DecoderConfig) -> Result<Mamba2Args> {
    hf::refuse_time_step_limit(config)?;
    let heads = config.size("mamba_n_heads", MAX_HEADS)?;
    let mut config = config.clone();
    if config.get("mamba_d_head").is_some_and(|size| size == "auto") {
        config.remove("mamba_d_head");
    }
    let inner_width = config.size("mamba_expand", MAX_HEADS)? * decoder.dimensions.hidden;
    Ok(Mamba2Args {
        heads,
        head_dim: config.head_dim("mamba_d_head", inner_width, heads)?,
        groups: config.size("mamba_n_groups", MAX_HEADS)?,
        state_dim: config.size("mamba_d_state", MAX_HEAD_DIM)?,
        taps: config.size("mamba_d_conv", MAX_CONV_TAPS)?,
        conv_bias: config.flag("mamba_conv_bias")?,
        projection_bias: config.flag("mamba_proj_bias")?,
        epsilon: decoder.layer.norm.epsilon,
    })
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let mut granite = Granite::read_gguf(config, weights)?;
    granite.config.mlp = MLP;
    if config.count("expert_count", MAX_EXPERTS)? > 0 {
        granite.moe = Some(gguf::moe(config)?);
        granite.config.mlp = SHARED_MLP;
    }
    Ok(Box::new(granite))
}
