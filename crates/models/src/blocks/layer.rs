//! The decoder layer: a token mixer and a feed-forward network, each with a norm and a residual connection.

use super::norm::{NormArgs, norm};
use crate::Result;
use crate::builder::ModelBuilder;
use crate::weights::Name;
use lowbeam_plan::Value;

pub const INPUT_NORM: Name = Name::new("{layer}.input_layernorm.weight", "{layer}.attn_norm.weight");
pub const PRE_FFN_NORM: Name = Name::new("{layer}.pre_feedforward_layernorm.weight", "{layer}.ffn_norm.weight");

/// The norms around a layer's two blocks, by the names of their weights.
#[derive(Clone, Copy)]
pub struct LayerNorms {
    pub before_mixer: Name,
    pub after_mixer: Option<Name>,
    pub before_ffn: Name,
    pub after_ffn: Option<Name>,
}

impl LayerNorms {
    /// A norm before each block, as in Llama.
    pub const PRE_NORM: Self = Self {
        before_mixer: INPUT_NORM,
        after_mixer: None,
        before_ffn: Name::new("{layer}.post_attention_layernorm.weight", "{layer}.ffn_norm.weight"),
        after_ffn: None,
    };

    /// A norm on both sides of each block, as in Gemma.
    pub const SANDWICH: Self = Self {
        before_mixer: INPUT_NORM,
        after_mixer: Some(Name::new("{layer}.post_attention_layernorm.weight", "{layer}.post_attention_norm.weight")),
        before_ffn: PRE_FFN_NORM,
        after_ffn: Some(Name::new("{layer}.post_feedforward_layernorm.weight", "{layer}.post_ffw_norm.weight")),
    };
}

#[derive(Clone, Copy)]
pub struct LayerArgs {
    pub norm: NormArgs,
    pub norms: LayerNorms,
    /// The norms after the blocks, if they are not as those before.
    pub post_norm: Option<NormArgs>,
}

/// `x + mixer(norm(x))`, and then `x + feed_forward(norm(x))`. The mixer is attention, or what takes its place.
pub fn decoder_layer(
    model: &mut ModelBuilder,
    x: Value,
    args: &LayerArgs,
    mixer: impl FnOnce(&mut ModelBuilder, Value) -> Result<Value>,
    feed_forward: impl FnOnce(&mut ModelBuilder, Value) -> Result<Value>,
) -> Result<Value> {
    let LayerNorms { before_mixer, after_mixer, before_ffn, after_ffn } = args.norms;
    let x = residual(model, x, args, before_mixer, after_mixer, mixer)?;
    let x = model.gather_in_last_layer(x)?;
    residual(model, x, args, before_ffn, after_ffn, feed_forward)
}

/// `x + block(norm(x))`, with a second norm on the block's result if `post_norm` names one.
pub fn residual(
    model: &mut ModelBuilder,
    x: Value,
    args: &LayerArgs,
    pre_norm: Name,
    post_norm: Option<Name>,
    block: impl FnOnce(&mut ModelBuilder, Value) -> Result<Value>,
) -> Result<Value> {
    let hidden = model.dimensions.hidden;
    let input = norm(model, x, pre_norm, hidden, args.norm)?;
    let mut output = block(model, input)?;
    if let Some(post_norm) = post_norm {
        output = norm(model, output, post_norm, hidden, args.post_norm.unwrap_or(args.norm))?;
    }
    model.plan.add(x, output)
}

/// Some of a model's layers, in a form that a config's claims cannot make large.
#[derive(Clone)]
pub enum LayerSet {
    Empty,
    /// This layer and all after it.
    From(usize),
    /// All but the last of every so many layers, which is at least 1.
    ExceptEvery(usize),
    /// For each layer, whether it is in the set.
    Listed(Vec<bool>),
}

impl LayerSet {
    pub fn contains(&self, layer: usize) -> bool {
        match self {
            Self::Empty => false,
            Self::From(first) => layer >= *first,
            Self::ExceptEvery(period) => !(layer + 1).is_multiple_of(*period),
            Self::Listed(list) => list.get(layer) == Some(&true),
        }
    }
}
