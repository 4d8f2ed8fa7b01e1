//! The dense Granite models. They are Llama with four multipliers: on the embedding, on the attention scores, on each
//! block's result and on the logits.

use super::llama::{self, LLAMA};
use super::prelude::*;

pub const GRANITE: Family = Family {
    name: "granite",
    class: "Granite",
    gguf_name: "granite",
    from_hf,
    from_gguf,
    tiny_config: |_| {
        json!({
            "embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 1.5,
        })
    },
    ..LLAMA
};

struct Granite {
    config: DecoderConfig,
    residual_multiplier: f32,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let mut decoder = llama::read_hf(config)?;
    decoder.embedding.scale = config.factor("embedding_multiplier")?.unwrap_or(1.0);
    // This takes the place of `1 / sqrt(head_dim)`, even at its default.
    decoder.attention.scale = config.factor("attention_multiplier")?.unwrap_or(1.0);
    decoder.lm_head.scale = config.factor("logits_scaling")?.map(f32::recip);
    let residual_multiplier = config.factor("residual_multiplier")?.unwrap_or(1.0);
    Ok(Box::new(Granite { config: decoder, residual_multiplier }))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let mut decoder = gguf::rotary_decoder(config, weights)?;
    decoder.embedding.scale = config.factor("embedding_scale")?.unwrap_or(1.0);
    decoder.attention.scale = config.factor("attention.scale")?.unwrap_or(decoder.attention.scale);
    decoder.lm_head.scale = config.factor("logit_scale")?.map(f32::recip);
    // For this family alone, llama.cpp uses this key to turn RoPE off.
    if config.optional_flag("rope.scaling.finetuned")? == Some(false) {
        decoder.attention.rope = None;
    }
    let residual_multiplier = config.factor("residual_scale")?.unwrap_or(1.0);
    Ok(Box::new(Granite { config: decoder, residual_multiplier }))
}

impl Architecture for Granite {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let residual_scale = Activation::Scale(self.residual_multiplier);
        let mut x = token_embedding(model, &config.embedding)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            x = decoder_layer(
                model,
                x,
                &config.layer,
                |model, x| {
                    let y = attention(model, x, &config.attention)?;
                    model.plan.activate(y, residual_scale)
                },
                |model, x| {
                    let y = mlp(model, x, &config.mlp)?;
                    model.plan.activate(y, residual_scale)
                },
            )?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
