//! The ops. Each reads values of `[rows, width]` f32 numbers and makes one.

use crate::{Value, WeightId};
use std::sync::Arc;

/// A small decoded parameter: a gain, a bias, convolution taps.
pub type Vector = Arc<[f32]>;

#[derive(Clone, Debug)]
pub enum Op {
    /// A row of `table` for each token or position, times `scale`.
    Embed {
        table: WeightId,
        index: Index,
        scale: f32,
    },
    Norm {
        x: Value,
        norm: Norm,
    },
    /// `weight · x + bias`.
    Linear {
        x: Value,
        weight: WeightId,
        bias: Option<Vector>,
    },
    Rope {
        x: Value,
        rope: Rope,
    },
    /// Appends `k` and `v` to the paged cache and attends causally.
    Attention {
        q: Value,
        k: Value,
        v: Value,
        attention: Attention,
    },
    /// A causal depthwise convolution over each sequence.
    Conv {
        x: Value,
        conv: Conv,
    },
    /// The gated delta rule. `qkv` is all of q, then k, then v; `a` and `b` have one number a value head.
    Delta {
        qkv: Value,
        a: Value,
        b: Value,
        delta: Delta,
    },
    Activate {
        x: Value,
        activation: Activation,
    },
    Add {
        a: Value,
        b: Value,
    },
    /// Elementwise; a `b` of width 1 scales the whole row.
    Mul {
        a: Value,
        b: Value,
    },
    /// Chooses experts. A row is `top_k` expert numbers, best first, then their `top_k` weights.
    Route {
        scores: Value,
        route: Route,
    },
    /// Each chosen expert's matrix times the token's row, or times that choice's row if `x` is already routed.
    Experts {
        x: Value,
        route: Value,
        weights: Vec<WeightId>,
    },
    /// The weighted sum of each token's routed rows, in the order of choice.
    Combine {
        x: Value,
        route: Value,
    },
    /// Keeps the rows whose logits are wanted.
    Gather {
        x: Value,
    },
    /// Begins the draft head with rows that the step before left: those of `x`, or if that step was drafting too, those of
    /// [`DraftHead::carried`](crate::DraftHead).
    Recall {
        x: Value,
    },
}

/// References to the inputs, shared or mutable as the op is.
macro_rules! inputs_of {
    ($op:expr) => {
        match $op {
            Op::Embed { .. } => vec![],
            Op::Norm { x, .. }
            | Op::Linear { x, .. }
            | Op::Rope { x, .. }
            | Op::Conv { x, .. }
            | Op::Activate { x, .. }
            | Op::Route { scores: x, .. }
            | Op::Gather { x }
            | Op::Recall { x } => vec![x],
            Op::Add { a, b } | Op::Mul { a, b } => vec![a, b],
            Op::Experts { x, route, .. } | Op::Combine { x, route } => vec![x, route],
            Op::Attention { q, k, v, .. } => vec![q, k, v],
            Op::Delta { qkv, a, b, .. } => vec![qkv, a, b],
        }
    };
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        inputs_of!(self).into_iter().copied().collect()
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        inputs_of!(self)
    }

    pub fn weights(&self) -> &[WeightId] {
        match self {
            Op::Embed { table: id, .. } | Op::Linear { weight: id, .. } => std::slice::from_ref(id),
            Op::Experts { weights, .. } => weights,
            _ => &[],
        }
    }

    pub(crate) fn weights_mut(&mut self) -> &mut [WeightId] {
        match self {
            Op::Embed { table: id, .. } | Op::Linear { weight: id, .. } => std::slice::from_mut(id),
            Op::Experts { weights, .. } => weights,
            _ => &mut [],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Index {
    Token,
    Position,
}

/// Normalises each run of `gain.len()` numbers: the whole row, or each head.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub kind: NormKind,
    /// The factor itself: any `1 +` is already folded in.
    pub gain: Vector,
    pub bias: Option<Vector>,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NormKind {
    Rms,
    /// Subtracts the mean first.
    Layer,
}

/// Rotates number `i` of each head with number `i + frequencies.len()`; the rest of the head passes.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub head_dim: usize,
    /// Radians a position. The angle is their f32 product with the position, as in transformers.
    pub frequencies: Vector,
    /// Multiplies the cosine and the sine (YaRN).
    pub magnitude: f32,
}

impl Rope {
    /// The cosine and sine of pair `i` at a position.
    pub fn turn(&self, position: u32, i: usize) -> (f32, f32) {
        let (sin, cos) = f64::from(position as f32 * self.frequencies[i]).sin_cos();
        (cos as f32 * self.magnitude, sin as f32 * self.magnitude)
    }
}

/// Query head `h` reads key/value head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Positions seen, the current one included. Such a layer keeps its cache in window pages.
    pub window: Option<usize>,
    /// `c · tanh(score / c)`, after scaling.
    pub softcap: Option<f32>,
}

