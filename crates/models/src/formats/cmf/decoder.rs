//! The decoder that CMF's own keys describe. It is the same for every family, and some of its features are told only by
//! which tensors exist.

use super::{FULL_ATTENTION, LINEAR_ATTENTION, SLIDING_ATTENTION};
use crate::Result;
use crate::blocks::attention::{O_PROJ, Q_NORM, Q_PROJ, inverse_sqrt};
use crate::blocks::layer::PRE_FFN_NORM;
use crate::blocks::mlp::DOWN_PROJ;
use crate::blocks::moe::{ROUTER_BIAS, SHARED_DOWN_PROJ, SHARED_EXPERT_GATE};
use crate::blocks::*;
use crate::builder::{Dimensions, ModelBuilder};
use crate::config::Config;
use crate::family::Architecture;
use crate::formats::{DecoderConfig, hf};
use crate::limits::*;
use crate::rope::{RopeArgs, Scaling, Yarn};
use crate::weights::{Layer, TensorKey, Weights};
use lowbeam_plan::Value;
use serde_json::json;

/// Keys that a file may have without their being read: the tensors tell the same, or no layer needs them.
const REDUNDANT_KEYS: &[&str] = &[
    "intermediate_size",
    "mtp",
    "linear_core",
    "linear_conv_kernel_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
];

pub struct CmfDecoder {
    config: DecoderConfig,
    /// The layers with a sliding window, and their attention.
    sliding: Option<(LayerSet, AttentionArgs)>,
    /// The layers with a delta net in place of attention.
    linear: Option<(LayerSet, DeltaNetArgs)>,
    moe: Option<MoeArgs>,
}

impl CmfDecoder {
    pub fn read(arch: &Config, weights: &Weights) -> Result<Self> {
        if let loops @ 2.. = arch.count("num_loops", usize::MAX)? {
            return Err(arch.unsupported("num_loops", loops));
        }
        let layers = arch.size("num_layers", MAX_LAYERS)?;
        let known_types = [FULL_ATTENTION, SLIDING_ATTENTION, LINEAR_ATTENTION];
        let layer_types =
            arch.list("layer_types", layers, |value| known_types.into_iter().find(|kind| value == kind))?;
        let layer_types = arch.required("layer_types", layer_types)?;
        let layers_of_type = |kind| {
            let listed = layer_types.iter().map(|layer_type| *layer_type == kind).collect();
            layer_types.contains(&kind).then_some(LayerSet::Listed(listed))
        };

        let hidden = arch.size("hidden_size", MAX_WIDTH)?;
        let context = arch.size("max_position_embeddings", MAX_CONTEXT)?;
        let norm = NormArgs::rms(arch.number("rms_norm_eps", EPSILON)?);
        let attention = read_attention(arch, weights, layers, norm)?;
        let sliding = read_sliding_attention(arch, &attention, layers_of_type(SLIDING_ATTENTION))?;
        let mut config = DecoderConfig::new(Dimensions { layers, hidden, context }, norm, attention);
        if weights.any_layer_has(layers, PRE_FFN_NORM) {
            config.layer.norms = LayerNorms::SANDWICH;
        }
        config.embedding.vocabulary = Some(arch.size("vocab_size", MAX_VOCABULARY)?);
        config.embedding.scale = arch.factor("embed_multiplier")?.unwrap_or(1.0);
        config.lm_head.tied = arch.flag("tie_word_embeddings")?;
        config.lm_head.scale = arch.factor("logit_multiplier")?.filter(|&scale| scale != 1.0);
        config.lm_head.softcap = arch.factor("final_logit_softcapping")?;
        // The header's widths are only upper bounds, since a pruned file's vary by layer. So the tensors give them.
        config.mlp.activation = arch.activation("hidden_act")?;
        config.mlp.bias = [DOWN_PROJ, SHARED_DOWN_PROJ].iter().any(|&name| weights.any_layer_has_bias(layers, name));

        let moe = arch.section("moe")?.map(|moe| read_moe(&moe, weights, &config)).transpose()?;
        let linear = match layers_of_type(LINEAR_ATTENTION) {
            Some(linear_layers) => Some((linear_layers, read_delta_net(arch, norm)?)),
            None => None,
        };
        arch.refuse_unknown(REDUNDANT_KEYS)?;
        Ok(Self { config, sliding, linear, moe })
    }

    fn mixer(&self, model: &mut ModelBuilder, x: Value, layer: usize) -> Result<Value> {
        match (&self.linear, &self.sliding) {
            (Some((layers, args)), _) if layers.contains(layer) => gated_delta_net(model, x, args),
            (_, Some((layers, args))) if layers.contains(layer) => attention(model, x, args),
            _ => attention(model, x, &self.config.attention),
        }
    }

    /// No key lists the dense layers of an MoE model. The format says that they are those with a dense network's
    /// tensors.
    fn feed_forward(&self, model: &mut ModelBuilder, x: Value) -> Result<Value> {
        match &self.moe {
            Some(args) if !model.weights.has(DOWN_PROJ) => moe(model, x, args),
            _ => mlp(model, x, &self.config.mlp),
        }
    }
}

impl Architecture for CmfDecoder {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            x = decoder_layer(
                model,
                x,
                &config.layer,
                |model, x| self.mixer(model, x, layer),
                |model, x| self.feed_forward(model, x),
            )?;
        }
        lm_head(model, x, &config.lm_head)
    }

    fn mtp_head(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        mtp_head(model, &config.embedding, &config.lm_head, |model, x| {
            decoder_layer(
                model,
                x,
                &config.layer,
                |model, x| attention(model, x, &config.attention),
                |model, x| self.feed_forward(model, x),
            )
        })
    }
}

