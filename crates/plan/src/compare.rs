//! Whether two plans describe the same model, though they come from different files.
//!
//! Formats round some parameters differently, such as RoPE's frequencies, so numbers are compared with a tolerance.

use crate::{Delta, Node, Op, Plan, Rope, Route};

/// The relative difference that rounding to f32 by two different ways may cause.
const TOLERANCE: f32 = 1e-5;

impl Plan {
    /// Describes the first op at which another plan computes something else, if there is one.
    ///
    /// The plans must have the same ops, settings, norm weights and biases, and matrices of the same shapes. The
    /// matrices' values may differ, as they do after quantisation. So may the order of a delta net's heads, with the
    /// vectors that follow that order.
    pub fn first_difference(&self, other: &Plan) -> Option<String> {
        let differs = |(node, other_node): &(&Node, &Node)| {
            let same_place = node.shape == other_node.shape && node.section == other_node.section;
            let other_op = with_head_order_of(&node.op, &other_node.op);
            !(same_place && node.op.has_same_settings(&other_op) && has_same_vectors(&node.op, &other_op))
        };
        if let Some((node, _)) = self.nodes.iter().zip(&other.nodes).find(differs) {
            return Some(format!("the {} op of {:?} differs", node.op.name(), node.section));
        }
        let count = self.nodes.len();
        let other_count = other.nodes.len();
        (count != other_count).then(|| format!("it has {other_count} ops in place of {count}"))
    }
}

impl Op {
    /// The name of its variant, for messages and tests.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Input { .. } => "Input",
            Op::Embed { .. } => "Embed",
            Op::ImageFeatures { .. } => "ImageFeatures",
            Op::Norm { .. } => "Norm",
            Op::NgramEmbed { .. } => "NgramEmbed",
            Op::SelectBlocks { .. } => "SelectBlocks",
            Op::Spread { .. } => "Spread",
            Op::Mix { .. } => "Mix",
            Op::StreamNorm { .. } => "StreamNorm",
            Op::StreamGate { .. } => "StreamGate",
            Op::Linear { .. } => "Linear",
            Op::Rope { .. } => "Rope",
            Op::Attention { .. } => "Attention",
            Op::Conv { .. } => "Conv",
            Op::Delta { .. } => "Delta",
            Op::Activate { .. } => "Activate",
            Op::Add { .. } => "Add",
            Op::Mul { .. } => "Mul",
            Op::ClampedSwiglu { .. } => "ClampedSwiglu",
            Op::Slice { .. } => "Slice",
            Op::Regroup { .. } => "Regroup",
            Op::HeadRoute => "HeadRoute",
            Op::Route { .. } => "Route",
            Op::Experts { .. } => "Experts",
            Op::ExpertBias { .. } => "ExpertBias",
            Op::Combine { .. } => "Combine",
            Op::Gather { .. } => "Gather",
            Op::MtpHidden { .. } => "MtpHidden",
        }
    }

    /// Whether two ops read the same values, and differ at most in their trained parameters.
    pub(crate) fn has_same_settings(&self, other: &Op) -> bool {
        let same_settings = match (self, other) {
            (Op::Input { name }, Op::Input { name: other_name }) => name == other_name,
            (Op::Embed { index, scale, .. }, Op::Embed { index: other_index, scale: other_scale, .. }) => {
                index == other_index && is_near(*scale, *other_scale)
            }
            (Op::Norm { norm: a, .. }, Op::Norm { norm: b, .. }) => {
                a.kind == b.kind && a.epsilon == b.epsilon && a.weight.len() == b.weight.len()
            }
            (Op::Rope { rope: a, .. }, Op::Rope { rope: b, .. }) => is_same_rope(a, b),
            (Op::NgramEmbed { table: a }, Op::NgramEmbed { table: b }) => a.hash == b.hash,
            (Op::SelectBlocks { indexer: a, .. }, Op::SelectBlocks { indexer: b, .. }) => {
                a.heads == b.heads
                    && a.sparsity == b.sparsity
                    && a.query_norm.epsilon == b.query_norm.epsilon
                    && a.key_norm.epsilon == b.key_norm.epsilon
                    && is_same_rope(&a.rope, &b.rope)
            }
            (Op::Spread { scales: a, .. }, Op::Spread { scales: b, .. })
            | (Op::Mix { scales: a, .. }, Op::Mix { scales: b, .. }) => a == b,
            (Op::StreamNorm { norm: a, .. }, Op::StreamNorm { norm: b, .. }) => {
                a.streams == b.streams && a.epsilon == b.epsilon && a.weight.len() == b.weight.len()
            }
            (Op::Attention { attention: a, cache, .. }, Op::Attention { attention: b, cache: other_cache, .. }) => {
                a == b && cache == other_cache
            }
            (Op::Conv { conv: a, .. }, Op::Conv { conv: b, .. }) => a.taps == b.taps && a.channels() == b.channels(),
            (Op::Delta { delta: a, .. }, Op::Delta { delta: b, .. }) => {
                let trained_alike =
                    Delta { decay: a.decay.clone(), dt_bias: a.dt_bias.clone(), update: a.update.clone(), ..*b };
                *a == trained_alike && a.skip().is_some() == b.skip().is_some()
            }
            (Op::Activate { activation: a, .. }, Op::Activate { activation: b, .. }) => a == b,
            (Op::ClampedSwiglu { swiglu: a, .. }, Op::ClampedSwiglu { swiglu: b, .. }) => a == b,
            (Op::Regroup { regroup: a, .. }, Op::Regroup { regroup: b, .. }) => a == b,
            (Op::Slice { start: a, .. }, Op::Slice { start: b, .. })
            | (Op::ImageFeatures { start: a, .. }, Op::ImageFeatures { start: b, .. }) => a == b,
            (Op::Route { route: a, .. }, Op::Route { route: b, .. }) => {
                *a == Route { bias: a.bias.clone(), expert_scales: a.expert_scales.clone(), ..*b }
            }
            // These have no settings.
            (Op::Linear { .. }, Op::Linear { .. })
            | (Op::Experts { .. }, Op::Experts { .. })
            | (Op::ExpertBias { .. }, Op::ExpertBias { .. })
            | (Op::StreamGate { .. }, Op::StreamGate { .. })
            | (Op::HeadRoute, Op::HeadRoute)
            | (Op::Add { .. }, Op::Add { .. })
            | (Op::Mul { .. }, Op::Mul { .. })
            | (Op::Combine { .. }, Op::Combine { .. })
            | (Op::Gather { .. }, Op::Gather { .. })
            | (Op::MtpHidden { .. }, Op::MtpHidden { .. }) => true,
            _ => false,
        };
        same_settings && self.inputs() == other.inputs() && self.weights().len() == other.weights().len()
    }
}

