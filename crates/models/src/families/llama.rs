//! Llama 2 and 3, and the many models that copy them, such as SmolLM2: RMSNorm, GQA with RoPE, and SwiGLU.

use super::prelude::*;

pub const LLAMA: Family = Family {
    name: "llama",
    class: "Llama",
    gguf_name: "llama",
    hf_layout: Layout::HF,
    gguf_layout: GGUF_LAYOUT,
    from_hf,
    from_gguf,
    tiny_config: |_| {
        json!({
            "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
        })
    },
};

/// llama.cpp's converter puts the rows of Q and K back in the order of Meta's original checkpoints.
pub const GGUF_LAYOUT: Layout = Layout { interleaved_rope: true, ..Layout::GGUF };

pub struct Llama {
    pub config: DecoderConfig,
}

/// Reads the keys of `LlamaConfig`, which the families derived from it have too.
pub fn read_hf(config: &Config) -> Result<DecoderConfig> {
    let config = &config.with_defaults(json!({"max_position_embeddings": 2048}));
    let mut decoder = hf::rotary_decoder(config, Rotary::WholeHead)?;
    decoder.mlp.bias = config.flag("mlp_bias")?;
    Ok(decoder)
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    Ok(Box::new(Llama { config: read_hf(config)? }))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    Ok(Box::new(Llama { config: gguf::rotary_decoder(config, weights)? }))
}

impl Architecture for Llama {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            x = llama_layer(model, x, config, &config.attention)?;
        }
        lm_head(model, x, &config.lm_head)
    }
}

/// Llama's layer, with this layer's own arguments for its attention.
pub fn llama_layer(model: &mut ModelBuilder, x: Value, config: &DecoderConfig, args: &AttentionArgs) -> Result<Value> {
    decoder_layer(model, x, &config.layer, |model, x| attention(model, x, args), |model, x| mlp(model, x, &config.mlp))
}