impl Attention {
    /// The first position that a query at `position` sees.
    pub fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    pub taps: usize,
    /// `[width, taps]`; the last tap meets the current token.
    pub weights: Vector,
}

/// Per value head, with q and k scaled to unit length and q also by `1/sqrt(key_dim)`:
/// `S *= exp(decay · softplus(a + dt_bias))`, `S += k · (sigmoid(b) · (v − Sᵀk))ᵀ`, and the result is `Sᵀq`.
#[derive(Clone, Debug, PartialEq)]
pub struct Delta {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub order: HeadOrder,
    /// `−exp(A_log)`, one a value head.
    pub decay: Vector,
    pub dt_bias: Vector,
}

/// Which key head a value head `h` reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HeadOrder {
    /// `h / (value_heads / key_heads)`, as in Hugging Face checkpoints.
    Grouped,
    /// `h % key_heads`, as in GGUF files.
    Tiled,
}

impl Delta {
    /// Added to the sum of squares when q and k are scaled to unit length.
    pub const EPSILON: f32 = 1e-6;

    pub fn key_head(&self, value_head: usize) -> usize {
        match self.order {
            HeadOrder::Grouped => value_head / (self.value_heads / self.key_heads),
            HeadOrder::Tiled => value_head % self.key_heads,
        }
    }

    /// The logarithm of the factor by which a head's state decays.
    pub fn log_decay(&self, head: usize, a: f32) -> f32 {
        let x = a + self.dt_bias[head];
        self.decay[head] * if x > 20.0 { x } else { x.exp().ln_1p() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    GeluTanh,
    GeluErf,
    Sigmoid,
    /// `c · tanh(x / c)`.
    Softcap(f32),
    /// `c · x`.
    Scale(f32),
}

impl Activation {
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Silu => x / (1.0 + (-x).exp()),
            Self::GeluTanh => 0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044715 * x * x * x)).tanh()),
            Self::GeluErf => 0.5 * x * (1.0 + libm::erff(x * std::f32::consts::FRAC_1_SQRT_2)),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Softcap(c) => c * (x / c).tanh(),
            Self::Scale(c) => c * x,
        }
    }
}

/// Keeps the `top_k` best experts, ties going to the lower number.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub top_k: usize,
    /// A sigmoid of each score in place of a softmax over all.
    pub sigmoid: bool,
    /// Added for choosing, not for weighting.
    pub bias: Option<Vector>,
    /// Divides the kept weights by their sum.
    pub normalize: bool,
    /// Multiplies the weights last.
    pub scale: f32,
}

impl Route {
    /// Routes one row. A score that is not finite makes the weights NaN, so that the fault reaches the logits.
    pub fn choose(&self, scores: &[f32], out: &mut [f32]) {
        let max = scores.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = scores.iter().map(|s| (s - max).exp()).sum();
        let weight = |e: usize| match self.sigmoid {
            true => Activation::Sigmoid.apply(scores[e]),
            false => (scores[e] - max).exp() / total,
        };
        let rank = |e: usize| self.bias.as_ref().map_or(scores[e], |bias| weight(e) + bias[e]);
        let (chosen, weights) = out.split_at_mut(self.top_k);
        for k in 0..self.top_k {
            let free = (0..scores.len()).filter(|&e| !chosen[..k].contains(&(e as f32)));
            let best = free.reduce(|best, e| if rank(e) > rank(best) { e } else { best }).unwrap_or(0);
            (chosen[k], weights[k]) = (best as f32, weight(best));
        }
        let sum = if self.normalize { weights.iter().sum() } else { 1.0 };
        let scale = if scores.iter().all(|s| s.is_finite()) { self.scale } else { f32::NAN };
        weights.iter_mut().for_each(|w| *w = *w / sum * scale);
    }
}
