//! Mistral, which is Llama with a sliding window. Its GGUF files say that they are Llama, and do not record the window.

use super::llama::{self, LLAMA, llama_layer};
use super::prelude::*;

pub const MISTRAL: Family =
    Family { name: "mistral", class: "Mistral", from_hf, tiny_config: |_| json!({"sliding_window": 24}), ..LLAMA };

struct Mistral {
    config: DecoderConfig,
    window: Option<usize>,
    sliding_layers: LayerSet,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let defaults = json!({"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096});
    let config = &config.with_defaults(defaults);
    let decoder = llama::read_hf(config)?;
    let listed = hf::layer_types(config, decoder.dimensions.layers, "sliding_attention")?;
    let window = config.optional_size("sliding_window", MAX_CONTEXT)?;
    Ok(Box::new(Mistral { config: decoder, window, sliding_layers: listed.unwrap_or(LayerSet::From(0)) }))
}

impl Architecture for Mistral {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            let mut attention_args = config.attention.clone();
            if self.sliding_layers.contains(layer) {
                attention_args.window = self.window;
            }
            x = llama_layer(model, x, config, &attention_args)?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
