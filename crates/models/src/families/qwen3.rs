//! Qwen3, which is Qwen2 with QK-norm in place of the biases. It is dense, or has MoE layers.

use super::prelude::*;
use super::qwen2::{QWEN2, Qwen2, max_window_layers};

pub const QWEN3: Family = Family {
    name: "qwen3",
    class: "Qwen3",
    gguf_name: "qwen3",
    from_hf: dense_from_hf,
    from_gguf: dense_from_gguf,
    ..QWEN2
};

pub const QWEN3_MOE: Family = Family {
    name: "qwen3_moe",
    class: "Qwen3Moe",
    gguf_name: "qwen3moe",
    from_hf: moe_from_hf,
    from_gguf: moe_from_gguf,
    tiny_config: |_| json!({"norm_topk_prob": true}),
    ..QWEN2
};

struct Qwen3 {
    base: Qwen2,
    moe: Option<MoeArgs>,
    /// The layers of an MoE model that have a dense feed-forward network all the same.
    dense_layers: LayerSet,
}

fn dense_from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let base = Qwen2::read_hf(&config.with_defaults(json!({"head_dim": 128})), max_window_layers(config)?)?;
    Ok(Box::new(Qwen3 { base, moe: None, dense_layers: LayerSet::Empty }))
}

fn dense_from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    Ok(Box::new(Qwen3 { base: Qwen2::read_gguf(config, weights)?, moe: None, dense_layers: LayerSet::Empty }))
}

fn moe_from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let base = Qwen2::read_hf(config, 0)?;
    let moe = hf::moe(config, config.flag("norm_topk_prob")?)?;
    let sparse_step = config.optional_size("decoder_sparse_step", usize::MAX)?.unwrap_or(1);
    let mlp_only_layers = config.indices("mlp_only_layers")?;
    let is_dense = |layer: usize| mlp_only_layers.contains(&layer) || !(layer + 1).is_multiple_of(sparse_step);
    let dense_layers = LayerSet::Listed((0..base.config.dimensions.layers).map(is_dense).collect());
    Ok(Box::new(Qwen3 { base, moe: Some(moe), dense_layers }))
}

fn moe_from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let base = Qwen2::read_gguf(config, weights)?;
    let dense_layers = gguf::dense_layers(weights, base.config.dimensions.layers);
    Ok(Box::new(Qwen3 { base, moe: Some(gguf::moe(config)?), dense_layers }))
}

impl Architecture for Qwen3 {
    fn dimensions(&self) -> Dimensions {
        self.base.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.base.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            let attention_args = AttentionArgs { qk_norm: Some(config.layer.norm), ..self.base.attention_args(layer) };
            x = decoder_layer(
                model,
                x,
                &config.layer,
                |model, x| attention(model, x, &attention_args),
                |model, x| match &self.moe {
                    Some(moe_args) if !self.dense_layers.contains(layer) => moe(model, x, moe_args),
                    _ => mlp(model, x, &config.mlp),
                },
            )?;
            // This is Qwen3-VL's DeepStack.
            if model.images.is_some_and(|images| layer < images.deepstack_layers) {
                x = model.plan.add_image_features(x)?;
            }
        }
        lm_head(model, x, &config.lm_head)
    }
}
