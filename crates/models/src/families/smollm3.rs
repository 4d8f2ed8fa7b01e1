//! SmolLM3, which is Llama with no RoPE in every fourth layer (NoPE). Those layers may have a sliding window.

use super::llama::{self, LLAMA, llama_layer};
use super::prelude::*;

pub const SMOLLM3: Family = Family {
    name: "smollm3",
    class: "SmolLM3",
    gguf_name: "smollm3",
    from_hf,
    from_gguf,
    tiny_config: |_| json!({"no_rope_layer_interval": 2, "use_sliding_window": true, "sliding_window": 24}),
    ..LLAMA
};

/// By default, the last of every so many layers has no RoPE.
const NO_ROPE_INTERVAL: usize = 4;

struct SmolLm3 {
    config: DecoderConfig,
    rope_layers: LayerSet,
    window: Option<usize>,
    sliding_layers: LayerSet,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 32_768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true,
    }));
    let decoder = llama::read_hf(config)?;
    let layers = decoder.dimensions.layers;

    // Despite its name, `no_rope_layers` has a 1 for each layer that does use RoPE.
    let interval = config.optional_size("no_rope_layer_interval", usize::MAX)?.unwrap_or(NO_ROPE_INTERVAL);
    let listed = config.list("no_rope_layers", layers, |entry| entry.as_u64().map(|uses_rope| uses_rope != 0))?;
    let rope_layers = listed.map_or(LayerSet::ExceptEvery(interval), LayerSet::Listed);

    let window = config.optional_size("sliding_window", MAX_CONTEXT)?;
    let sliding_layers = if config.flag("use_sliding_window")? {
        let without_rope = LayerSet::Listed((0..layers).map(|layer| !rope_layers.contains(layer)).collect());
        hf::layer_types(config, layers, "sliding_attention")?.unwrap_or(without_rope)
    } else {
        // This refuses any other type of layer.
        hf::layer_types(config, layers, "full_attention")?;
        LayerSet::Empty
    };
    Ok(Box::new(SmolLm3 { config: decoder, rope_layers, window, sliding_layers }))
}

/// GGUF records no window. Older files do not list the layers with RoPE either.
fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let decoder = gguf::rotary_decoder(config, weights)?;
    let listed = config.list("attention.rope_pattern", decoder.dimensions.layers, serde_json::Value::as_bool)?;
    let rope_layers = listed.map_or(LayerSet::ExceptEvery(NO_ROPE_INTERVAL), LayerSet::Listed);
    Ok(Box::new(SmolLm3 { config: decoder, rope_layers, window: None, sliding_layers: LayerSet::Empty }))
}

impl Architecture for SmolLm3 {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            let mut attention_args = config.attention.clone();
            if !self.rope_layers.contains(layer) {
                attention_args.rope = None;
            }
            if self.sliding_layers.contains(layer) {
                attention_args.window = self.window;
            }
            x = llama_layer(model, x, config, &attention_args)?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
