//! The multi-token prediction (MTP) head, which makes draft tokens for speculative decoding.
//!
//! From the model's hidden state at one position and the token after it, the head predicts the token after that.

use super::ends::{EmbeddingArgs, LmHeadArgs, logits};
use super::hyper_connection::{MTP_MIXER, StreamArgs, mix_streams};
use super::layer::INPUT_NORM;
use super::norm::{NormArgs, norm};
use crate::builder::{ModelBuilder, SharedEnds};
use crate::weights::{Layer, MatrixSpec, Name, Projection, TensorKey};
use crate::{Error, Result};
use lowbeam_plan::{Index, Value, WeightId};

const EMBEDDING_NORM: Name = Name::new("model.mtp.enorm.weight", "{layer}.nextn.enorm.weight");
const HIDDEN_NORM: Name = Name::new("model.mtp.hnorm.weight", "{layer}.nextn.hnorm.weight");
const INPUT_PROJ: Name = Name::new("model.mtp.eh_proj.weight", "{layer}.nextn.eh_proj.weight");
/// Some files have the two halves of that projection apart.
const EMBEDDING_PROJ: Name = Name::new("model.mtp.fc_embedding.weight", "{layer}.nextn.eh_proj.weight");
const HIDDEN_PROJ: Name = Name::new("model.mtp.fc_hidden.weight", "{layer}.nextn.eh_proj.weight");
const OUTPUT_NORM: Name = Name::new("model.mtp.norm.weight", "{layer}.nextn.shared_head_norm.weight");

/// Adds the head after the model's logits, and returns the draft logits. It shares the model's embedding and LM head.
/// `layer` adds one decoder layer, and is called for each that the file stores.
pub fn mtp_head(
    model: &mut ModelBuilder,
    embedding_args: &EmbeddingArgs,
    head_args: &LmHeadArgs,
    layer: impl Fn(&mut ModelBuilder, Value) -> Result<Value>,
) -> Result<Value> {
    let Inputs { previous, token, head } = begin(model, embedding_args)?;
    let hidden = model.dimensions.hidden;
    let model_layers = model.dimensions.layers;
    let mtp_layer = |index| Layer::Mtp { index, model_layers };

    let [embedding_proj, hidden_proj] = halves_of_input_projection(model)?;
    let token = norm(model, token, EMBEDDING_NORM, hidden, head_args.norm)?;
    let token = model.linear(token, &embedding_proj)?;
    let previous = norm(model, previous, HIDDEN_NORM, hidden, head_args.norm)?;
    let previous = model.linear(previous, &hidden_proj)?;
    let mut x = model.plan.add(token, previous)?;

    for index in 0.. {
        let is_last = model.weights.shape(TensorKey::new(INPUT_NORM, mtp_layer(index + 1))).is_none();
        model.begin_mtp_layer(mtp_layer(index), is_last);
        x = layer(model, x)?;
        if is_last {
            break;
        }
    }
    let x = norm(model, x, OUTPUT_NORM, hidden, head_args.norm)?;
    model.ends.last_hidden = Some(x);
    logits(model, x, head, head_args)
}

/// The same for a model with several residual streams, whose head has one layer. Each stream is projected by itself,
/// and gets the token's projection added.
pub fn mtp_head_of_streams(
    model: &mut ModelBuilder,
    embedding_args: &EmbeddingArgs,
    stream_args: &StreamArgs,
    layer: impl Fn(&mut ModelBuilder, Value) -> Result<Value>,
) -> Result<Value> {
    let Inputs { previous, token, head } = begin(model, embedding_args)?;
    let hidden = model.dimensions.hidden;
    let norm_args = NormArgs::rms(stream_args.epsilon.into());
    let apart = |name| MatrixSpec::new(name, hidden, hidden);
    let [embedding_proj, hidden_proj] = if model.weights.has(INPUT_PROJ) {
        halves_of_input_projection(model)?
    } else {
        [model.weights.projection(apart(EMBEDDING_PROJ))?, model.weights.projection(apart(HIDDEN_PROJ))?]
    };

    let token = norm(model, token, EMBEDDING_NORM, hidden, norm_args)?;
    let token = model.linear(token, &embedding_proj)?;
    let mut streams = model.plan.spread(token, None, stream_args.scales(1.0))?;
    // As in vLLM and SGLang, this one norm spans all streams. llama.cpp normalises each by itself.
    let previous = norm(model, previous, HIDDEN_NORM, stream_args.streams * hidden, norm_args)?;
    let hidden_weight = model.register(&hidden_proj);
    for stream in 0..stream_args.streams {
        let x = model.plan.mix(previous, None, stream_args.only(stream))?;
        let x = model.plan.linear(x, hidden_weight, None)?;
        let x = model.plan.spread(x, None, stream_args.only(stream))?;
        streams = model.plan.add(streams, x)?;
    }

    model.begin_mtp_layer(model.weights.layer, true);
    let streams = layer(model, streams)?;
    model.ends.last_hidden = Some(streams);
    let x = mix_streams(model, streams, MTP_MIXER, stream_args)?;
    model.plan.linear(x, head, None)
}

/// What a head starts from and shares with the model.
struct Inputs {
    /// The hidden state of the step before.
    previous: Value,
    /// The embedding of the token after that.
    token: Value,
    head: WeightId,
}

fn begin(model: &mut ModelBuilder, embedding_args: &EmbeddingArgs) -> Result<Inputs> {
    let SharedEnds { token_embedding: Some(embedding), lm_head: Some(head), last_hidden: Some(last_hidden), .. } =
        model.ends
    else {
        return Err(Error::new("an MTP head needs the model's embedding and LM head"));
    };
    model.weights.layer = Layer::Mtp { index: 0, model_layers: model.dimensions.layers };
    let previous = model.plan.mtp_hidden(last_hidden)?;
    let token = model.plan.embed(embedding, Index::Token, embedding_args.scale)?;
    Ok(Inputs { previous, token, head })
}

/// The projection takes the embedding and the hidden state side by side. Its halves are applied apart, so that no op
/// need join the two.
fn halves_of_input_projection(model: &mut ModelBuilder) -> Result<[Projection; 2]> {
    let hidden = model.dimensions.hidden;
    let whole = model.weights.projection(MatrixSpec::new(INPUT_PROJ, hidden, 2 * hidden))?;
    Ok([whole.select_columns(0..hidden)?, whole.select_columns(hidden..2 * hidden)?])
}
