//! Qwen2 and Qwen2.5, which are Llama with biases on Q, K and V, and with a sliding window in some layers if asked.

use super::llama::llama_layer;
use super::prelude::*;

pub const QWEN2: Family = Family {
    name: "qwen2",
    class: "Qwen2",
    gguf_name: "qwen2",
    hf_layout: Layout::HF,
    gguf_layout: Layout::GGUF,
    from_hf,
    from_gguf,
    tiny_config: |_| json!({"tie_word_embeddings": true}),
};

pub struct Qwen2 {
    pub config: DecoderConfig,
    window: Option<usize>,
    sliding_layers: LayerSet,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let mut qwen = Qwen2::read_hf(config, max_window_layers(config)?)?;
    qwen.config.attention.qkv_bias = true;
    qwen.config.attention.output_bias = false;
    Ok(Box::new(qwen))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    Ok(Box::new(Qwen2::read_gguf(config, weights)?))
}

/// The number of layers at the start that have no sliding window.
pub fn max_window_layers(config: &Config) -> Result<usize> {
    config.with_defaults(json!({"max_window_layers": 28})).count("max_window_layers", usize::MAX)
}

impl Qwen2 {
    /// Reads the keys that Qwen3 has too. With `use_sliding_window`, the layers from `first_sliding` on have a window,
    /// unless `layer_types` lists others.
    pub fn read_hf(config: &Config, first_sliding: usize) -> Result<Self> {
        let config = &config.with_defaults(json!({"max_position_embeddings": 32_768, "sliding_window": 4096}));
        let decoder = hf::rotary_decoder(config, Rotary::WholeHead)?;
        let layers = decoder.dimensions.layers;
        if !config.flag("use_sliding_window")? {
            // This refuses any other type of layer.
            hf::layer_types(config, layers, "full_attention")?;
            return Ok(Self { config: decoder, window: None, sliding_layers: LayerSet::Empty });
        }
        let listed = hf::layer_types(config, layers, "sliding_attention")?;
        let window = config.optional_size("sliding_window", MAX_CONTEXT)?;
        Ok(Self { config: decoder, window, sliding_layers: listed.unwrap_or(LayerSet::From(first_sliding)) })
    }

    /// GGUF does not record the window.
    pub fn read_gguf(config: &Config, weights: &mut Weights) -> Result<Self> {
        Ok(Self { config: gguf::rotary_decoder(config, weights)?, window: None, sliding_layers: LayerSet::Empty })
    }

    pub fn attention_args(&self, layer: usize) -> AttentionArgs {
        let window = self.window.filter(|_| self.sliding_layers.contains(layer));
        AttentionArgs { window, ..self.config.attention.clone() }
    }
}

impl Architecture for Qwen2 {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            x = llama_layer(model, x, config, &self.attention_args(layer))?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
