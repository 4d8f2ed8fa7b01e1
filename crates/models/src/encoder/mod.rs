//! Encoders: the models that give an embedding or a score, and no text.
//!
//! An encoder's plan ends at the last hidden states. What follows them is one vector's work for each text, so the host
//! does it, as an [`Encoder`] describes. `hf` and `gguf` each tell an encoder from a generator, and read that.

mod gguf;
mod hf;

use crate::builder::{Dimensions, Direction, ModelBuilder, MtpHead};
use crate::config::shown;
use crate::family::{Architecture, Family};
use crate::model::Model;
use crate::weights::{Source, Stored, Weights};
use crate::{Error, Result};
use lowbeam_codec::{Matrix, Tensor};
use lowbeam_error::ensure;
use lowbeam_format::{Checkpoint, Format};
use lowbeam_plan::Value;
use std::collections::BTreeMap;

/// How an encoder's texts are prepared, and how their hidden states become its result.
#[derive(Clone, Default)]
pub struct Encoder {
    /// How a reranker reads a query and a document. A model of embeddings has none.
    pub pair_format: Option<PairFormat>,
    pub pooling: Pooling,
    /// These follow the pooling in turn. A reranker's last has one output, which is the score.
    pub head: Vec<Dense>,
    /// Whether the result is scaled to unit length last.
    pub normalizes: bool,
    /// The texts that may go before an input, by their names.
    pub prompts: BTreeMap<String, String>,
    /// The name of the prompt that an input gets unless it asks for another.
    pub default_prompt: Option<String>,
    /// Whether inputs are lowercased, apart from what the tokenizer does.
    pub lowercases: bool,
    /// The most tokens in an input, unless the user asks for more of the model's context.
    pub max_tokens: usize,
    /// What the user should be told of guesses that the files forced.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PairFormat {
    /// The tokenizer's separators go between the two.
    Separated,
    /// The chat template writes them, from messages with the roles `query` and `document`.
    Template { add_generation_prompt: bool },
}

/// Which hidden states make a text's vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pooling {
    /// That of the first token, which is `[CLS]`.
    First,
    #[default]
    Mean,
    Last,
}

/// `activation(weight · x + bias)`.
#[derive(Clone)]
pub struct Dense {
    pub weight: Matrix,
    pub bias: Option<Vec<f32>>,
    pub activation: HeadActivation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadActivation {
    Identity,
    Tanh,
    Sigmoid,
}

impl Encoder {
    /// The width of the result, for hidden states of this width.
    pub fn output_width(&self, hidden: usize) -> usize {
        self.head.last().map_or(hidden, |layer| layer.weight.rows())
    }

    fn check_head(&self, hidden: usize) -> Result<()> {
        let mut width = hidden;
        for Dense { weight, bias, .. } in &self.head {
            let fits = weight.cols() == width && bias.as_ref().is_none_or(|bias| bias.len() == weight.rows());
            ensure!(fits, "tensor {} does not fit vectors of {width}: they are not of one model", weight.name());
            width = weight.rows();
        }
        let is_one_score = width == 1 || self.pair_format.is_none();
        ensure!(is_one_score, "the model gives {width} classes, but a reranker gives one score: choose another");
        Ok(())
    }
}

impl Dense {
    /// Takes the tensor `STEM.weight`, and `STEM.bias` if there is one.
    fn take(stored: &mut Stored, stem: &str, activation: HeadActivation) -> Result<Self> {
        let Some(weight) = stored.remove(&format!("{stem}.weight")) else {
            let remedy = "download it in safetensors, or convert it again";
            return Err(Error::new(format!("the checkpoint lacks tensor {}.weight: {remedy}", shown(stem))));
        };
        let bias = stored.remove(&format!("{stem}.bias")).map(Tensor::to_f32).transpose()?;
        Ok(Self { weight: weight.matrix()?, bias, activation })
    }

    fn is_stored(stored: &Stored, stem: &str) -> bool {
        stored.shape(&format!("{stem}.weight")).is_some()
    }

    /// Takes the second of two logits from the first.
    fn difference(activation: HeadActivation) -> Result<Self> {
        let weight = Tensor::from_f32("the difference of yes and no", vec![1, 2], &[1.0, -1.0]).matrix()?;
        Ok(Self { weight, bias: None, activation })
    }
}

/// Whether the checkpoint is meant as an encoder, even as one that cannot run.
pub fn is_encoder(checkpoint: &Checkpoint) -> bool {
    match checkpoint.format {
        _ if checkpoint.is_adapter() => false,
        Format::HuggingFace => hf::family(checkpoint).is_some(),
        Format::Gguf => gguf::family(checkpoint).is_some(),
        Format::Cmf => false,
    }
}

/// Builds a checkpoint that [is an encoder](is_encoder).
pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let mut stored = Stored::new(checkpoint);
    let (model, mut encoder) = match (hf::family(checkpoint), gguf::family(checkpoint)) {
        (Some(family), _) => hf::build(family, checkpoint, &mut stored)?,
        (_, Some(family)) => gguf::build(family, checkpoint, &mut stored)?,
        (None, None) => return Err(Error::new("the model is no encoder")),
    };
    encoder.check_head(model.hidden)?;
    let has_seen_all = model.plan.is_bidirectional() || encoder.pooling == Pooling::Last;
    ensure!(has_seen_all, "a causal model must pool its last token, but this one asks for {:?}", encoder.pooling);
    encoder.max_tokens = encoder.max_tokens.min(model.context);
    let family = &model.family;
    let skipped = stored
        .finish(|tensors| format!("{tensors} would go unused: lowbeam does not support this variant of {family}"))?;
    Ok(Model { skipped, encoder: Some(encoder), ..model })
}

/// A family's forward pass up to its last hidden states.
struct Headless {
    architecture: Box<dyn Architecture>,
    direction: Direction,
}

impl Headless {
    fn build(self, family: &'static Family, weights: Weights) -> Result<Model> {
        Model::new(family, &self, weights, MtpHead::Skipped, None)
    }
}

impl Architecture for Headless {
    fn dimensions(&self) -> Dimensions {
        self.architecture.dimensions()
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        model.encoding = Some(self.direction);
        self.architecture.forward(model)
    }
}

/// EmbeddingGemma's files give the width of a window to both sides. The plan counts one side, with the token itself.
fn one_sided_window(width: usize) -> usize {
    width / 2 + 1
}
