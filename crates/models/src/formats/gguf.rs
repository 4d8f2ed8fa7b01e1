//! The common keys of GGUF's metadata, as llama.cpp's converter writes them. Each config here holds the keys under the
//! architecture's name, without that prefix.

use super::{DecoderConfig, expert_groups};
use crate::Result;
use crate::blocks::attention::{O_PROJ, Q_PROJ, QKV_PROJ};
use crate::blocks::mamba2::{CONV_BIAS, OUT_PROJ};
use crate::blocks::mlp::{DOWN_PROJ, UP_PROJ};
use crate::blocks::{AttentionArgs, LayerSet, Mamba2Args, MoeArgs, NormArgs, SharedExpertArgs};
use crate::builder::Dimensions;
use crate::config::Config;
use crate::limits::*;
use crate::rope::{RopeArgs, Scaling, Yarn};
use crate::weights::{Channels, Layer, Name, TensorKey, VectorKind, Weights};
use std::ops::{Range, RangeInclusive};

/// The divisors of RoPE's frequencies, which is how GGUF stores Llama 3's scaling.
pub const ROPE_FACTORS: Name = Name::new("model.rope_freqs.weight", "rope_freqs.weight");
/// LongRoPE's two sets of divisors.
pub const SHORT_ROPE_FACTORS: Name = Name::new("model.rope_factors_short.weight", "rope_factors_short.weight");
pub const LONG_ROPE_FACTORS: Name = Name::new("model.rope_factors_long.weight", "rope_factors_long.weight");

pub const SLIDING_PATTERN: &str = "attention.sliding_window_pattern";

/// The indices of the blocks that are an MTP head. The blocks before them are the model's layers.
pub fn mtp_blocks(config: &Config) -> Result<Range<usize>> {
    let blocks = config.size("block_count", MAX_LAYERS)?;
    Ok(blocks - config.count("nextn_predict_layers", blocks - 1)?..blocks)
}

/// Reads the keys of every decoder. No key tells of biases, or of whether the LM head is tied: only the tensors do.
pub fn decoder(config: &Config, weights: &Weights, norm: NormArgs) -> Result<DecoderConfig> {
    let layers = mtp_blocks(config)?.start;
    let hidden = config.size("embedding_length", MAX_WIDTH)?;
    let heads = config.size("attention.head_count", MAX_HEADS)?;
    let kv_heads = config.optional_size("attention.head_count_kv", MAX_HEADS)?.unwrap_or(heads);
    let head_dim = config.head_dim("attention.key_length", hidden, heads)?;
    config.expect("attention.value_length", head_dim)?;
    let context = config.size("context_length", MAX_CONTEXT)?;

    let attention = AttentionArgs {
        qkv_bias: weights.any_layer_has_bias(layers, Q_PROJ) || weights.any_layer_has_bias(layers, QKV_PROJ),
        output_bias: weights.any_layer_has_bias(layers, O_PROJ),
        ..AttentionArgs::new(heads, kv_heads, head_dim)
    };
    let mut decoder = DecoderConfig::new(Dimensions { layers, hidden, context }, norm, attention);
    decoder.mlp.bias = weights.any_layer_has_bias(layers, UP_PROJ);
    decoder.lm_head.tied = true;
    Ok(decoder)
}

/// Reads a decoder with RMSNorm and a RoPE that rotates whole heads.
pub fn rotary_decoder(config: &Config, weights: &mut Weights) -> Result<DecoderConfig> {
    let decoder = partly_rotary_decoder(config, weights)?;
    config.expect("rope.dimension_count", decoder.attention.head_dim)?;
    Ok(decoder)
}

