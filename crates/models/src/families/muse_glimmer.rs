//! Muse Glimmer: norms on both sides of each block, gated attention with a QK-norm that has no weights, and local
//! layers with a sliding window. The global layers have no RoPE.

use super::llama::{GGUF_LAYOUT, llama_layer};
use super::prelude::*;
use crate::blocks::attention::{K_NORM, Q_NORM};
use crate::blocks::ends::TOKEN_EMBEDDING;
use crate::blocks::norm::norm;
use crate::weights::{Channels, Layer, VectorKind};
use lowbeam_error::ensure;

pub const MUSE_GLIMMER: Family = Family {
    name: "muse_glimmer",
    class: "MuseGlimmer",
    gguf_name: "muse-glimmer",
    hf_layout: Layout { zero_centered_norms: true, ..Layout::HF },
    gguf_layout: GGUF_LAYOUT,
    from_hf,
    from_gguf,
    tiny_config: |_| json!({"sliding_window": 24, "qk_scale_factor": 1.2, "output_multiplier": 0.8}),
};

/// By default, one of every so many layers is global.
const PATTERN_PERIOD: usize = 4;
/// The epsilon of the norms after the blocks, which GGUF does not record.
const POST_NORM_EPSILON: f64 = 1e-8;

struct MuseGlimmer {
    config: DecoderConfig,
    window: Option<usize>,
    sliding_layers: LayerSet,
    rope_layers: LayerSet,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 131_072, "num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5,
        "sliding_window": 2048, "final_logit_softcapping": 20, "qk_scale_factor": 3.87,
        "output_multiplier": 0.196_116_135_138_184_04, "post_norm_eps": POST_NORM_EPSILON,
    }));
    let mut decoder = hf::rotary_decoder(config, Rotary::WholeHead)?;
    decoder.mlp.activation = config.activation("hidden_activation")?;
    decoder.attention.scale *= config.number("qk_scale_factor", FACTOR)? as f32;
    decoder.layer.post_norm = Some(NormArgs::rms(config.number("post_norm_eps", EPSILON)?));
    decoder.lm_head.scale = config.factor("output_multiplier")?;

    // The default pattern is counted back from the last layer, which is global.
    let layers = decoder.dimensions.layers;
    let is_local = |layer: usize| !(layers - 1 - layer).is_multiple_of(PATTERN_PERIOD);
    let local_layers = LayerSet::Listed((0..layers).map(is_local).collect());
    // transformers asks only whether a layer's base is 0, so a base of its own is refused.
    let base = decoder.attention.rope.as_ref().map(|rope| rope.base);
    let uses_rope = |entry: &serde_json::Value| (entry == 0.0 || entry.as_f64() == base).then(|| entry != 0.0);
    let listed_rope_layers = config.list("layer_rope_theta", layers, uses_rope)?.map(LayerSet::Listed);
    Ok(Box::new(MuseGlimmer {
        config: with_glimmer_blocks(config, decoder)?,
        window: Some(config.size("sliding_window", MAX_CONTEXT)?),
        sliding_layers: hf::layer_types(config, layers, "sliding_attention")?.unwrap_or(local_layers.clone()),
        rope_layers: listed_rope_layers.unwrap_or(local_layers),
    }))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let mut decoder = gguf::rotary_decoder(config, weights)?;
    let layers = decoder.dimensions.layers;
    decoder.attention.scale *= constant_norm_weight(weights, Q_NORM, &decoder)?;
    decoder.attention.scale *= constant_norm_weight(weights, K_NORM, &decoder)?;
    decoder.layer.post_norm = Some(NormArgs::rms(POST_NORM_EPSILON));
    decoder.lm_head.scale = Some(config.number("logit_scale", FACTOR)? as f32);

    // Some files give the period in place of a list.
    let sliding_layers = match config.get(gguf::SLIDING_PATTERN) {
        Some(serde_json::Value::Number(_)) => LayerSet::ExceptEvery(config.size(gguf::SLIDING_PATTERN, usize::MAX)?),
        _ => gguf::sliding_layers(config, layers)?.unwrap_or(LayerSet::ExceptEvery(PATTERN_PERIOD)),
    };
    Ok(Box::new(MuseGlimmer {
        config: with_glimmer_blocks(config, decoder)?,
        window: Some(config.size("attention.sliding_window", MAX_CONTEXT)?),
        rope_layers: sliding_layers.clone(),
        sliding_layers,
    }))
}

/// llama.cpp's converter gives the QK-norm weights that all hold the scores' factor, or 1. This takes them from every
/// layer, and returns that number.
fn constant_norm_weight(weights: &mut Weights, name: Name, decoder: &DecoderConfig) -> Result<f32> {
    let mut values = Vec::new();
    for layer in 0..decoder.dimensions.layers {
        weights.layer = Layer::Model(layer);
        let weight = weights.vector(name, VectorKind::PlainNormWeight, decoder.attention.head_dim, Channels::Plain)?;
        values.extend_from_slice(&weight);
    }
    weights.layer = Layer::Model(0);
    let is_constant =
        values.iter().all(|&value| value == values[0]) && (0.0..=*FACTOR.end() as f32).contains(&values[0]);
    ensure!(is_constant, "Muse Glimmer's QK-norm weights must all be one positive number: convert the model again");
    Ok(values[0])
}

/// Sets what is the same in both formats.
fn with_glimmer_blocks(config: &Config, mut decoder: DecoderConfig) -> Result<DecoderConfig> {
    decoder.layer.norms = LayerNorms::SANDWICH;
    decoder.attention.qk_norm = Some(NormArgs { weight: NormWeight::Ones, ..decoder.layer.norm });
    decoder.attention.separate_gate = Some(GateArgs { activation: Activation::Sigmoid, is_per_head: false });
    decoder.lm_head.norm.weight = NormWeight::Plain;
    decoder.lm_head.softcap = config.factor("final_logit_softcapping")?;
    Ok(decoder)
}

impl Architecture for MuseGlimmer {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        let unweighted = NormArgs { weight: NormWeight::Ones, ..config.layer.norm };
        x = norm(model, x, TOKEN_EMBEDDING, config.dimensions.hidden, unweighted)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            let mut attention_args = config.attention.clone();
            if self.sliding_layers.contains(layer) {
                attention_args.window = self.window;
            }
            if !self.rope_layers.contains(layer) {
                attention_args.rope = None;
            }
            x = llama_layer(model, x, config, &attention_args)?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
