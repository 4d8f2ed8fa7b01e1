//! The two ends of a language model: the embeddings and the LM head.

use super::norm::{NormArgs, norm};
use crate::Result;
use crate::builder::ModelBuilder;
use crate::limits::MAX_VOCABULARY;
use crate::weights::{MatrixSpec, Name};
use lowbeam_plan::{Activation, Index, Rows, Section, Value, WeightId, WeightRole};

pub const TOKEN_EMBEDDING: Name = Name::new("model.embed_tokens.weight", "token_embd.weight");
pub const POSITION_EMBEDDING: Name = Name::new("model.embed_positions.weight", "position_embd.weight");
pub const FINAL_NORM: Name = Name::new("model.norm.weight", "output_norm.weight");
pub const LM_HEAD: Name = Name::new("lm_head.weight", "output.weight");

#[derive(Clone, Copy)]
pub struct EmbeddingArgs {
    /// The number of tokens. Without it, the embedding's tensor gives it.
    pub vocabulary: Option<usize>,
    /// Multiplies each token's vector.
    pub scale: f32,
}

#[derive(Clone, Copy)]
pub struct LmHeadArgs {
    pub norm: NormArgs,
    /// Whether the token embedding serves as the head where none is stored.
    pub tied: bool,
    /// Multiplies the logits.
    pub scale: Option<f32>,
    /// The soft cap on the logits, after their scale.
    pub softcap: Option<f32>,
}

/// Each token's vector, or an image's in its place.
pub fn token_embedding(model: &mut ModelBuilder, args: &EmbeddingArgs) -> Result<Value> {
    let vocabulary = model.weights.given_or_rows(args.vocabulary, TOKEN_EMBEDDING, MAX_VOCABULARY)?;
    let table = table(model, TOKEN_EMBEDDING, vocabulary, WeightRole::TokenEmbedding)?;
    model.ends.token_embedding = Some(table);
    model.ends.vocabulary = vocabulary;
    let embedding = model.plan.embed(table, Index::Token, args.scale)?;
    if model.images.is_some() { model.plan.embed_images(embedding) } else { Ok(embedding) }
}

/// Adds a learned vector for each position of the context.
pub fn add_position_embedding(model: &mut ModelBuilder, x: Value) -> Result<Value> {
    let table = table(model, POSITION_EMBEDDING, model.dimensions.context, WeightRole::PositionEmbedding)?;
    let positions = model.plan.embed(table, Index::Position, 1.0)?;
    model.plan.add(x, positions)
}

/// The final norm and the projection to the logits, on the rows whose logits are wanted. An encoder has only the norm.
pub fn lm_head(model: &mut ModelBuilder, x: Value, args: &LmHeadArgs) -> Result<Value> {
    model.plan.begin(Section::LmHead)?;
    // Only with an MTP head does this still have a row for every token. That head reads the norm's result.
    let x = norm(model, x, FINAL_NORM, model.dimensions.hidden, args.norm)?;
    if model.encoding.is_some() {
        return Ok(x);
    }
    let (x, head) = begin_lm_head(model, x, args)?;
    logits(model, x, head, args)
}

/// Returns the rows whose logits are wanted, and the matrix of the LM head.
pub fn begin_lm_head(model: &mut ModelBuilder, mut x: Value, args: &LmHeadArgs) -> Result<(Value, WeightId)> {
    model.plan.begin(Section::LmHead)?;
    model.ends.last_hidden = Some(x);
    if model.plan.shape(x).rows == Rows::Tokens {
        x = model.plan.gather(x)?;
    }
    model.weights.ties_embeddings = args.tied;
    let head = match model.ends.token_embedding {
        Some(embedding) if args.tied && !model.weights.has(LM_HEAD) => embedding,
        _ => table(model, LM_HEAD, model.ends.vocabulary, WeightRole::LmHead)?,
    };
    model.ends.lm_head = Some(head);
    Ok((x, head))
}

/// Projects normalised hidden states by a head that is in the plan already.
pub fn logits(model: &mut ModelBuilder, x: Value, head: WeightId, args: &LmHeadArgs) -> Result<Value> {
    let mut logits = model.plan.linear(x, head, None)?;
    if let Some(scale) = args.scale {
        logits = model.plan.activate(logits, Activation::Scale(scale))?;
    }
    if let Some(cap) = args.softcap {
        logits = model.plan.activate(logits, Activation::Softcap(cap))?;
    }
    Ok(logits)
}

/// Registers a matrix with so many rows of the hidden size.
fn table(model: &mut ModelBuilder, name: Name, rows: usize, role: WeightRole) -> Result<WeightId> {
    let table = model.weights.projection(MatrixSpec::new(name, rows, model.dimensions.hidden).role(role))?;
    Ok(model.register(&table))
}