fn read_attention(arch: &Config, weights: &Weights, layers: usize, norm: NormArgs) -> Result<AttentionArgs> {
    let heads = arch.size("num_attention_heads", MAX_HEADS)?;
    let head_dim = arch.size("head_dim", MAX_HEAD_DIM)?;
    let query_shape = (0..layers).find_map(|layer| weights.shape(TensorKey::new(Q_PROJ, Layer::Model(layer))));
    Ok(AttentionArgs {
        heads,
        kv_heads: arch.size("num_kv_heads", MAX_HEADS)?,
        head_dim,
        scale: inverse_sqrt(arch.optional_number("query_pre_attn_scalar", FACTOR)?.unwrap_or(head_dim as f64)),
        softcap: arch.factor("attn_logit_softcapping")?,
        window: None,
        rope: Some(read_rope(arch, head_dim)?),
        qkv_bias: weights.any_layer_has_bias(layers, Q_PROJ),
        output_bias: weights.any_layer_has_bias(layers, O_PROJ),
        indexer: None,
        qk_norm: weights.any_layer_has(layers, Q_NORM).then_some(norm),
        qk_norm_spans_heads: false,
        output_gate: query_shape.and_then(|shape| shape.first()) == Some(&(2 * heads * head_dim)),
        separate_gate: None,
        has_sinks: false,
    })
}

/// The layers with a sliding window are those that `layer_types` lists or, if it lists none, those of the pattern.
fn read_sliding_attention(
    arch: &Config,
    full: &AttentionArgs,
    listed: Option<LayerSet>,
) -> Result<Option<(LayerSet, AttentionArgs)>> {
    let local_base = arch.optional_number("rope_local_base_freq", ROPE_BASE)?;
    let window = arch.optional_size("sliding_window", MAX_CONTEXT)?;
    let pattern = arch.optional_size("sliding_window_pattern", usize::MAX)?;
    let Some(layers) = listed.or(window.and(pattern).map(LayerSet::ExceptEvery)) else { return Ok(None) };

    let mut sliding = AttentionArgs { window: Some(arch.required("sliding_window", window)?), ..full.clone() };
    if let (Some(base), Some(rope)) = (local_base, &mut sliding.rope) {
        *rope = RopeArgs::new(rope.rotary_dim, base);
    } else if let Some(yarn) = arch.section("yarn")? {
        // The format leaves open whether sliding layers that share the frequencies also share the attention factor.
        yarn.expect("attention_factor", 1)?;
    }
    Ok(Some((layers, sliding)))
}

fn read_rope(arch: &Config, head_dim: usize) -> Result<RopeArgs> {
    let share = arch.optional_number("partial_rotary_factor", FACTOR)?.unwrap_or(1.0);
    let rotary_dim = (head_dim as f64 * share) as usize;
    let mut rope = RopeArgs::new(rotary_dim, arch.optional_number("rope_theta", ROPE_BASE)?.unwrap_or(1e4));
    rope.divisors = arch.list("rope_freq_factors", rotary_dim / 2, |value| {
        value.as_f64().filter(|divisor| FACTOR.contains(divisor)).map(|divisor| divisor as f32)
    })?;
    if let Some(yarn) = arch.section("yarn")? {
        let factor = yarn.number("factor", FACTOR)?;
        let original_context = yarn.size("original_max_position_embeddings", MAX_CONTEXT)?;
        rope.scaling = Scaling::Yarn(Yarn::read(&yarn, factor, original_context)?);
        rope.magnitude = yarn.optional_number("attention_factor", FACTOR)?.unwrap_or(1.0);
        yarn.refuse_unknown(&[])?;
    }
    Ok(rope)
}

fn read_delta_net(arch: &Config, norm: NormArgs) -> Result<DeltaNetArgs> {
    let core = arch.required("linear_core", arch.section("linear_core")?)?;
    core.require_text("kind", "gated_delta_net")?;
    let value_heads = core.size("num_heads", MAX_HEADS)?;
    let value_dim = core.size("value_head_dim", MAX_HEAD_DIM)?;
    core.refuse_unknown(&[])?;
    arch.expect("linear_num_value_heads", value_heads)?;
    arch.expect("linear_value_head_dim", value_dim)?;
    let keys = arch.with_defaults(json!({"linear_num_value_heads": value_heads, "linear_value_head_dim": value_dim}));
    hf::delta_net(&keys, norm)
}

fn read_moe(moe: &Config, weights: &Weights, decoder: &DecoderConfig) -> Result<MoeArgs> {
    let layers = decoder.dimensions.layers;
    let mut args = MoeArgs::new(moe.size("top_k", MAX_EXPERTS)?, moe.flag("norm_topk_prob")?);
    args.activation = decoder.mlp.activation;
    args.route.sigmoid = moe.flag("router_sigmoid")?;
    args.route.scale = moe.factor("routed_scaling_factor")?.unwrap_or(1.0);
    args.has_router_bias = weights.any_layer_has(layers, ROUTER_BIAS);
    if moe.count("shared_expert_intermediate_size", MAX_WIDTH)? > 0 || weights.any_layer_has(layers, SHARED_DOWN_PROJ) {
        let is_gated = weights.any_layer_has(layers, SHARED_EXPERT_GATE);
        args.shared_expert = Some(SharedExpertArgs { width: None, bias: decoder.mlp.bias, is_gated });
    }
    moe.refuse_unknown(&["num_experts", "moe_intermediate_size"])?;
    Ok(args)
}
