//! The common keys of Hugging Face's `config.json`, as transformers 4 and 5 spell them.

use super::{DecoderConfig, expert_groups};
use crate::Result;
use crate::blocks::{AttentionArgs, DeltaNetArgs, LayerSet, MoeArgs, NormArgs, SharedExpertArgs};
use crate::builder::Dimensions;
use crate::config::Config;
use crate::limits::*;
use crate::rope::{RopeArgs, Scaling, Yarn};
use lowbeam_plan::Activation;
use serde_json::Value;

const PARTIAL_ROTARY_FACTOR: &str = "partial_rotary_factor";
pub const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// How much of each head a family's RoPE rotates.
#[derive(Clone, Copy)]
pub enum Rotary {
    /// A config with a `partial_rotary_factor` other than 1 is refused.
    WholeHead,
    /// The config's `partial_rotary_factor` gives the share, and this is its default.
    Partial(f64),
}

/// Reads the keys of Llama, but for those of RoPE.
pub fn decoder(config: &Config) -> Result<DecoderConfig> {
    let layers = config.size("num_hidden_layers", MAX_LAYERS)?;
    let hidden = config.size("hidden_size", MAX_WIDTH)?;
    let heads = config.size("num_attention_heads", MAX_HEADS)?;
    let kv_heads = config.optional_size("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
    let head_dim = config.head_dim("head_dim", hidden, heads)?;
    let context = config.size("max_position_embeddings", MAX_CONTEXT)?;
    let norm = NormArgs::rms(config.optional_number("rms_norm_eps", EPSILON)?.unwrap_or(1e-6));

    let attention = AttentionArgs::new(heads, kv_heads, head_dim);
    let mut decoder = DecoderConfig::new(Dimensions { layers, hidden, context }, norm, attention);
    decoder.embedding.vocabulary = Some(config.size("vocab_size", MAX_VOCABULARY)?);
    decoder.lm_head.tied = config.flag("tie_word_embeddings")?;
    decoder.mlp.width = config.optional_size("intermediate_size", MAX_WIDTH)?;
    decoder.mlp.activation = config.activation("hidden_act")?;
    decoder.attention.qkv_bias = config.flag("attention_bias")?;
    decoder.attention.output_bias = decoder.attention.qkv_bias;
    Ok(decoder)
}

/// Reads the keys of Llama, for a family whose layers all have the same RoPE.
pub fn rotary_decoder(config: &Config, rotary: Rotary) -> Result<DecoderConfig> {
    decoder_with_rope(config, &rope_parameters(config)?, rotary)
}

/// The config's `rope_parameters`, with any older `rope_scaling` over them.
pub fn rope_parameters(config: &Config) -> Result<Config> {
    Ok(config.section("rope_parameters")?.unwrap_or_default().with_overrides(config.section("rope_scaling")?))
}

/// As [`rotary_decoder`], for a family that has already read its own keys among the [`rope_parameters`].
pub fn decoder_with_rope(config: &Config, parameters: &Config, rotary: Rotary) -> Result<DecoderConfig> {
    let mut decoder = decoder(config)?;
    let base = config.optional_number("rope_theta", ROPE_BASE)?.unwrap_or(1e4);
    decoder.attention.rope = Some(rope(config, parameters, &decoder, base, rotary)?);
    Ok(decoder)
}

/// Reads the RoPE that the config's `rope_parameters` give for one of its `layer_types`.
pub fn rope_of_layer_type(config: &Config, kind: &str, decoder: &DecoderConfig, rotary: Rotary) -> Result<RopeArgs> {
    let by_kind = config.required("rope_parameters", config.section("rope_parameters")?)?;
    let parameters = by_kind.required(kind, by_kind.section(kind)?)?;
    rope(config, &parameters, decoder, parameters.number("rope_theta", ROPE_BASE)?, rotary)
}

/// Reads `parameters`, which is the config's `rope_scaling` or `rope_parameters`. It may override `default_base`.
pub fn rope(
    config: &Config,
    parameters: &Config,
    decoder: &DecoderConfig,
    default_base: f64,
    rotary: Rotary,
) -> Result<RopeArgs> {
    let base = parameters.optional_number("rope_theta", ROPE_BASE)?.unwrap_or(default_base);
    let rope_type = parameters.optional_text("rope_type")?.or(parameters.optional_text("type")?);
    if rope_type == Some("proportional") {
        return proportional_rope(config, parameters, decoder.attention.head_dim, base);
    }
    let share = match rotary {
        Rotary::WholeHead => {
            config.expect(PARTIAL_ROTARY_FACTOR, 1)?;
            parameters.expect(PARTIAL_ROTARY_FACTOR, 1)?;
            1.0
        }
        Rotary::Partial(default) => {
            let outer = config.optional_number(PARTIAL_ROTARY_FACTOR, FACTOR)?;
            parameters.optional_number(PARTIAL_ROTARY_FACTOR, FACTOR)?.or(outer).unwrap_or(default)
        }
    };
    let mut rope = RopeArgs::new((decoder.attention.head_dim as f64 * share) as usize, base);

    let context = decoder.dimensions.context;
    let inner_context = parameters.optional_size(ORIGINAL_CONTEXT, MAX_CONTEXT)?;
    let original_context = config.optional_size(ORIGINAL_CONTEXT, MAX_CONTEXT)?.or(inner_context).unwrap_or(context);
    rope.scaling = match rope_type {
        None | Some("default" | "mrope") => Scaling::None,
        Some("linear") => Scaling::Linear(parameters.number("factor", FACTOR)?),
        Some("llama3") => Scaling::Llama3 {
            low_freq_factor: parameters.number("low_freq_factor", FACTOR)?,
            high_freq_factor: parameters.number("high_freq_factor", FACTOR)?,
            factor: parameters.number("factor", FACTOR)?,
            original_context,
        },
        Some("yarn") => {
            let implied_factor = context as f64 / original_context as f64;
            let factor = parameters.optional_number("factor", FACTOR)?.unwrap_or(implied_factor);
            let yarn = Yarn::read(parameters, factor, original_context)?;
            rope.magnitude = yarn_attention_factor(parameters, &yarn)?;
            Scaling::Yarn(yarn)
        }
        Some(other) => return Err(parameters.unsupported("rope_type", other)),
    };
    // Text has the same position in every section of M-RoPE. transformers ignores the other two keys.
    parameters.refuse_unread(&["mrope_", "finetuned", "attn_factor"])?;
    Ok(rope)
}

/// A proportional RoPE has the frequencies of a whole head, but only its first pairs rotate.
fn proportional_rope(config: &Config, parameters: &Config, head_dim: usize, base: f64) -> Result<RopeArgs> {
    config.expect(PARTIAL_ROTARY_FACTOR, 1)?;
    let share = parameters.optional_number(PARTIAL_ROTARY_FACTOR, 0.0..=1.0)?.unwrap_or(1.0);
    let rotating_pairs = (share * head_dim as f64 / 2.0) as usize;
    let divisor = |pair: usize| if pair < rotating_pairs { 1.0 } else { f32::INFINITY };
    let mut rope = RopeArgs::new(head_dim, base);
    rope.scaling = parameters.optional_number("factor", FACTOR)?.map_or(Scaling::None, Scaling::Linear);
    rope.divisors = Some((0..head_dim / 2).map(divisor).collect());
    parameters.refuse_unread(&[])?;
    Ok(rope)
}

/// The config gives it outright, or as the ratio of two `mscale`s as DeepSeek does, or leaves it at YaRN's default.
fn yarn_attention_factor(parameters: &Config, yarn: &Yarn) -> Result<f64> {
    let mscale = parameters.optional_number("mscale", 0.0..=*FACTOR.end())?.unwrap_or(0.0);
    let mscale_all_dim = parameters.optional_number("mscale_all_dim", 0.0..=*FACTOR.end())?.unwrap_or(0.0);
    let implied = if mscale * mscale_all_dim > 0.0 {
        yarn.magnitude(mscale) / yarn.magnitude(mscale_all_dim)
    } else {
        yarn.magnitude(1.0)
    };
    Ok(parameters.optional_number("attention_factor", FACTOR)?.unwrap_or(implied))
}

/// The layers that `layer_types` gives as `kind`, if the config has that key. The others must be full attention.
pub fn layer_types(config: &Config, layers: usize, kind: &str) -> Result<Option<LayerSet>> {
    let is_kind = |value: &Value| (value == kind || value == "full_attention").then(|| value == kind);
    Ok(config.list("layer_types", layers, is_kind)?.map(LayerSet::Listed))
}

/// Reads the keys of Qwen's MoE layers.
pub fn moe(config: &Config, normalize: bool) -> Result<MoeArgs> {
    let experts = config.optional_size("num_experts", MAX_EXPERTS)?;
    Ok(MoeArgs {
        experts: config.optional_size("num_local_experts", MAX_EXPERTS)?.or(experts),
        width: config.optional_size("moe_intermediate_size", MAX_WIDTH)?,
        activation: config.activation("hidden_act")?,
        ..MoeArgs::new(config.size("num_experts_per_tok", MAX_EXPERTS)?, normalize)
    })
}

/// Reads the keys of DeepSeek V3's MoE layers, which GLM has too: sigmoid scores, a bias for choosing, perhaps groups,
/// and shared experts that act as one.
pub fn grouped_moe(config: &Config) -> Result<MoeArgs> {
    config.expect("scoring_func", "sigmoid")?;
    config.expect("topk_method", "noaux_tc")?;
    let mut moe = moe(config, config.flag("norm_topk_prob")?)?.with_sigmoid_router();
    moe.experts = Some(config.size("n_routed_experts", MAX_EXPERTS)?);
    moe.route.scale = config.factor("routed_scaling_factor")?.unwrap_or(1.0);
    moe.route.groups = expert_groups(config, "n_group", "topk_group")?;
    let width = config.size("moe_intermediate_size", MAX_WIDTH)?;
    let shared_width = width * config.count("n_shared_experts", MAX_WIDTH / width)?;
    moe.shared_expert = (shared_width > 0).then_some(SharedExpertArgs::ungated(Some(shared_width)));
    Ok(moe)
}

/// Mamba-2 may clamp its time step, which is positive. This refuses any limits that could have an effect.
pub fn refuse_time_step_limit(config: &Config) -> Result<()> {
    const KEY: &str = "time_step_limit";
    // Some configs have this in place of infinity, which JSON lacks. transformers 5 wraps the word in an object.
    const HUGE: f64 = 1e30;
    let is_endless = |limit: &Value| {
        limit == "Infinity" || limit["__float__"] == "Infinity" || limit.as_f64().is_some_and(|limit| limit >= HUGE)
    };
    match config.get(KEY) {
        Some(limits) if !(limits[0] == 0.0 && is_endless(&limits[1])) => Err(config.unsupported(KEY, limits)),
        _ => Ok(()),
    }
}

/// Reads the keys of a gated delta net, which CMF spells alike.
pub fn delta_net(config: &Config, norm: NormArgs) -> Result<DeltaNetArgs> {
    Ok(DeltaNetArgs {
        key_heads: config.size("linear_num_key_heads", MAX_HEADS)?,
        value_heads: config.size("linear_num_value_heads", MAX_HEADS)?,
        key_dim: config.size("linear_key_head_dim", MAX_HEAD_DIM)?,
        value_dim: config.size("linear_value_head_dim", MAX_HEAD_DIM)?,
        taps: config.size("linear_conv_kernel_dim", MAX_CONV_TAPS)?,
        epsilon: norm.epsilon,
        fused_by_key_head: false,
        gate: Activation::Silu,
    })
}
