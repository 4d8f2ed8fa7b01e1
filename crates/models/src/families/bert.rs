//! BERT and XLM-R, which are encoders: learned positions, token types, and a LayerNorm after each residual connection.

use super::prelude::*;
use crate::blocks::attention::{K_PROJ, O_PROJ, Q_PROJ, V_PROJ};
use crate::blocks::ends::{POSITION_EMBEDDING, TOKEN_EMBEDDING};
use crate::blocks::mlp::{DOWN_PROJ, UP_PROJ};
use crate::blocks::norm::norm;
use crate::blocks::token_types::add_token_types;
use crate::weights::MatrixSpec;
use lowbeam_plan::{Index, Section, WeightRole};

pub const BERT: Family = Family {
    name: "bert",
    class: "Bert",
    gguf_name: "bert",
    hf_layout: Layout {
        layer_prefix: "encoder.layer",
        renames: HF_NAMES,
        synonyms: &[("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")],
        ..Layout::HF
    },
    gguf_layout: Layout::GGUF,
    from_hf: |config| read_hf(config, 0),
    from_gguf,
    tiny_config: |_| json!({}),
};

/// Its positions begin after the padding token's id. llama.cpp's converter drops the rows before, and calls it BERT.
pub const XLM_ROBERTA: Family = Family {
    name: "xlm-roberta",
    class: "XLMRoberta",
    from_hf: |config| read_hf(config, config.with_defaults(json!({"pad_token_id": 1})).count("pad_token_id", 64)? + 1),
    ..BERT
};

pub const EMBEDDING_NORM: Name = Name::new("embeddings.LayerNorm.weight", "token_embd_norm.weight");
pub const ATTENTION_NORM: Name =
    Name::new("{layer}.attention.output.LayerNorm.weight", "{layer}.attn_output_norm.weight");
pub const OUTPUT_NORM: Name = Name::new("{layer}.output.LayerNorm.weight", "{layer}.layer_output_norm.weight");

const HF_NAMES: &[(Name, &str)] = &[
    (TOKEN_EMBEDDING, "embeddings.word_embeddings.weight"),
    (POSITION_EMBEDDING, "embeddings.position_embeddings.weight"),
    (Q_PROJ, "{layer}.attention.self.query.weight"),
    (K_PROJ, "{layer}.attention.self.key.weight"),
    (V_PROJ, "{layer}.attention.self.value.weight"),
    (O_PROJ, "{layer}.attention.output.dense.weight"),
    (UP_PROJ, "{layer}.intermediate.dense.weight"),
    (DOWN_PROJ, "{layer}.output.dense.weight"),
];

pub struct Bert {
    pub config: DecoderConfig,
    /// The row of the position embedding that the first token takes. A model with RoPE has none.
    pub first_position: Option<usize>,
}

fn read_hf(config: &Config, first_position: usize) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({"hidden_act": "gelu", "layer_norm_eps": 1e-12}));
    config.expect("position_embedding_type", "absolute")?;
    config.refuse(&["is_decoder", "add_cross_attention", "lora_adaptations"])?;
    let mut encoder = with_biases(hf::decoder(config)?);
    encoder.layer.norm = NormArgs::layer(config.number("layer_norm_eps", EPSILON)?);
    encoder.dimensions.context = encoder.dimensions.context.saturating_sub(first_position).max(1);
    Ok(Box::new(Bert { config: encoder, first_position: Some(first_position) }))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let norm = NormArgs::layer(config.number("attention.layer_norm_epsilon", EPSILON)?);
    let mut encoder = with_biases(gguf::decoder(config, weights, norm)?);
    encoder.mlp.activation = Activation::GeluErf;
    Ok(Box::new(Bert { config: encoder, first_position: Some(0) }))
}

/// Sets what is the same in both formats.
fn with_biases(mut encoder: DecoderConfig) -> DecoderConfig {
    encoder.attention.qkv_bias = true;
    encoder.attention.output_bias = true;
    encoder.mlp = MlpArgs { gate: None, bias: true, ..encoder.mlp };
    encoder
}

impl Architecture for Bert {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    /// Returns the last hidden states.
    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let add_and_norm = |model: &mut ModelBuilder, x, y, name| {
            let sum = model.plan.add(x, y)?;
            norm(model, sum, name, config.dimensions.hidden, config.layer.norm)
        };

        let mut x = token_embedding(model, &config.embedding)?;
        if let Some(first_position) = self.first_position {
            x = add_positions_from(model, x, first_position)?;
        }
        x = add_token_types(model, x)?;
        x = norm(model, x, EMBEDDING_NORM, config.dimensions.hidden, config.layer.norm)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            let attended = attention(model, x, &config.attention)?;
            x = add_and_norm(model, x, attended, ATTENTION_NORM)?;
            let fed_forward = mlp(model, x, &config.mlp)?;
            x = add_and_norm(model, x, fed_forward, OUTPUT_NORM)?;
        }
        model.plan.begin(Section::LmHead)?;
        model.plan.gather(x)
    }
}

/// Adds a learned vector for each position, from one row of their table on.
fn add_positions_from(model: &mut ModelBuilder, x: Value, first_row: usize) -> Result<Value> {
    let Dimensions { hidden, context, .. } = model.dimensions;
    let rows = first_row..first_row + context;
    let spec = MatrixSpec::new(POSITION_EMBEDDING, rows.end, hidden).role(WeightRole::PositionEmbedding);
    let table = model.weights.projection(spec)?.select_rows(rows)?;
    let table = model.register(&table);
    let positions = model.plan.embed(table, Index::Position, 1.0)?;
    model.plan.add(x, positions)
}
