//! The ops. Each reads values of `[rows, width]` f32 numbers and makes one. The reference back end defines them
//! exactly.

use crate::{
    Indexer, KvCache, KvCacheId, NgramTable, Regroup, Result, RopePosition, Span, State, StreamNorm, Value, WeightId,
    ensure,
};
use std::{num::NonZeroU32, sync::Arc};

/// A small parameter, decoded to f32: a norm's weight, a bias, or a convolution's kernel.
pub type Vector = Arc<[f32]>;

#[derive(Clone, Debug)]
pub enum Op {
    /// A row for each token, which the host [writes](crate::Executor::write) before every step.
    Input {
        name: Arc<str>,
    },
    /// The row of `table` for each token or position, times `scale`.
    Embed {
        table: WeightId,
        index: Index,
        scale: f32,
    },
    /// For each token, the rows that its n-grams hash to, side by side. The table is not among the plan's weights.
    NgramEmbed {
        table: Arc<NgramTable>,
    },
    /// `x`, but for the rows of [images'](crate::Images) tokens. Their features from `start` on are added to those rows
    /// or, if `start` is 0, replace them. Fast back ends work in place, so a step without images has nothing to do.
    ImageFeatures {
        x: Value,
        start: usize,
    },
    Norm {
        x: Value,
        norm: Norm,
    },
    /// The matmul `weight · x + bias`.
    Linear {
        x: Value,
        weight: WeightId,
        bias: Option<Vector>,
    },
    Rope {
        x: Value,
        rope: Rope,
    },
    /// Writes `k` and `v` to a paged KV cache, and attends causally over that cache. Ops that share a cache have the
    /// same `k` and `v`, so each writes the same entries, and each can run on a device of its own.
    ///
    /// [Bidirectional](Attention::bidirectional) ops keep nothing from step to step. Their cache is scratch memory,
    /// which each overwrites with its own keys and values, so they share one whatever their `k` and `v`.
    ///
    /// `sinks` has a score for each query head. It takes its share of the softmax, and has no value.
    Attention {
        q: Value,
        k: Value,
        v: Value,
        cache: KvCacheId,
        attention: Attention,
        sinks: Option<Vector>,
        /// The result of a `SelectBlocks`, which makes the attention sparse.
        selection: Option<Value>,
    },
    /// The indices of the blocks that each token attends to, in ascending order. The row of a token that sees all
    /// earlier positions is undefined, and nothing reads it.
    SelectBlocks {
        q: Value,
        k: Value,
        indexer: Indexer,
    },
    /// A causal depthwise convolution over each sequence.
    Conv {
        x: Value,
        conv: Conv,
    },
    /// The gated delta rule. A row of `qkv` holds all queries, then all keys, then all values. `a` (the decay) and `b`
    /// (the update's strength) have one number for each value head. It can also be Mamba-2's [rule](StateUpdate).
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
    /// The elementwise product. Each number of a narrower `b` scales an equal run of `a`: one head, or the whole row.
    Mul {
        a: Value,
        b: Value,
    },
    /// gpt-oss's gated activation, of two values of one shape.
    ClampedSwiglu {
        gate: Value,
        up: Value,
        swiglu: ClampedSwiglu,
    },
    /// The columns of `x` from `start` on, as many as the result is wide.
    Slice {
        x: Value,
        start: usize,
    },
    /// Makes several residual streams of one. Stream `s` is `x · scales[s] · gates[s]`.
    Spread {
        x: Value,
        gates: Option<Value>,
        scales: Vector,
    },
    /// Makes one residual stream of several: the sum over `s` of `x[s] · scales[s] · gates[s]`, with a gate for each
    /// number.
    Mix {
        x: Value,
        gates: Option<Value>,
        scales: Vector,
    },
    StreamNorm {
        x: Value,
        norm: StreamNorm,
    },
    /// For each stream, the sigmoid of the signed square root of `a · b / sqrt(width of a stream)`.
    StreamGate {
        a: Value,
        b: Value,
    },
    /// Copies heads. The result's shape says whether they lie side by side, or have a routed row each.
    Regroup {
        x: Value,
        tail: Option<Value>,
        regroup: Regroup,
    },
    /// A route that is the same for every token, and whose choice `h` is matrix `h`.
    HeadRoute,
    /// The top-k routing of an MoE layer. A row holds `top_k` expert indices, best first, and then their weights.
    Route {
        scores: Value,
        route: Route,
    },
    /// Multiplies each chosen expert's matrix by the token's row, or by that choice's row if `x` is already routed.
    Experts {
        x: Value,
        route: Value,
        weights: Vec<WeightId>,
    },
    /// Adds its expert's bias to each row of `x`, which an [`Op::Experts`] made. `bias` is `[experts, width]`.
    ExpertBias {
        x: Value,
        route: Value,
        bias: Vector,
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
    /// The hidden states with which an MTP head begins. They are rows of the step before: those of `x`, or those of
    /// [`MtpHead::draft_hidden`](crate::MtpHead) if that step was drafting too.
    MtpHidden {
        x: Value,
    },
}

/// Lists references to an op's inputs, which are shared or mutable as the reference to the op is.
macro_rules! inputs_of {
    ($op:expr) => {
        match $op {
            Op::Input { .. } | Op::Embed { .. } | Op::NgramEmbed { .. } | Op::HeadRoute => vec![],
            Op::Regroup { x, tail, .. } => [x].into_iter().chain(tail).collect(),
            Op::Norm { x, .. }
            | Op::StreamNorm { x, .. }
            | Op::Linear { x, .. }
            | Op::Rope { x, .. }
            | Op::Conv { x, .. }
            | Op::Activate { x, .. }
            | Op::Slice { x, .. }
            | Op::ImageFeatures { x, .. }
            | Op::Route { scores: x, .. }
            | Op::Gather { x }
            | Op::MtpHidden { x } => vec![x],
            Op::Add { a, b } | Op::Mul { a, b } | Op::StreamGate { a, b } => vec![a, b],
            Op::Spread { x, gates, .. } | Op::Mix { x, gates, .. } => [x].into_iter().chain(gates).collect(),
            Op::ClampedSwiglu { gate, up, .. } => vec![gate, up],
            Op::Experts { x, route, .. } | Op::ExpertBias { x, route, .. } | Op::Combine { x, route } => vec![x, route],
            Op::Attention { q, k, v, selection, .. } => [q, k, v].into_iter().chain(selection).collect(),
            Op::SelectBlocks { q, k, .. } => vec![q, k],
            Op::Delta { qkv, a, b, .. } => vec![qkv, a, b],
        }
    };
}

/// Matches the ops that have no weight matrix. It lists them, so that a new op cannot be forgotten.
macro_rules! without_matrix {
    () => {
        Op::Input { .. }
            | Op::Norm { .. }
            | Op::NgramEmbed { .. }
            | Op::ImageFeatures { .. }
            | Op::SelectBlocks { .. }
            | Op::Spread { .. }
            | Op::Mix { .. }
            | Op::StreamNorm { .. }
            | Op::StreamGate { .. }
            | Op::Rope { .. }
            | Op::Attention { .. }
            | Op::Conv { .. }
            | Op::Delta { .. }
            | Op::Activate { .. }
            | Op::Add { .. }
            | Op::Mul { .. }
            | Op::ClampedSwiglu { .. }
            | Op::Slice { .. }
            | Op::Regroup { .. }
            | Op::HeadRoute
            | Op::Route { .. }
            | Op::ExpertBias { .. }
            | Op::Combine { .. }
            | Op::Gather { .. }
            | Op::MtpHidden { .. }
    };
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        inputs_of!(self).into_iter().copied().collect()
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        inputs_of!(self)
    }