/// A copy of `op` that, if it is the delta rule, has the order of heads of `model`.
fn with_head_order_of(model: &Op, op: &Op) -> Op {
    let mut op = op.clone();
    if let (Op::Delta { delta: wanted, .. }, Op::Delta { delta, .. }) = (model, &mut op) {
        delta.order = wanted.order;
    }
    op
}

/// Compares the norm weights and the biases of two ops with the same settings.
fn has_same_vectors(op: &Op, other: &Op) -> bool {
    // A norm weight may be stored less 1, so its error is relative to 1 even where the weight is small.
    let are_near = |a: Option<&[f32]>, b: Option<&[f32]>| match (a, b) {
        (Some(a), Some(b)) => a.iter().zip(b).all(|(a, b)| (a - b).abs() <= TOLERANCE * a.abs().max(1.0)),
        (None, None) => true,
        (Some(_), None) | (None, Some(_)) => false,
    };
    match (op, other) {
        (Op::Norm { norm: a, .. }, Op::Norm { norm: b, .. }) => {
            are_near(Some(&a.weight), Some(&b.weight)) && are_near(a.bias.as_deref(), b.bias.as_deref())
        }
        (Op::StreamNorm { norm: a, .. }, Op::StreamNorm { norm: b, .. }) => are_near(Some(&a.weight), Some(&b.weight)),
        (Op::SelectBlocks { indexer: a, .. }, Op::SelectBlocks { indexer: b, .. }) => {
            are_near(Some(&a.query_norm.weight), Some(&b.query_norm.weight))
                && are_near(Some(&a.key_norm.weight), Some(&b.key_norm.weight))
        }
        (Op::Linear { bias: a, .. }, Op::Linear { bias: b, .. }) => are_near(a.as_deref(), b.as_deref()),
        (Op::Route { route: a, .. }, Op::Route { route: b, .. }) => {
            are_near(a.bias.as_deref(), b.bias.as_deref())
                && are_near(a.expert_scales.as_deref(), b.expert_scales.as_deref())
        }
        (Op::ExpertBias { bias: a, .. }, Op::ExpertBias { bias: b, .. }) => are_near(Some(a), Some(b)),
        (Op::Attention { sinks: a, .. }, Op::Attention { sinks: b, .. }) => are_near(a.as_deref(), b.as_deref()),
        _ => true,
    }
}

fn is_same_rope(a: &Rope, b: &Rope) -> bool {
    a.head_dim == b.head_dim
        && is_near(a.magnitude, b.magnitude)
        && a.temperature == b.temperature
        && a.axes == b.axes
        && a.frequencies.len() == b.frequencies.len()
        && a.frequencies.iter().zip(b.frequencies.iter()).all(|(&a, &b)| is_near(a, b))
}

fn is_near(a: f32, b: f32) -> bool {
    (a - b).abs() <= TOLERANCE * a.abs()
}
