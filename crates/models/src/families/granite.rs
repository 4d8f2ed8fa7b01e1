//! The dense Granite models. They are Llama with four multipliers: on the embedding, on the attention scores, on each
//! block's result and on the logits.

use super::llama::{self, LLAMA};
use super::prelude::*;
use crate::blocks::moe::{route, routed_experts, router_scores};

pub const GRANITE: Family = Family {
    name: "granite",
    class: "Granite",
    gguf_name: "granite",
    from_hf: |config| Ok(Box::new(Granite::read_hf(config)?)),
    from_gguf: |config, weights| Ok(Box::new(Granite::read_gguf(config, weights)?)),
    tiny_config: |_| {
        json!({
            "embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 1.5,
        })
    },
    ..LLAMA
};

/// The decoder of Granite, and of Granite 4 too.
pub struct Granite {
    pub config: DecoderConfig,
    residual_multiplier: f32,
    /// The layers that have Mamba-2 in place of attention.
    pub mamba: Option<(LayerSet, Mamba2Args)>,
    /// An MoE whose result is added to that of the dense network.
    pub moe: Option<MoeArgs>,
}

impl Granite {
    pub fn read_hf(config: &Config) -> Result<Self> {
        let mut decoder = llama::read_hf(config)?;
        decoder.embedding.scale = config.factor("embedding_multiplier")?.unwrap_or(1.0);
        // This takes the place of `1 / sqrt(head_dim)`, even at its default.
        decoder.attention.scale = config.factor("attention_multiplier")?.unwrap_or(1.0);
        decoder.lm_head.scale = config.factor("logits_scaling")?.map(f32::recip);
        let residual_multiplier = config.factor("residual_multiplier")?.unwrap_or(1.0);
        Ok(Self { config: decoder, residual_multiplier, mamba: None, moe: None })
    }

    /// A Granite 4 with attention in every layer says that it is Granite, but still has the keys of a hybrid.
    pub fn read_gguf(config: &Config, weights: &mut Weights) -> Result<Self> {
        let (config, mamba_layers) = gguf::hybrid_config(config)?;
        let mut decoder = gguf::rotary_decoder(&config, weights)?;
        decoder.embedding.scale = config.factor("embedding_scale")?.unwrap_or(1.0);
        decoder.attention.scale = config.factor("attention.scale")?.unwrap_or(decoder.attention.scale);
        decoder.lm_head.scale = config.factor("logit_scale")?.map(f32::recip);
        // For Granite alone, llama.cpp uses this key to turn RoPE off.
        if config.optional_flag("rope.scaling.finetuned")? == Some(false) {
            decoder.attention.rope = None;
        }
        let residual_multiplier = config.factor("residual_scale")?.unwrap_or(1.0);
        let mut mamba = None;
        if config.get("ssm.state_size").is_some() {
            mamba = Some((mamba_layers, gguf::mamba2(&config, weights, &decoder)?));
        }
        Ok(Self { config: decoder, residual_multiplier, mamba, moe: None })
    }

    fn feed_forward(&self, model: &mut ModelBuilder, x: Value) -> Result<Value> {
        let Some(args) = &self.moe else { return mlp(model, x, &self.config.mlp) };
        let scores = router_scores(model, x, args)?;
        let dense = mlp(model, x, &self.config.mlp)?;
        let count = model.plan.shape(scores).width;
        let route = route(model, scores, args)?;
        let routed = routed_experts(model, x, route, count, args)?;
        model.plan.add(routed, dense)
    }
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
                    let y = match &self.mamba {
                        Some((layers, args)) if layers.contains(layer) => mamba2(model, x, args)?,
                        _ => attention(model, x, &config.attention)?,
                    };
                    model.plan.activate(y, residual_scale)
                },
                |model, x| {
                    let y = self.feed_forward(model, x)?;
                    model.plan.activate(y, residual_scale)
                },
            )?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