    /// The weight matrices that it reads.
    pub fn weights(&self) -> &[WeightId] {
        match self {
            Op::Embed { table: id, .. } | Op::Linear { weight: id, .. } => std::slice::from_ref(id),
            Op::Experts { weights, .. } => weights,
            without_matrix!() => &[],
        }
    }

    pub(crate) fn weights_mut(&mut self) -> &mut [WeightId] {
        match self {
            Op::Embed { table: id, .. } | Op::Linear { weight: id, .. } => std::slice::from_mut(id),
            Op::Experts { weights, .. } => weights,
            without_matrix!() => &mut [],
        }
    }

    /// Whether it multiplies by its weight matrices, and does not merely look rows up.
    pub fn is_matmul(&self) -> bool {
        matches!(self, Op::Linear { .. } | Op::Experts { .. })
    }

    /// What it keeps from step to step. The match has no wildcard, so every new op must answer.
    pub fn state(&self) -> Option<State> {
        match self {
            Op::Attention { cache, attention, .. } => Some(State::KvCache(attention.kv_cache(*cache))),
            Op::Conv { conv, .. } => Some(State::ConvHistory { channels: conv.channels(), positions: conv.taps - 1 }),
            Op::NgramEmbed { table } => {
                Some(State::ConvHistory { channels: 1, positions: table.hash.multipliers.len() - 1 })
            }
            Op::SelectBlocks { indexer, .. } => {
                Some(State::IndexKeys { head_dim: indexer.head_dim(), sparsity: indexer.sparsity })
            }
            Op::Delta { delta, .. } => Some(State::LinearAttention {
                heads: delta.value_heads,
                key_dim: delta.key_dim,
                value_dim: delta.value_dim,
            }),
            Op::Input { .. }
            | Op::Embed { .. }
            | Op::ImageFeatures { .. }
            | Op::Norm { .. }
            | Op::Spread { .. }
            | Op::Mix { .. }
            | Op::StreamNorm { .. }
            | Op::StreamGate { .. }
            | Op::Linear { .. }
            | Op::Rope { .. }
            | Op::Activate { .. }
            | Op::Add { .. }
            | Op::Mul { .. }
            | Op::ClampedSwiglu { .. }
            | Op::Slice { .. }
            | Op::Regroup { .. }
            | Op::HeadRoute
            | Op::Route { .. }
            | Op::Experts { .. }
            | Op::ExpertBias { .. }
            | Op::Combine { .. }
            | Op::Gather { .. }
            | Op::MtpHidden { .. } => None,
        }
    }
}

