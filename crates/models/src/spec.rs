//! The typed description of a decoder. Every size in it is within the limits, but not yet checked against a tensor.

use crate::{formats::hf, rope::RopeSpec, weights::Layout};
use lowbeam_plan::{Activation, NormKind, Route};

pub struct Spec {
    pub layout: Layout,
    pub layers: usize,
    pub hidden: usize,
    pub context: usize,
    pub vocabulary: Size,
    pub embedding_scale: f32,
    /// Adds a learned vector for each of `context` positions.
    pub learned_positions: bool,
    /// Layer norms have biases, RMS norms none.
    pub norm: NormKind,
    pub epsilon: f32,
    /// Also normalises what each mixer and each feed-forward network returns.
    pub output_norms: bool,
    pub attention: AttentionSpec,
    pub delta: Option<DeltaSpec>,
    pub ffn: FfnSpec,
    /// Takes the place of the feed-forward network in each layer that stores none.
    pub moe: Option<MoeSpec>,
    /// The embedding serves as the head, unless one is stored.
    pub tied: bool,
    pub logit_scale: Option<f32>,
    pub logit_softcap: Option<f32>,
}

/// `None` leaves the size to each layer's tensors.
pub type Size = Option<usize>;

pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Scores are divided by its square root.
    pub score_divisor: f64,
    pub softcap: Option<f32>,
    pub qkv_bias: bool,
    pub out_bias: bool,
    /// An RMS norm of each head of q and k.
    pub head_norms: bool,
    /// Each head of the query projection is followed by a gate for that head's result.
    pub gated: bool,
    pub rope: Option<RopeSpec>,
    pub local: Option<Local>,
}

/// The layers with a sliding window.
pub struct Local {
    pub layers: Layers,
    pub window: usize,
    /// `None` shares the other layers' rope.
    pub rope: Option<RopeSpec>,
}

/// The layers that are gated delta nets in place of attention.
pub struct DeltaSpec {
    pub layers: Layers,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub taps: usize,
}

pub struct FfnSpec {
    pub width: Size,
    pub activation: Activation,
    /// `down(act(gate) · up)`, not `down(act(up))`.
    pub gated: bool,
    pub bias: bool,
}

pub struct MoeSpec {
    pub experts: Size,
    pub width: Size,
    /// Less its bias, which is a tensor.
    pub route: Route,
    pub route_bias: bool,
    pub shared: Option<SharedExpert>,
}

/// An expert that every token uses.
pub struct SharedExpert {
    pub width: Size,
    /// Weighted by the sigmoid of a projection to one number.
    pub weighted: bool,
}

/// A set of layers, in a form that a config's claims cannot make large.
pub enum Layers {
    From(usize),
    /// All but the last of every so many, which is at least 1.
    ExceptEvery(usize),
    Listed(Vec<bool>),
}

impl Layers {
    pub fn contains(&self, layer: usize) -> bool {
        match self {
            Self::From(first) => layer >= *first,
            Self::ExceptEvery(period) => !(layer + 1).is_multiple_of(*period),
            Self::Listed(list) => list.get(layer) == Some(&true),
        }
    }
}

impl Spec {
    /// A Llama under Hugging Face's names, which the families and formats then amend.
    pub fn new(layers: usize, hidden: usize, context: usize, epsilon: f64, attention: AttentionSpec) -> Self {
        Self {
            layout: hf::LAYOUT,
            layers,
            hidden,
            context,
            vocabulary: None,
            embedding_scale: 1.0,
            learned_positions: false,
            norm: NormKind::Rms,
            epsilon: epsilon as f32,
            output_norms: false,
            attention,
            delta: None,
            ffn: FfnSpec { width: None, activation: Activation::Silu, gated: true, bias: false },
            moe: None,
            tied: false,
            logit_scale: None,
            logit_softcap: None,
        }
    }
}

impl AttentionSpec {
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, rope: Option<RopeSpec>) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            score_divisor: head_dim as f64,
            softcap: None,
            qkv_bias: false,
            out_bias: false,
            head_norms: false,
            gated: false,
            rope,
            local: None,
        }
    }
}

impl MoeSpec {
    /// A softmax router over experts whose number and width the tensors give.
    pub fn new(top_k: usize, normalize: bool) -> Self {
        let route = Route { top_k, sigmoid: false, bias: None, normalize, scale: 1.0 };
        Self { experts: None, width: None, route, route_bias: false, shared: None }
    }
}