/// Reads a decoder with RMSNorm and a RoPE that may rotate only a part of each head.
pub fn partly_rotary_decoder(config: &Config, weights: &mut Weights) -> Result<DecoderConfig> {
    let norm = NormArgs::rms(config.number("attention.layer_norm_rms_epsilon", EPSILON)?);
    let mut decoder = decoder(config, weights, norm)?;
    let head_dim = decoder.attention.head_dim;
    let rotary_dim = config.optional_size("rope.dimension_count", head_dim)?.unwrap_or(head_dim);
    let mut rope = RopeArgs::new(rotary_dim, config.optional_number("rope.freq_base", ROPE_BASE)?.unwrap_or(1e4));
    read_rope_scaling(&mut rope, config, decoder.dimensions.context)?;
    if weights.has(ROPE_FACTORS) {
        let divisors = weights.vector(ROPE_FACTORS, VectorKind::RopeFactors, rotary_dim / 2, Channels::Plain)?;
        rope.divisors = Some(divisors.to_vec());
    }
    decoder.attention.rope = Some(rope);
    Ok(decoder)
}

/// Reads the softmax router of Qwen's MoE layers. Only Ollama's files say whether its weights are normalised: llama.cpp
/// always does.
pub fn moe(config: &Config) -> Result<MoeArgs> {
    const SOFTMAX: u32 = 1;
    config.expect("expert_gating_func", SOFTMAX)?;
    config.expect("expert_weights_norm", true)?;
    let is_normalised = config.optional_flag("norm_top_k_prob")?.unwrap_or(true);
    let moe = MoeArgs::new(config.size("expert_used_count", MAX_EXPERTS)?, is_normalised);
    Ok(MoeArgs { experts: Some(config.size("expert_count", MAX_EXPERTS)?), ..moe })
}

/// Reads a router like that of DeepSeek V3: sigmoid scores, a bias for choosing, and perhaps groups.
/// `normalize` is for a file that does not say whether the weights are normalised.
pub fn sigmoid_moe(config: &Config, normalize: bool) -> Result<MoeArgs> {
    const SIGMOID: u32 = 2;
    config.expect("expert_gating_func", SIGMOID)?;
    let normalize = config.optional_flag("expert_weights_norm")?.unwrap_or(normalize);
    let mut moe = MoeArgs::new(config.size("expert_used_count", MAX_EXPERTS)?, normalize).with_sigmoid_router();
    moe.experts = Some(config.size("expert_count", MAX_EXPERTS)?);
    moe.route.scale = config.factor("expert_weights_scale")?.unwrap_or(1.0);
    moe.route.groups = expert_groups(config, "expert_group_count", "expert_group_used_count")?;
    Ok(moe)
}

/// A hybrid lists each layer's KV heads, which are 0 where it has no attention. This returns the config with one number
/// for all the other layers, and the layers without attention.
pub fn hybrid_config(config: &Config) -> Result<(Config, LayerSet)> {
    const KV_HEADS: &str = "attention.head_count_kv";
    let mut config = config.clone();
    if !config.get(KV_HEADS).is_some_and(serde_json::Value::is_array) {
        return Ok((config, LayerSet::Empty));
    }
    let heads_by_layer = sizes_by_layer(&config, KV_HEADS, mtp_blocks(&config)?.end, 0..=MAX_HEADS)?;
    let kv_heads = heads_by_layer.iter().copied().fold(1, usize::max);
    if heads_by_layer.iter().any(|&heads| heads != 0 && heads != kv_heads) {
        return Err(config.unsupported(KV_HEADS, serde_json::json!(heads_by_layer)));
    }
    config.set(KV_HEADS, kv_heads);
    Ok((config, LayerSet::Listed(heads_by_layer.iter().map(|&heads| heads == 0).collect())))
}

/// Reads the keys of Mamba-2, whose heads GGUF counts as the rank of its time step.
pub fn mamba2(config: &Config, weights: &Weights, decoder: &DecoderConfig) -> Result<Mamba2Args> {
    const INNER_SIZE: &str = "ssm.inner_size";
    let layers = decoder.dimensions.layers;
    let heads = config.size("ssm.time_step_rank", MAX_HEADS)?;
    let inner_width = config.size(INNER_SIZE, heads * MAX_HEAD_DIM)?;
    if !inner_width.is_multiple_of(heads) {
        return Err(config.unsupported(INNER_SIZE, inner_width));
    }
    Ok(Mamba2Args {
        heads,
        head_dim: inner_width / heads,
        groups: config.size("ssm.group_count", MAX_HEADS)?,
        state_dim: config.size("ssm.state_size", MAX_HEAD_DIM)?,
        taps: config.size("ssm.conv_kernel", MAX_CONV_TAPS)?,
        conv_bias: weights.any_layer_has(layers, CONV_BIAS),
        projection_bias: weights.any_layer_has_bias(layers, OUT_PROJ),
        epsilon: decoder.layer.norm.epsilon,
    })
}