/// What an embedding is looked up by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Index {
    Token,
    Position,
}

/// RMSNorm or LayerNorm. It normalises each run of `weight.len()` numbers, which is the whole row or one head.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub kind: NormKind,
    /// The factor itself: if a model stores `weight − 1`, the 1 has been added.
    pub weight: Vector,
    pub bias: Option<Vector>,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NormKind {
    /// RMSNorm.
    Rms,
    /// LayerNorm, which subtracts the mean first.
    Layer,
}

/// Rotary position embedding (RoPE), in the NeoX order: number `i` of each head rotates with number
/// `i + frequencies.len()`. The rest of the head passes unchanged.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub head_dim: usize,
    /// The inverse frequencies, in radians a position. An angle is their product with the position in f32, as in
    /// transformers.
    pub frequencies: Vector,
    /// Multiplies the cosine and the sine. This is YaRN's attention factor.
    pub magnitude: f32,
    /// Multiplies them further, by position.
    pub temperature: Option<Temperature>,
    /// For M-RoPE and 2-D RoPE, which coordinate of a [`RopePosition`] each pair takes. By default all take the first.
    pub axes: Option<Arc<[u8]>>,
}

/// Llama 4's attention temperature, which Ministral 3 has too. It scales the query at a position by
/// `1 + beta · ln(1 + ⌊position / period⌋)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Temperature {
    pub beta: f32,
    pub period: NonZeroU32,
}

impl Rope {
    /// The cosine and the sine by which a pair rotates at a position.
    pub fn cos_sin(&self, position: RopePosition, pair: usize) -> (f32, f32) {
        let axis = self.axes.as_ref().map_or(0, |axes| usize::from(axes[pair]));
        let angle = position[axis] as f32 * self.frequencies[pair];
        let (sin, cos) = f64::from(angle).sin_cos();
        let mut magnitude = self.magnitude;
        if let Some(Temperature { beta, period }) = self.temperature {
            magnitude *= 1.0 + beta * ((position[0] / period) as f32).ln_1p();
        }
        (cos as f32 * magnitude, sin as f32 * magnitude)
    }

