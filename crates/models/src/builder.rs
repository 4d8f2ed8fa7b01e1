//! A model under construction. The blocks add their ops to it, and take their weights through it.

use crate::rope::{Axes, RopeArgs};
use crate::vision::ImageInput;
use crate::weights::{Layer, Projection, Record, Weights};
use crate::{Error, Result};
use lowbeam_plan::{Builder, Plan, Rope, Section, Value, WeightId};

/// The sizes that every model has.
#[derive(Clone, Copy)]
pub struct Dimensions {
    pub layers: usize,
    pub hidden: usize,
    /// The most positions that it was trained for.
    pub context: usize,
}

/// Whether the plan gets the checkpoint's multi-token prediction head.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MtpHead {
    Skipped,
    Included,
}

/// Which positions an encoder's attention sees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Causal,
    Bidirectional,
}

/// A distinct RoPE of the model: its settings, and the op's parameters that they gave.
pub struct RopeUse {
    pub args: RopeArgs,
    pub rope: Rope,
}

/// What the ends of the model leave for an MTP head, which shares them.
#[derive(Default)]
pub struct SharedEnds {
    pub token_embedding: Option<WeightId>,
    /// The rows of the token embedding.
    pub vocabulary: usize,
    pub lm_head: Option<WeightId>,
    /// The hidden state that an MTP head starts from: the model's, and later the head's own.
    pub last_hidden: Option<Value>,
}

pub struct ModelBuilder<'a> {
    /// A family may add ops here that no block has.
    pub plan: Builder,
    pub weights: Weights<'a>,
    pub dimensions: Dimensions,
    pub ends: SharedEnds,
    /// This is present for an encoder, whose plan ends before the LM head.
    pub encoding: Option<Direction>,
    /// This is present for a model that is loaded with a vision tower.
    pub images: Option<ImageInput>,
    mtp_head: MtpHead,
    /// Whether no op after the present layer's attention will mix rows.
    is_last_layer: bool,
    ropes: Vec<RopeUse>,
}

impl<'a> ModelBuilder<'a> {
    pub fn new(dimensions: Dimensions, weights: Weights<'a>, mtp_head: MtpHead) -> Self {
        let plan = Builder::default();
        let ends = SharedEnds::default();
        Self {
            plan,
            weights,
            dimensions,
            ends,
            encoding: None,
            images: None,
            mtp_head,
            is_last_layer: false,
            ropes: Vec::new(),
        }
    }

    /// Makes the ops and the tensors that follow those of a layer.
    pub fn begin_layer(&mut self, layer: usize) -> Result<()> {
        self.weights.layer = Layer::Model(layer);
        // An MTP head reads the last hidden state of every token.
        self.is_last_layer = layer + 1 == self.dimensions.layers && self.mtp_head == MtpHead::Skipped;
        self.plan.begin(Section::Layer(layer))
    }

    /// Makes the tensors that follow those of a layer of the MTP head.
    pub fn begin_mtp_layer(&mut self, layer: Layer, is_last: bool) {
        self.weights.layer = layer;
        self.is_last_layer = is_last;
    }

    /// In the last layer, keeps only the rows whose logits are wanted, which saves prefill a feed-forward network. It
    /// may be called once no op that mixes rows is left in the layer.
    pub fn gather_in_last_layer(&mut self, x: Value) -> Result<Value> {
        if self.is_last_layer { self.plan.gather(x) } else { Ok(x) }
    }

    /// Adds a matrix to the plan, and records which tensor it came from.
    pub fn register(&mut self, projection: &Projection) -> WeightId {
        self.weights.register(&mut self.plan, projection)
    }

    /// Multiplies by a projection, and adds its bias.
    pub fn linear(&mut self, x: Value, projection: &Projection) -> Result<Value> {
        let weight = self.register(projection);
        self.plan.linear(x, weight, projection.bias.clone())
    }

    /// Applies RoPE to each head. Layers with the same settings share one table of frequencies.
    pub fn rope(&mut self, x: Value, args: &RopeArgs, head_dim: usize) -> Result<Value> {
        let rope = match self.ropes.iter().find(|known| known.args == *args && known.rope.head_dim == head_dim) {
            Some(known) => known.rope.clone(),
            None => {
                let rope = self.build_rope(args, head_dim)?;
                self.ropes.push(RopeUse { args: args.clone(), rope: rope.clone() });
                rope
            }
        };
        self.plan.rope(x, rope)
    }

    /// The parameters of a RoPE op, with M-RoPE if the model's images need that.
    pub fn build_rope(&self, args: &RopeArgs, head_dim: usize) -> Result<Rope> {
        match self.images.and_then(|images| images.mrope_sections) {
            Some(sections) => RopeArgs { axes: Axes::Interleaved(sections), ..args.clone() }.build(head_dim),
            None => args.build(head_dim),
        }
    }

    /// Whether an image's tokens see its later ones, in a layer with this sliding window.
    pub fn sees_whole_images(&self, window: Option<usize>) -> bool {
        self.images.is_some_and(|images| images.sees_whole_images(window))
    }

    /// Ends the plan at the last logits, which are the MTP head's if there is one.
    pub fn finish(self, logits: Value) -> Result<(Plan, Record, Vec<RopeUse>)> {
        let plan = match self.mtp_head {
            MtpHead::Skipped => self.plan.finish(logits)?,
            MtpHead::Included => {
                let draft_hidden = self.ends.last_hidden.ok_or_else(|| Error::new("the MTP head has no layer"))?;
                self.plan.finish_with_mtp_head(logits, draft_hidden)?
            }
        };
        Ok((plan, self.weights.into_record(), self.ropes))
    }
}