/// Reads whether there are shared experts, which act as one whose result is simply added.
pub fn shared_experts(config: &Config) -> Result<Option<SharedExpertArgs>> {
    Ok((config.count("expert_shared_count", MAX_EXPERTS)? > 0).then_some(SharedExpertArgs::ungated(None)))
}

/// A size for each layer, from a key that lists them or gives one for all.
pub fn sizes_by_layer(config: &Config, key: &str, layers: usize, range: RangeInclusive<usize>) -> Result<Vec<usize>> {
    if config.get(key).is_some_and(serde_json::Value::is_array) {
        return config.required(key, config.sizes(key, layers, range)?);
    }
    Ok(vec![config.size(key, *range.end())?; layers])
}

/// The size of the sliding window. A size of 0 means none.
pub fn sliding_window(config: &Config) -> Result<Option<usize>> {
    Ok(Some(config.count("attention.sliding_window", MAX_CONTEXT)?).filter(|&window| window > 0))
}

/// The layers that have a sliding window, if the file lists them.
pub fn sliding_layers(config: &Config, layers: usize) -> Result<Option<LayerSet>> {
    Ok(config.list(SLIDING_PATTERN, layers, serde_json::Value::as_bool)?.map(LayerSet::Listed))
}

/// The layers of an MoE model that have a dense feed-forward network. No key lists them, so their tensors must tell.
pub fn dense_layers(weights: &Weights, layers: usize) -> LayerSet {
    let is_dense = |layer| weights.shape(TensorKey::new(DOWN_PROJ, Layer::Model(layer))).is_some();
    LayerSet::Listed((0..layers).map(is_dense).collect())
}

fn read_rope_scaling(rope: &mut RopeArgs, config: &Config, context: usize) -> Result<()> {
    let number = |key: &str| config.optional_number(&format!("rope.scaling.{key}"), FACTOR);
    // A factor of 0 means none. The second key is the older one.
    let factor_at = |key| config.get(key).filter(|value| **value != 0.0).map(|_| config.number(key, FACTOR));
    let factor = factor_at("rope.scaling.factor").or(factor_at("rope.scale_linear")).transpose()?.unwrap_or(1.0);
    let original_context =
        config.optional_size("rope.scaling.original_context_length", MAX_CONTEXT)?.unwrap_or(context);
    rope.magnitude = number("attn_factor")?.unwrap_or(1.0);
    rope.scaling = match config.optional_text("rope.scaling.type")? {
        Some("none") => Scaling::None,
        None | Some("linear") => Scaling::Linear(factor),
        Some("yarn") => {
            config.expect("rope.scaling.yarn_ext_factor", 1)?;
            let yarn = Yarn {
                factor,
                original_context,
                beta_fast: number("yarn_beta_fast")?.unwrap_or(Yarn::BETA_FAST),
                beta_slow: number("yarn_beta_slow")?.unwrap_or(Yarn::BETA_SLOW),
                truncate: config.optional_flag("rope.scaling.yarn_truncate")?.unwrap_or(true),
            };
            // The converter fills this key from `attention_factor`, which replaces YaRN's own magnitude, or from
            // `attn_factor`, which transformers ignores. Models with the latter set it to that magnitude's inverse.
            let default_magnitude = yarn.magnitude(1.0);
            let given = number("yarn_attn_factor")?.filter(|given| (given * default_magnitude - 1.0).abs() > 1e-3);
            rope.magnitude *= given.unwrap_or(default_magnitude);
            Scaling::Yarn(yarn)
        }
        Some(other) => return Err(config.unsupported("rope.scaling.type", other)),
    };
    Ok(())
}