    /// Checks that its pairs fit its head, and that any axes fit its pairs.
    pub(crate) fn check(&self) -> Result<()> {
        let head_dim = self.head_dim;
        let pairs = self.frequencies.len();
        let rotary_dim = 2 * pairs;
        ensure!((2..=head_dim).contains(&rotary_dim), "cannot rotate {rotary_dim} values of a head of {head_dim}");
        let axes_fit = self.axes.as_ref().is_none_or(|axes| axes.len() == pairs && axes.iter().all(|&axis| axis < 3));
        ensure!(axes_fit, "M-RoPE needs one of three axes for each of its {pairs} pairs");
        Ok(())
    }
}

/// Grouped-query attention (GQA): query head `h` reads KV head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    /// The size of one head's query and key.
    pub head_dim: usize,
    /// The size of one head's value and result.
    pub value_dim: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// The size of a sliding window, with the current position counted. Such a layer uses window pages.
    pub window: Option<usize>,
    /// Replaces each scaled score by `softcap · tanh(score / softcap)`.
    pub softcap: Option<f32>,
    /// Whether each key is its own value, as in multi-head latent attention (MLA). The KV cache then holds only keys.
    pub values_are_keys: bool,
    /// Whether a query sees the later positions too, as in an encoder. Each span must then be a whole sequence, and a
    /// window reaches as far ahead as it reaches back.
    pub bidirectional: bool,
    /// Whether, in a causal layer, an image's tokens also see its later tokens, whatever the window. A span must then
    /// not end within an image. It may begin there.
    pub sees_whole_images: bool,
}

impl Attention {
    /// The first position that a query at `position` sees.
    pub fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The last position that a query at `position` of a span sees.
    #[inline]
    pub fn last_visible(&self, position: usize, span: &Span) -> usize {
        match self.window {
            _ if self.sees_whole_images => span.images.last_of_image(position),
            _ if !self.bidirectional => position,
            Some(window) => position.saturating_add(window).min(span.end()) - 1,
            None => span.end() - 1,
        }
    }

    /// See [`KvCache::stored_value_dim`].
    pub fn stored_value_dim(&self) -> usize {
        self.kv_cache(KvCacheId(0)).stored_value_dim()
    }

    /// The KV cache that such a layer needs.
    pub(crate) fn kv_cache(&self, id: KvCacheId) -> KvCache {
        let Self { kv_heads, head_dim, value_dim, window, values_are_keys, .. } = *self;
        KvCache { id, kv_heads, key_dim: head_dim, value_dim, values_are_keys, window }
    }
}

/// The kernel of a causal depthwise convolution.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    /// The kernel's size, which is at least 1.
    pub taps: usize,
    /// `[channels, taps]`. The last tap meets the current token.
    pub weights: Vector,
    /// This is added to each channel's result.
    pub bias: Option<Vector>,
}

impl Conv {
    pub fn channels(&self) -> usize {
        self.weights.len() / self.taps
    }
}

/// A linear attention with a decay: the gated delta rule, or Mamba-2. Each value head has a state matrix `S`. Each
/// token multiplies that by `exp(decay · softplus(a + dt_bias))`, and then does what `update` says.
#[derive(Clone, Debug, PartialEq)]
pub struct Delta {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub order: HeadOrder,
    /// `−exp(A_log)`, for each value head.
    pub decay: Vector,
    pub dt_bias: Vector,
    pub update: StateUpdate,
}

/// How a token writes to a decayed state, and reads its result from it.
#[derive(Clone, Debug, PartialEq)]
pub enum StateUpdate {
    /// That of Gated DeltaNet. With `q` and `k` scaled to unit length, and `q` also by `1 / sqrt(key_dim)`:
    ///
    /// 1. `S += k · (sigmoid(b) · (v − Sᵀk))ᵀ`
    /// 2. The result is `Sᵀq`.
    DeltaRule,
    /// Mamba-2's selective scan (SSD). Its paper calls the queries `C`, the keys `B`, the values `x`, the key heads
    /// groups, and `skip`, which has a number for each value head, `D`. Both `a` and `b` are its time step.
    ///
    /// 1. `S += k · (softplus(b + dt_bias) · v)ᵀ`
    /// 2. The result is `Sᵀq + skip · v`.
    Mamba2 { skip: Vector },
}

