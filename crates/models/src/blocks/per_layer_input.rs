//! Per-layer embeddings (PLE), as in Gemma 4's E2B and E4B. Each token has a short vector for each layer, and the layer
//! adds that to the residual stream through a gate.

use super::norm::{NormArgs, norm};
use crate::Result;
use crate::builder::ModelBuilder;
use crate::limits::MAX_WIDTH;
use crate::weights::{MatrixSpec, Name};
use lowbeam_error::ensure;
use lowbeam_plan::{Activation, Index, Value, WeightRole};
use std::f32::consts::FRAC_1_SQRT_2;

const TABLE: Name = Name::new("model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight");
const MODEL_PROJ: Name = Name::new("model.per_layer_model_projection.weight", "per_layer_model_proj.weight");
const MODEL_PROJ_NORM: Name = Name::new("model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight");
const GATE_PROJ: Name = Name::new("{layer}.per_layer_input_gate.weight", "{layer}.inp_gate.weight");
const OUT_PROJ: Name = Name::new("{layer}.per_layer_projection.weight", "{layer}.proj.weight");
const OUT_NORM: Name = Name::new("{layer}.post_per_layer_input_norm.weight", "{layer}.post_norm.weight");

/// The vectors of all layers, side by side in each token's row.
pub struct PerLayerInputs {
    all: Value,
    /// The numbers in one layer's vector.
    width: usize,
    norm: NormArgs,
}

impl PerLayerInputs {
    /// They are the sum of a lookup and a projection of the token's `embedding`, over √2.
    pub fn new(model: &mut ModelBuilder, embedding: Value, width: usize, norm_args: NormArgs) -> Result<Self> {
        let hidden = model.dimensions.hidden;
        let total = model.dimensions.layers * width;
        ensure!(total <= MAX_WIDTH, "per-layer embeddings of {total} numbers are over the limit of {MAX_WIDTH}");
        let table_spec = MatrixSpec::new(TABLE, model.ends.vocabulary, total).role(WeightRole::TokenEmbedding);
        let table = model.weights.projection(table_spec)?;
        let model_proj = model.weights.projection(MatrixSpec::new(MODEL_PROJ, total, hidden))?;

        let table = model.register(&table);
        let looked_up = model.plan.embed(table, Index::Token, (width as f32).sqrt())?;
        let projected = model.linear(embedding, &model_proj)?;
        let projected = model.plan.activate(projected, Activation::Scale((hidden as f32).sqrt().recip()))?;
        let projected = norm(model, projected, MODEL_PROJ_NORM, width, norm_args)?;
        let sum = model.plan.add(looked_up, projected)?;
        let all = model.plan.activate(sum, Activation::Scale(FRAC_1_SQRT_2))?;
        Ok(Self { all, width, norm: norm_args })
    }

    /// `x + norm(out(activation(gate(x)) · input))`, with one layer's input. It follows the feed-forward network.
    pub fn add_to(&self, model: &mut ModelBuilder, x: Value, layer: usize, activation: Activation) -> Result<Value> {
        let hidden = model.dimensions.hidden;
        let width = self.width;
        let gate_proj = model.weights.projection(MatrixSpec::new(GATE_PROJ, width, hidden))?;
        let out_proj = model.weights.projection(MatrixSpec::new(OUT_PROJ, hidden, width))?;

        let input = model.plan.slice(self.all, layer * width..(layer + 1) * width)?;
        let input = model.gather_in_last_layer(input)?;
        let gate = model.linear(x, &gate_proj)?;
        let gate = model.plan.activate(gate, activation)?;
        let y = model.plan.mul(gate, input)?;
        let y = model.linear(y, &out_proj)?;
        let y = norm(model, y, OUT_NORM, hidden, self.norm)?;
        model.plan.add(x, y)
    }
}
