//! Fused ops: the forms that fast back ends have kernels for. [`fuse`](crate::fuse) makes them from a plan.

use crate::{Activation, Attention, Conv, Delta, Index, Norm, Rope, Route, Value, Vector, WeightId};

#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    Embed { table: WeightId, index: Index, scale: f32, out: Value },
    Map(Map),
    Stack(Stack),
    Attend(Attend),
    Conv { x: Value, conv: Conv, activation: Option<Activation>, out: Value },
    Recur(Recur),
    Route { scores: Value, route: Route, out: Value },
    Combine { x: Value, route: Value, plus: Option<Value>, out: Value },
    Gather { x: Value, out: Value },
    Recall { x: Value, out: Value },
}

/// `activation(norm(x)) · times + plus`, row by row. `times` may have a width of 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    pub x: Value,
    pub norm: Option<Norm>,
    pub activation: Option<Activation>,
    pub times: Option<Value>,
    pub plus: Option<Value>,
    pub out: Value,
}

/// Projections of one input.
#[derive(Clone, Debug, PartialEq)]
pub struct Stack {
    pub x: Value,
    /// Over the whole row, before every projection.
    pub norm: Option<Norm>,
    /// With a route, each projection has a matrix an expert; without, it has one.
    pub route: Option<Value>,
    pub projections: Vec<Projection>,
}

/// `activation(weights · x + bias) · (up · x) + plus`.
#[derive(Clone, Debug, PartialEq)]
pub struct Projection {
    pub weights: Vec<WeightId>,
    pub bias: Option<Vector>,
    pub activation: Option<Activation>,
    pub up: Option<Vec<WeightId>>,
    pub plus: Option<Value>,
    pub out: Value,
}

/// Queries or keys on their way into attention: each head is normalised, then rotated.
#[derive(Clone, Debug, PartialEq)]
pub struct Heads {
    pub x: Value,
    pub norm: Option<Norm>,
    pub rope: Option<Rope>,
}

/// `attention(q, k, v) · gate`.
#[derive(Clone, Debug, PartialEq)]
pub struct Attend {
    pub q: Heads,
    pub k: Heads,
    pub v: Value,
    pub attention: Attention,
    pub gate: Option<Value>,
    pub out: Value,
}

/// `norm(delta(qkv, a, b)) · gate`, the norm being of each head.
#[derive(Clone, Debug, PartialEq)]
pub struct Recur {
    pub qkv: Value,
    pub a: Value,
    pub b: Value,
    pub delta: Delta,
    pub norm: Option<Norm>,
    pub gate: Option<Value>,
    pub out: Value,
}

impl Stack {
    /// Each projection's matrices, and then those of its `up`, which may be none.
    pub fn sides(&self) -> impl Iterator<Item = &[WeightId]> {
        self.projections.iter().flat_map(|p| [&p.weights[..], p.up.as_deref().unwrap_or_default()])
    }
}

impl Stage {
    pub fn inputs(&self) -> Vec<Value> {
        let (always, optional) = match self {
            Stage::Embed { .. } => (vec![], vec![]),
            Stage::Map(map) => (vec![map.x], vec![map.times, map.plus]),
            Stage::Stack(stack) => {
                (vec![stack.x], stack.projections.iter().map(|p| p.plus).chain([stack.route]).collect())
            }
            Stage::Attend(attend) => (vec![attend.q.x, attend.k.x, attend.v], vec![attend.gate]),
            Stage::Recur(recur) => (vec![recur.qkv, recur.a, recur.b], vec![recur.gate]),
            Stage::Conv { x, .. } | Stage::Route { scores: x, .. } => (vec![*x], vec![]),
            Stage::Gather { x, .. } | Stage::Recall { x, .. } => (vec![*x], vec![]),
            Stage::Combine { x, route, plus, .. } => (vec![*x, *route], vec![*plus]),
        };
        always.into_iter().chain(optional.into_iter().flatten()).collect()
    }

    pub fn outputs(&self) -> Vec<Value> {
        match self {
            Stage::Stack(stack) => stack.projections.iter().map(|projection| projection.out).collect(),
            Stage::Embed { out, .. }
            | Stage::Map(Map { out, .. })
            | Stage::Attend(Attend { out, .. })
            | Stage::Conv { out, .. }
            | Stage::Recur(Recur { out, .. })
            | Stage::Route { out, .. }
            | Stage::Combine { out, .. }
            | Stage::Gather { out, .. }
            | Stage::Recall { out, .. } => vec![*out],
        }
    }
}
