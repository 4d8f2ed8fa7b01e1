//! Fused ops: the forms that fast back ends have kernels for. [`fuse`](crate::fuse) makes them from a plan.
//!
//! Every op is also a stage by itself, with its optional parts left out. So fusion is only an optimisation.

use crate::{
    Activation, Attention, ClampedSwiglu, Conv, Delta, Index, Indexer, Norm, Regroup, Rope, Route, Sparsity,
    StreamNorm, Value, Vector, WeightId,
};

/// One or more ops that a back end runs together. Fields that an [`Op`](crate::Op) has too mean the same here.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a plan has few stages, and they are made once")]
pub enum Stage {
    /// There is nothing to compute: the host has written `out`.
    Input {
        out: Value,
    },
    Embed {
        table: WeightId,
        index: Index,
        scale: f32,
        out: Value,
    },
    /// The back end's [`NgramLookups`](crate::NgramLookups) have written `out`.
    NgramEmbed {
        out: Value,
    },
    /// This works in place: `out` has the buffer of `x`.
    ImageFeatures {
        x: Value,
        start: usize,
        out: Value,
    },
    Elementwise(Elementwise),
    Spread(FusedSpread),
    Mix {
        x: Value,
        gates: Option<Value>,
        scales: Vector,
        out: Value,
    },
    StreamNorm {
        x: Value,
        norm: StreamNorm,
        out: Value,
    },
    StreamGate {
        a: Value,
        b: Value,
        out: Value,
    },
    Projections(FusedProjections),
    /// RoPE that no attention stage could take in.
    Rope {
        x: Value,
        rope: Rope,
        out: Value,
    },
    SelectBlocks {
        q: Value,
        k: Value,
        indexer: Indexer,
        out: Value,
    },
    Attention(FusedAttention),
    /// `activation(conv(x))`.
    Conv {
        x: Value,
        conv: Conv,
        activation: Option<Activation>,
        out: Value,
    },
    Delta(FusedDelta),
    Slice {
        x: Value,
        start: usize,
        out: Value,
    },
    Regroup {
        x: Value,
        tail: Option<Value>,
        regroup: Regroup,
        out: Value,
    },
    HeadRoute {
        out: Value,
    },
    Route {
        scores: Value,
        route: Route,
        out: Value,
    },
    ExpertEpilogue(ExpertEpilogue),
    /// The weighted sum of the experts' results, and then `+ plus`.
    Combine {
        x: Value,
        route: Value,
        plus: Option<Value>,
        out: Value,
    },
    Gather {
        x: Value,
        out: Value,
    },
    MtpHidden {
        x: Value,
        out: Value,
    },
}

/// `(activation(norm(x)) · times + plus) · scale`, row by row. `times` may be narrower, as in
/// [`Op::Mul`](crate::Op::Mul).
#[derive(Clone, Debug, PartialEq)]
pub struct Elementwise {
    pub x: Value,
    pub norm: Option<Norm>,
    pub activation: Option<Activation>,
    pub times: Option<Value>,
    pub plus: Option<Value>,
    /// This is only ever present with `plus`.
    pub scale: Option<f32>,
    pub out: Value,
}

impl Elementwise {
    /// The stage that only copies `x`.
    pub fn copy(x: Value, out: Value) -> Self {
        Self { x, norm: None, activation: None, times: None, plus: None, scale: None, out }
    }
}

/// What follows the matmuls of experts that have biases: `x + bias`, or the clamped SwiGLU of that and `up + bias`.
#[derive(Clone, Debug, PartialEq)]
pub struct ExpertEpilogue {
    pub x: BiasedRows,
    pub up: Option<(BiasedRows, ClampedSwiglu)>,
    /// This says whose bias each row takes. It is present if there is any bias.
    pub route: Option<Value>,
    pub out: Value,
}

/// Rows to which their experts' biases, of `[experts, width]`, may have yet to be added.
#[derive(Clone, Debug, PartialEq)]
pub struct BiasedRows {
    pub x: Value,
    pub bias: Option<Vector>,
}

/// `spread(x) + plus`, which adds a block's result to every residual stream.
#[derive(Clone, Debug, PartialEq)]
pub struct FusedSpread {
    pub x: Value,
    pub gates: Option<Value>,
    pub scales: Vector,
    pub plus: Option<Value>,
    pub out: Value,
    /// The norm of `out` with which the next block begins, and its result.
    pub normed: Option<(StreamNorm, Value)>,
}

/// All matmuls of one input, such as the Q, K and V projections, with the norm before them.
#[derive(Clone, Debug, PartialEq)]
pub struct FusedProjections {
    pub x: Value,
    /// This normalises the whole row, before every projection.
    pub norm: Option<Norm>,
    /// With a route, each projection has a matrix for each expert. Without one, it has a single matrix.
    pub route: Option<Value>,
    pub projections: Vec<Projection>,
}

/// `activation(weights · x + bias) · (up · x) + plus`. With `up` and SiLU this is SwiGLU, and `plus` is the residual.
#[derive(Clone, Debug, PartialEq)]
pub struct Projection {
    pub weights: Vec<WeightId>,
    pub bias: Option<Vector>,
    pub activation: Option<Activation>,
    pub up: Option<Vec<WeightId>>,
    pub plus: Option<Value>,
    pub out: Value,
}

