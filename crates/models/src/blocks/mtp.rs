//! The multi-token prediction (MTP) head, which makes draft tokens for speculative decoding.
//!
//! From the model's hidden state at one position and the token after it, the head predicts the token after that.

use super::ends::{EmbeddingArgs, LmHeadArgs, logits};
use super::layer::INPUT_NORM;
use super::norm::norm;
use crate::builder::{ModelBuilder, SharedEnds};
use crate::weights::{Layer, MatrixSpec, Name, TensorKey};
use crate::{Error, Result};
use lowbeam_plan::{Index, Value};

const EMBEDDING_NORM: Name = Name::new("model.mtp.enorm.weight", "{layer}.nextn.enorm.weight");
const HIDDEN_NORM: Name = Name::new("model.mtp.hnorm.weight", "{layer}.nextn.hnorm.weight");
const INPUT_PROJ: Name = Name::new("model.mtp.eh_proj.weight", "{layer}.nextn.eh_proj.weight");
const OUTPUT_NORM: Name = Name::new("model.mtp.norm.weight", "{layer}.nextn.shared_head_norm.weight");

/// Adds the head after the model's logits, and returns the draft logits. It shares the model's embedding and LM head.
/// `layer` adds one decoder layer, and is called for each that the file stores.
pub fn mtp_head(
    model: &mut ModelBuilder,
    embedding_args: &EmbeddingArgs,
    head_args: &LmHeadArgs,
    layer: impl Fn(&mut ModelBuilder, Value) -> Result<Value>,
) -> Result<Value> {
    let SharedEnds { token_embedding: Some(embedding), lm_head: Some(head), last_hidden: Some(last_hidden), .. } =
        model.ends
    else {
        return Err(Error::new("an MTP head needs the model's embedding and LM head"));
    };
    let hidden = model.dimensions.hidden;
    let model_layers = model.dimensions.layers;
    let mtp_layer = |index| Layer::Mtp { index, model_layers };
    model.weights.layer = mtp_layer(0);

    let previous = model.plan.mtp_hidden(last_hidden)?;
    let token = model.plan.embed(embedding, Index::Token, embedding_args.scale)?;
    // The projection takes the two side by side. Its halves are applied apart, so that no op need join them.
    let input_proj = model.weights.projection(MatrixSpec::new(INPUT_PROJ, hidden, 2 * hidden))?;
    let token = norm(model, token, EMBEDDING_NORM, hidden, head_args.norm)?;
    let token = model.linear(token, &input_proj.select_columns(0..hidden)?)?;
    let previous = norm(model, previous, HIDDEN_NORM, hidden, head_args.norm)?;
    let previous = model.linear(previous, &input_proj.select_columns(hidden..2 * hidden)?)?;
    let mut x = model.plan.add(token, previous)?;

    for index in 0.. {
        let is_last = model.weights.shape(TensorKey::new(INPUT_NORM, mtp_layer(index + 1))).is_none();
        model.begin_mtp_layer(mtp_layer(index), is_last);
        x = layer(model, x)?;
        if is_last {
            break;
        }
    }
    model.ends.last_hidden = Some(x);
    logits(model, x, OUTPUT_NORM, head, head_args)
}
