//! BERT's token types, which tell the two texts of a pair apart.
//!
//! The host gives each token's type as a one-hot row, and a matmul looks its vector up.

use crate::Result;
use crate::builder::ModelBuilder;
use crate::weights::{MatrixSpec, Name};
use lowbeam_codec::Tensor;
use lowbeam_plan::{Value, WeightRole};

/// The name of the plan's input that has the one-hot rows.
pub const TOKEN_TYPES_INPUT: &str = "token types";
/// The width of those rows. Models have one or two types, but matmuls are made for whole groups of columns.
const MAX_TYPES: usize = 32;
const TOKEN_TYPES: Name = Name::new("embeddings.token_type_embeddings.weight", "token_types.weight");

/// Adds the learned vector of each token's type.
pub fn add_token_types(model: &mut ModelBuilder, x: Value) -> Result<Value> {
    let hidden = model.dimensions.hidden;
    let role = WeightRole::PositionEmbedding;
    let types = model.weights.given_or_rows(None, TOKEN_TYPES, MAX_TYPES)?;
    let stored = model.weights.projection(MatrixSpec::new(TOKEN_TYPES, types, hidden).role(role))?.matrix;

    // A model with one type gives it to both texts.
    let table = stored.open()?;
    let mut vector = vec![0.0; hidden];
    let mut transposed = vec![0.0; hidden * MAX_TYPES];
    for token_type in 0..MAX_TYPES {
        table.decode_row(token_type.min(types - 1), &mut vector);
        for (row, &number) in transposed.chunks_mut(MAX_TYPES).zip(&vector) {
            row[token_type] = number;
        }
    }
    let matrix = Tensor::from_f32(stored.name(), vec![hidden, MAX_TYPES], &transposed).matrix()?;
    let weight = model.plan.named_weight(matrix, role, stored.name());

    let one_hot = model.plan.input(TOKEN_TYPES_INPUT, MAX_TYPES)?;
    let vectors = model.plan.linear(one_hot, weight, None)?;
    model.plan.add(x, vectors)
}