/// Queries or keys on their way into attention. Each head is normalised (QK-norm), and then rotated.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionInput {
    pub x: Value,
    pub norm: Option<Norm>,
    pub rope: Option<Rope>,
}

/// `attention(q, k, v) · gate`, with the write to the KV cache. If `q` and `k` both have RoPE, it rotates as many
/// pairs.
#[derive(Clone, Debug, PartialEq)]
pub struct FusedAttention {
    pub q: AttentionInput,
    pub k: AttentionInput,
    /// If the values are the keys, this is `k.x`, and the values take the norm and the RoPE of `k`.
    pub v: Value,
    /// The norm of each head of the values.
    pub v_norm: Option<Norm>,
    pub attention: Attention,
    pub sinks: Option<Vector>,
    /// The blocks that each token sees, if the attention is sparse.
    pub selection: Option<(Value, Sparsity)>,
    pub gate: Option<Value>,
    pub out: Value,
}

/// `norm(delta(qkv, a, b)) · gate`, where the norm is of each head.
#[derive(Clone, Debug, PartialEq)]
pub struct FusedDelta {
    pub qkv: Value,
    pub a: Value,
    pub b: Value,
    pub delta: Delta,
    pub norm: Option<Norm>,
    pub gate: Option<Value>,
    pub out: Value,
}

impl FusedProjections {
    /// Two lists for each projection: its `weights`, and then its `up`, which is empty if it has none.
    pub fn weight_lists(&self) -> impl Iterator<Item = &[WeightId]> {
        self.projections
            .iter()
            .flat_map(|projection| [&projection.weights[..], projection.up.as_deref().unwrap_or_default()])
    }
}

impl Stage {
    /// The values that it reads.
    pub fn inputs(&self) -> Vec<Value> {
        let inputs = match self {
            Stage::Input { .. } | Stage::HeadRoute { .. } | Stage::Embed { .. } | Stage::NgramEmbed { .. } => vec![],
            Stage::Spread(stage) => vec![Some(stage.x), stage.gates, stage.plus],
            Stage::Mix { x, gates, .. } => vec![Some(*x), *gates],
            Stage::Regroup { x, tail, .. } => vec![Some(*x), *tail],
            Stage::StreamGate { a, b, .. } => vec![Some(*a), Some(*b)],
            Stage::SelectBlocks { q, k, .. } => vec![Some(*q), Some(*k)],
            Stage::Elementwise(stage) => vec![Some(stage.x), stage.times, stage.plus],
            Stage::Projections(stage) => {
                let residuals = stage.projections.iter().map(|projection| projection.plus);
                [Some(stage.x)].into_iter().chain(residuals).chain([stage.route]).collect()
            }
            Stage::Attention(stage) => {
                let selection = stage.selection.map(|(selection, _)| selection);
                vec![Some(stage.q.x), Some(stage.k.x), Some(stage.v), stage.gate, selection]
            }
            Stage::Delta(stage) => vec![Some(stage.qkv), Some(stage.a), Some(stage.b), stage.gate],
            Stage::ExpertEpilogue(stage) => vec![Some(stage.x.x), stage.up.as_ref().map(|(up, _)| up.x), stage.route],
            Stage::Combine { x, route, plus, .. } => vec![Some(*x), Some(*route), *plus],
            Stage::Rope { x, .. }
            | Stage::StreamNorm { x, .. }
            | Stage::Conv { x, .. }
            | Stage::Slice { x, .. }
            | Stage::ImageFeatures { x, .. }
            | Stage::Route { scores: x, .. }
            | Stage::Gather { x, .. }
            | Stage::MtpHidden { x, .. } => vec![Some(*x)],
        };
        inputs.into_iter().flatten().collect()
    }

    /// The values that it writes. There is at least one, and all have the same rows.
    pub fn outputs(&self) -> Vec<Value> {
        match self {
            Stage::Projections(stage) => stage.projections.iter().map(|projection| projection.out).collect(),
            Stage::Spread(stage) => [stage.out].into_iter().chain(stage.normed.as_ref().map(|(_, out)| *out)).collect(),
            Stage::Input { out }
            | Stage::NgramEmbed { out }
            | Stage::Mix { out, .. }
            | Stage::StreamNorm { out, .. }
            | Stage::StreamGate { out, .. }
            | Stage::SelectBlocks { out, .. }
            | Stage::Embed { out, .. }
            | Stage::Elementwise(Elementwise { out, .. })
            | Stage::Rope { out, .. }
            | Stage::Attention(FusedAttention { out, .. })
            | Stage::Conv { out, .. }
            | Stage::Delta(FusedDelta { out, .. })
            | Stage::Slice { out, .. }
            | Stage::ImageFeatures { out, .. }
            | Stage::Regroup { out, .. }
            | Stage::HeadRoute { out }
            | Stage::Route { out, .. }
            | Stage::ExpertEpilogue(ExpertEpilogue { out, .. })
            | Stage::Combine { out, .. }
            | Stage::Gather { out, .. }
            | Stage::MtpHidden { out, .. } => vec![*out],
        }
    }
}
