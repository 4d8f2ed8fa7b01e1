//! Gemma 3: norms on both sides of each block, QK-norm, GeGLU, and local layers with a sliding window and a RoPE of
//! their own.

use super::llama::llama_layer;
use super::prelude::*;
use crate::blocks::attention::inverse_sqrt;
use crate::rope::RopeArgs;

pub const GEMMA3: Family = Family {
    name: "gemma3",
    class: "Gemma3",
    gguf_name: "gemma3",
    hf_layout: Layout { zero_centered_norms: true, ..Layout::HF },
    gguf_layout: Layout::GGUF,
    from_hf,
    from_gguf,
    tiny_config: |_| {
        json!({
            "num_hidden_layers": 3, "sliding_window": 24, "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 48, "final_logit_softcapping": 30,
        })
    },
};

/// By default, the last of every so many layers is global.
const PATTERN_PERIOD: usize = 6;
const GLOBAL_ROPE_BASE: f64 = 1e6;
const LOCAL_ROPE_BASE: f64 = 1e4;

pub struct Gemma3 {
    /// Its attention is that of the global layers.
    pub config: DecoderConfig,
    pub local_layers: LayerSet,
    pub window: Option<usize>,
    pub local_rope: Option<RopeArgs>,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    // The multimodal checkpoints give only the keys that differ from these.
    let config = &config.with_defaults(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "sliding_window": 4096, "sliding_window_pattern": PATTERN_PERIOD,
        "rope_theta": GLOBAL_ROPE_BASE, "rope_local_base_freq": LOCAL_ROPE_BASE,
    }));
    let mut decoder = with_gemma_blocks(config, hf::decoder(config)?)?;
    decoder.mlp.activation = config.required_activation("hidden_activation")?;
    decoder.attention.scale = inverse_sqrt(config.number("query_pre_attn_scalar", FACTOR)?);

    // The older `rope_scaling` is for the global layers only.
    let parameters = config.section("rope_parameters")?.unwrap_or_default();
    let global = parameters.section("full_attention")?.unwrap_or_default();
    let global = global.with_overrides(config.section("rope_scaling")?);
    let local = parameters.section("sliding_attention")?.unwrap_or_default();
    parameters.refuse_unread(&[])?;
    let read_rope = |parameters, base_key| {
        hf::rope(config, parameters, &decoder, config.number(base_key, ROPE_BASE)?, Rotary::WholeHead)
    };
    let global_rope = read_rope(&global, "rope_theta")?;
    let local_rope = Some(read_rope(&local, "rope_local_base_freq")?);
    decoder.attention.rope = Some(global_rope);

    let layers = decoder.dimensions.layers;
    let local_layers = match hf::layer_types(config, layers, "sliding_attention")? {
        Some(listed) => listed,
        None => LayerSet::ExceptEvery(config.size("sliding_window_pattern", usize::MAX)?),
    };
    let window = config.optional_size("sliding_window", MAX_CONTEXT)?;
    if (0..layers).any(|layer| local_layers.contains(layer)) {
        config.required("sliding_window", window)?;
    }
    Ok(Box::new(Gemma3 { config: decoder, local_layers, window, local_rope }))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    const LAYERS_OF_27B: usize = 62;
    let config = &config.with_defaults(json!({"rope.freq_base": GLOBAL_ROPE_BASE}));
    let mut decoder = with_gemma_blocks(config, gguf::rotary_decoder(config, weights)?)?;
    let Dimensions { layers, hidden, .. } = decoder.dimensions;
    decoder.mlp.activation = Activation::GeluTanh;
    // No key holds `query_pre_attn_scalar`. Of the published sizes, only the 27B has another than the head's size.
    if layers == LAYERS_OF_27B {
        decoder.attention.scale = inverse_sqrt(hidden as f64 / decoder.attention.heads as f64);
    }

    let pattern = if config.get(PATTERN).is_some_and(serde_json::Value::is_array) {
        LayerSet::Listed(config.list(PATTERN, layers, serde_json::Value::as_bool)?.unwrap_or_default())
    } else {
        LayerSet::ExceptEvery(config.optional_size(PATTERN, usize::MAX)?.unwrap_or(PATTERN_PERIOD))
    };
    let local_base = config.optional_number("rope.freq_base_swa", ROPE_BASE)?.unwrap_or(LOCAL_ROPE_BASE);
    let local_rope = Some(RopeArgs::new(decoder.attention.head_dim, local_base));
    let window = gguf::sliding_window(config)?;
    let local_layers = if window.is_some() { pattern } else { LayerSet::Empty };
    Ok(Box::new(Gemma3 { config: decoder, local_layers, window, local_rope }))
}

/// Sets what is the same in both formats.
pub fn with_gemma_blocks(config: &Config, mut decoder: DecoderConfig) -> Result<DecoderConfig> {
    decoder.embedding.scale = (decoder.dimensions.hidden as f32).sqrt();
    decoder.layer.norms = LayerNorms::SANDWICH;
    decoder.attention.qk_norm = Some(decoder.layer.norm);
    decoder.lm_head.softcap = config.factor("final_logit_softcapping")?;
    Ok(decoder)
}

impl Architecture for Gemma3 {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            let mut attention_args = config.attention.clone();
            if self.local_layers.contains(layer) {
                attention_args.window = self.window;
                attention_args.rope = self.local_rope.clone();
            }
            x = llama_layer(model, x, config, &attention_args)?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