/// Which key head the value head `h` reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HeadOrder {
    /// `h / (value_heads / key_heads)`, as in Hugging Face checkpoints.
    Grouped,
    /// `h % key_heads`, as in GGUF files.
    Tiled,
}

impl Delta {
    /// This is added to the sum of squares when `q` and `k` are scaled to unit length.
    pub const EPSILON: f32 = 1e-6;

    /// What profiles call it.
    pub fn name(&self) -> &'static str {
        match self.update {
            StateUpdate::DeltaRule => "delta rule",
            StateUpdate::Mamba2 { .. } => "selective scan",
        }
    }

    /// The key head that a value head reads.
    pub fn key_head(&self, value_head: usize) -> usize {
        match self.order {
            HeadOrder::Grouped => value_head / (self.value_heads / self.key_heads),
            HeadOrder::Tiled => value_head % self.key_heads,
        }
    }

    /// The logarithm of the factor by which a head's state decays.
    pub fn log_decay(&self, head: usize, a: f32) -> f32 {
        self.decay[head] * Activation::Softplus.apply(a + self.dt_bias[head])
    }

    /// The strength `β` with which a token writes to a head's state.
    pub fn strength(&self, head: usize, b: f32) -> f32 {
        match self.update {
            StateUpdate::DeltaRule => Activation::Sigmoid.apply(b),
            StateUpdate::Mamba2 { .. } => Activation::Softplus.apply(b + self.dt_bias[head]),
        }
    }

    /// Mamba-2's factors of the skip connection. The delta rule has none.
    pub fn skip(&self) -> Option<&[f32]> {
        match &self.update {
            StateUpdate::DeltaRule => None,
            StateUpdate::Mamba2 { skip } => Some(skip),
        }
    }
}

/// A function of each number by itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// GELU in its approximation by tanh.
    GeluTanh,
    /// The exact GELU.
    GeluErf,
    Sigmoid,
    /// `ln(1 + eˣ)`.
    Softplus,
    /// ReLU², which is `max(x, 0)²`.
    ReluSquared,
    /// `cap · tanh(x / cap)`.
    Softcap(f32),
    /// `factor · x`.
    Scale(f32),
    /// `max(x, bound)`, except that a NaN stays.
    AtLeast(f32),
    /// `min(x, bound)`, likewise.
    AtMost(f32),
}

impl Activation {
    pub fn apply(self, x: f32) -> f32 {
        const SQRT_2_OVER_PI: f32 = 0.797_884_6;
        // As in PyTorch, softplus is the identity above this.
        const SOFTPLUS_THRESHOLD: f32 = 20.0;
        match self {
            Self::Silu => x / (1.0 + (-x).exp()),
            Self::GeluTanh => 0.5 * x * (1.0 + (SQRT_2_OVER_PI * (x + 0.044715 * x * x * x)).tanh()),
            Self::GeluErf => 0.5 * x * (1.0 + libm::erff(x * std::f32::consts::FRAC_1_SQRT_2)),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Softplus if x > SOFTPLUS_THRESHOLD => x,
            Self::Softplus => x.exp().ln_1p(),
            Self::ReluSquared if x < 0.0 => 0.0,
            Self::ReluSquared => x * x,
            Self::Softcap(cap) => cap * (x / cap).tanh(),
            Self::Scale(factor) => factor * x,
            Self::AtLeast(bound) if x < bound => bound,
            Self::AtMost(bound) if x > bound => bound,
            Self::AtLeast(_) | Self::AtMost(_) => x,
        }
    }
}

/// `gate · sigmoid(alpha · gate) · (up + 1)`, where `gate` is first held below `limit`, and `up` within `±limit`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClampedSwiglu {
    pub alpha: f32,
    pub limit: f32,
}

impl ClampedSwiglu {
    /// Unlike `f32::min`, `clamp` lets a NaN through.
    pub fn apply(self, gate: f32, up: f32) -> f32 {
        let gate = gate.clamp(f32::NEG_INFINITY, self.limit);
        let up = up.clamp(-self.limit, self.limit);
        gate * Activation::Sigmoid.apply(self.alpha * gate) * (up + 1.0)
    }
}

/// The router of an MoE layer. It keeps the `top_k` best experts, and a tie goes to the lower index.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub top_k: usize,
    /// Whether an expert's weight is the sigmoid of its score, and not the softmax over all scores.
    pub sigmoid: bool,
    /// This is added to the weights for choosing experts, but not for weighting their results.
    pub bias: Option<Vector>,
    /// Whether the kept weights are divided by their sum.
    pub normalize: bool,
    /// Multiplies the weights last.
    pub scale: f32,
    /// So does the entry of each weight's own expert.
    pub expert_scales: Option<Vector>,
    /// Limits the choice to some groups of experts. This needs a bias.
    pub groups: Option<ExpertGroups>,
}

/// DeepSeek V3's grouped routing. The experts are cut into `count` equal groups of neighbours. A group's score is the
/// sum of its two best biased weights, and experts are chosen only from the `kept` best groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
}

impl ExpertGroups {
    /// A GPU ranks the groups with a lane of one warp for each.
    pub const MAX_COUNT: usize = 32;

    /// A bit for each kept group, given the rank of each of so many experts. A tie goes to the lower index.
    fn kept_mask(self, experts: usize, rank_of: impl Fn(usize) -> f32) -> u32 {
        let group_len = experts / self.count;
        let mut scores = [0.0; Self::MAX_COUNT];
        for (group, score) in scores[..self.count].iter_mut().enumerate() {
            let mut best = f32::NEG_INFINITY;
            let mut second = f32::NEG_INFINITY;
            for rank in (group * group_len..).take(group_len).map(&rank_of) {
                second = second.max(rank.min(best));
                best = best.max(rank);
            }
            *score = best + second;
        }

        let mut mask = 0;
        for _ in 0..self.kept {
            let others = (0..self.count).filter(|group| mask >> group & 1 == 0);
            let best = others.reduce(|best, group| if scores[group] > scores[best] { group } else { best });
            mask |= 1 << best.unwrap_or(0);
        }
        mask
    }
}

impl Route {
    /// A softmax router whose kept weights add up to 1.
    pub fn softmax(top_k: usize) -> Self {
        Self { top_k, sigmoid: false, bias: None, normalize: true, scale: 1.0, expert_scales: None, groups: None }
    }

    /// Routes one token, and fills `out` with the chosen experts and then their weights. A score that is not finite
    /// makes the weights NaN, so that the fault reaches the logits.
    pub fn choose(&self, scores: &[f32], out: &mut [f32]) {
        let max_score = scores.iter().copied().fold(f32::MIN, f32::max);
        let softmax_total: f32 = scores.iter().map(|score| (score - max_score).exp()).sum();
        let weight_of = |expert: usize| {
            if self.sigmoid {
                Activation::Sigmoid.apply(scores[expert])
            } else {
                (scores[expert] - max_score).exp() / softmax_total
            }
        };
        let rank_of = |expert: usize| match &self.bias {
            Some(bias) => weight_of(expert) + bias[expert],
            None => scores[expert],
        };

        let kept_groups = self.groups.map(|groups| groups.kept_mask(scores.len(), rank_of));
        let group_len = scores.len() / self.groups.map_or(1, |groups| groups.count);
        let is_candidate = |expert: &usize| kept_groups.is_none_or(|mask| mask >> (expert / group_len) & 1 == 1);
        let candidates = (0..scores.len()).filter(is_candidate);

        let (chosen, weights) = out.split_at_mut(self.top_k);
        for choice in 0..self.top_k {
            let unchosen = candidates.clone().filter(|&expert| !chosen[..choice].contains(&(expert as f32)));
            let best = unchosen.reduce(|best, expert| if rank_of(expert) > rank_of(best) { expert } else { best });
            let best = best.unwrap_or(0);
            chosen[choice] = best as f32;
            weights[choice] = weight_of(best);
        }

        let divisor = if self.normalize { weights.iter().sum() } else { 1.0 };
        let scale = if scores.iter().all(|score| score.is_finite()) { self.scale } else { f32::NAN };
        for (weight, &expert) in weights.iter_mut().zip(&*chosen) {
            let expert_scale = self.expert_scales.as_ref().map_or(1.0, |scales| scales[expert as usize]);
            *weight = *weight / divisor * scale * expert_scale;
        }
    }
}
