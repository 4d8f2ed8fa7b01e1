//! Operator fusion, shared by every fast back end. It has four passes:
//!
//! 1. Going backwards from the outputs, each needed value is peeled into the epilogue
//!    `(activation(norm(x)) · times + plus) · scale`. If the op that makes `x` has a kernel with that epilogue, the two
//!    become one stage. Otherwise the epilogue is an elementwise stage of its own.
//! 2. Projections that share an input are merged into one stage.
//! 3. A norm that only such a stage reads becomes its prologue.
//! 4. The norm of several residual streams joins the stage that makes them.

use crate::stage::{
    AttentionInput, BiasedRows, Elementwise, ExpertEpilogue, FusedAttention, FusedDelta, FusedProjections, FusedSpread,
    Projection, Stage,
};
use crate::{Activation, Attention, ClampedSwiglu, Norm, Op, Plan, Value, Vector, WeightId};
use std::collections::HashMap;

/// The plan's stages in running order.
pub fn fuse(plan: &Plan) -> Vec<Stage> {
    let stages = fuse_epilogues(plan);
    if plan.options.unfused {
        return stages;
    }
    fuse_stream_norms(fuse_norm_prologues(plan, merge_projections(stages)))
}

/// The values that are read after the step that makes them: by the host, or by the MTP head's next step.
fn values_that_outlive_a_step(plan: &Plan) -> impl Iterator<Item = Value> {
    let draft_hidden = plan.mtp_head().map(|head| head.draft_hidden);
    plan.named_outputs().map(|(_, value)| value).chain(draft_hidden)
}

/// For each value, how many times it is among `reads` or is read after its step.
fn count_readers(plan: &Plan, reads: impl Iterator<Item = Value>) -> Vec<usize> {
    let mut readers = vec![0; plan.nodes().len()];
    for value in reads.chain(values_that_outlive_a_step(plan)) {
        readers[value.0] += 1;
    }
    readers
}

/// An op's inputs. Keys that are also the values are read once, so that their RoPE can be fused.
fn reads_of(op: &Op) -> Vec<Value> {
    match *op {
        Op::Attention { q, k, attention, .. } if attention.values_are_keys => vec![q, k],
        _ => op.inputs(),
    }
}

fn fuse_epilogues(plan: &Plan) -> Vec<Stage> {
    let readers = count_readers(plan, plan.nodes().iter().flat_map(|node| reads_of(&node.op)));
    let mut is_needed = vec![false; plan.nodes().len()];
    // The host writes every input, so even one that nothing reads needs a buffer.
    let inputs = plan.named_inputs().map(|(_, value)| value);
    for value in values_that_outlive_a_step(plan).chain(inputs).chain([plan.logits(false), plan.logits(true)]) {
        is_needed[value.0] = true;
    }

    let mut stages = Vec::new();
    for index in (0..plan.nodes().len()).rev() {
        if is_needed[index] {
            let stage = StageMatcher { plan, readers: &readers, out: Value(index) }.stage();
            for input in stage.inputs() {
                is_needed[input.0] = true;
            }
            stages.push(stage);
        }
    }
    stages.reverse();
    stages
}

/// Finds the largest stage that ends in `out`.
struct StageMatcher<'a> {
    plan: &'a Plan,
    readers: &'a [usize],
    out: Value,
}

/// A `Linear` or an `Experts` op.
struct Matmul {
    x: Value,
    route: Option<Value>,
    weights: Vec<WeightId>,
    bias: Option<Vector>,
}

impl StageMatcher<'_> {
    fn stage(&self) -> Stage {
        let epilogue = self.epilogue();
        // An op by itself always has a stage, so where none matches, the epilogue holds at least one op.
        self.stage_with_epilogue(&epilogue).unwrap_or(Stage::Elementwise(epilogue))
    }

    /// The op that makes `value`, if this stage may take it in. It may not if anything else reads that value.
    fn fusable_op(&self, value: Value) -> Option<&Op> {
        let is_private = self.readers[value.0] == 1 && !self.plan.options.unfused;
        (value == self.out || is_private).then(|| &self.plan.nodes()[value.0].op)
    }

    /// Peels as much of `(activation(norm(x)) · times + plus) · scale` off the stage's output as there is.
    fn epilogue(&self) -> Elementwise {
        let mut epilogue = Elementwise::copy(self.out, self.out);
        // Any other scaling is an activation, which more kernels can take in.
        if let Some(&Op::Activate { x, activation: Activation::Scale(factor) }) = self.fusable_op(epilogue.x)
            && let Some(Op::Add { .. }) = self.fusable_op(x)
        {
            epilogue.x = x;
            epilogue.scale = Some(factor);
        }
        if let Some(&Op::Add { a, b }) = self.fusable_op(epilogue.x) {
            // The older of the two is the residual.
            epilogue.x = a.max(b);
            epilogue.plus = Some(a.min(b));
        }
        if let Some(&Op::Mul { a, b }) = self.fusable_op(epilogue.x) {
            epilogue.x = a;
            epilogue.times = Some(b);
        }
        if let Some(&Op::Activate { x, activation }) = self.fusable_op(epilogue.x) {
            epilogue.x = x;
            epilogue.activation = Some(activation);
        }
        if let Some(Op::Norm { x, norm }) = self.fusable_op(epilogue.x) {
            epilogue.x = *x;
            epilogue.norm = Some(norm.clone());
        }
        epilogue
    }

    /// The op before the epilogue together with it, if that op's kernel can apply all of the epilogue's parts.
    fn stage_with_epilogue(&self, epilogue: &Elementwise) -> Option<Stage> {
        let &Elementwise { x: core, ref norm, activation, times, plus, scale, out } = epilogue;
        // Only the elementwise stage can scale a head or a whole row by one number.
        if scale.is_some() || times.is_some_and(|times| self.plan.shape(times) != self.plan.shape(out)) {
            return None;
        }
        let is_bare = core == out;
        match self.fusable_op(core)?.clone() {
            Op::Linear { .. } | Op::Experts { .. } => self.projection(epilogue).map(Stage::Projections),
            Op::Attention { q, k, v, attention, sinks, selection, .. } => {
                let fits = norm.is_none() && activation.is_none() && plus.is_none();
                let (q, k) = self.queries_and_keys(q, k, &attention);
                let (v, v_norm) =
                    if attention.values_are_keys { (k.x, None) } else { self.before_head_norm(v, attention.value_dim) };
                let selection = selection.and_then(|selection| Some((selection, self.plan.sparsity_of(selection)?)));
                fits.then_some(Stage::Attention(FusedAttention {
                    q,
                    k,
                    v,
                    v_norm,
                    attention,
                    sinks,
                    selection,
                    gate: times,
                    out,
                }))
            }
            Op::Delta { qkv, a, b, delta } => {
                let norm_is_of_heads = norm.as_ref().is_none_or(|norm| norm.weight.len() == delta.value_dim);
                let fits = norm_is_of_heads && activation.is_none() && plus.is_none();
                fits.then(|| Stage::Delta(FusedDelta { qkv, a, b, delta, norm: norm.clone(), gate: times, out }))
            }
            Op::Conv { x, conv } => {
                let fits = norm.is_none() && times.is_none() && plus.is_none();
                fits.then_some(Stage::Conv { x, conv, activation, out })
            }
            Op::Combine { x, route } => {
                let fits = norm.is_none() && activation.is_none() && times.is_none();
                fits.then_some(Stage::Combine { x, route, plus, out })
            }
            Op::ExpertBias { x, route, bias } => {
                let x = BiasedRows { x, bias: Some(bias) };
                is_bare.then_some(Stage::ExpertEpilogue(ExpertEpilogue { x, up: None, route: Some(route), out }))
            }
            Op::ClampedSwiglu { gate, up, swiglu } => {
                is_bare.then(|| Stage::ExpertEpilogue(self.clamped_swiglu(gate, up, swiglu)))
            }
            Op::Regroup { x, tail, regroup } => is_bare.then_some(Stage::Regroup { x, tail, regroup, out }),
            Op::HeadRoute => is_bare.then_some(Stage::HeadRoute { out }),
            Op::Slice { x, start } => is_bare.then_some(Stage::Slice { x, start, out }),
            Op::Spread { x, gates, scales } => {
                let fits = norm.is_none() && activation.is_none() && times.is_none();
                fits.then_some(Stage::Spread(FusedSpread { x, gates, scales, plus, out, normed: None }))
            }
            Op::Mix { x, gates, scales } => is_bare.then_some(Stage::Mix { x, gates, scales, out }),
            Op::StreamNorm { x, norm } => is_bare.then_some(Stage::StreamNorm { x, norm, out }),
            Op::StreamGate { a, b } => is_bare.then_some(Stage::StreamGate { a, b, out }),
            Op::SelectBlocks { q, k, indexer } => is_bare.then_some(Stage::SelectBlocks { q, k, indexer, out }),
            Op::NgramEmbed { .. } => is_bare.then_some(Stage::NgramEmbed { out }),
            Op::ImageFeatures { x, start } => is_bare.then_some(Stage::ImageFeatures { x, start, out }),
            Op::Input { .. } => is_bare.then_some(Stage::Input { out }),
            Op::Embed { table, index, scale } => is_bare.then_some(Stage::Embed { table, index, scale, out }),
            Op::Rope { x, rope } => is_bare.then_some(Stage::Rope { x, rope, out }),
            Op::Route { scores, route } => is_bare.then_some(Stage::Route { scores, route, out }),
            Op::Gather { x } => is_bare.then_some(Stage::Gather { x, out }),
            Op::MtpHidden { x } => is_bare.then_some(Stage::MtpHidden { x, out }),
            Op::Norm { .. } | Op::Activate { .. } | Op::Add { .. } | Op::Mul { .. } => None,
        }
    }

    /// A matmul with its epilogue. It can be multiplied only by a second matmul of the same input, as in SwiGLU.
    fn projection(&self, epilogue: &Elementwise) -> Option<FusedProjections> {
        let &Elementwise { activation, plus, out, .. } = epilogue;
        if epilogue.norm.is_some() {
            return None;
        }
        let Matmul { x, route, weights, bias } = self.matmul(epilogue.x)?;
        let mut up = None;
        if let Some(times) = epilogue.times {
            let second = self.matmul(times)?;
            if second.x != x || second.route != route || second.bias.is_some() {
                return None;
            }
            up = Some(second.weights);
        }
        let projections = vec![Projection { weights, bias, activation, up, plus, out }];
        Some(FusedProjections { x, norm: None, route, projections })
    }

    fn matmul(&self, value: Value) -> Option<Matmul> {
        match self.fusable_op(value)?.clone() {
            Op::Linear { x, weight, bias } => Some(Matmul { x, route: None, weights: vec![weight], bias }),
            Op::Experts { x, route, weights } => Some(Matmul { x, route: Some(route), weights, bias: None }),
            _ => None,
        }
    }

    /// Takes in the experts' biases that come before a clamped SwiGLU, as far as they have one route.
    fn clamped_swiglu(&self, gate: Value, up: Value, swiglu: ClampedSwiglu) -> ExpertEpilogue {
        let mut shared_route = None;
        let [x, up] = [gate, up].map(|value| match self.fusable_op(value) {
            Some(Op::ExpertBias { x, route, bias }) if *shared_route.get_or_insert(*route) == *route => {
                BiasedRows { x: *x, bias: Some(bias.clone()) }
            }
            _ => BiasedRows { x: value, bias: None },
        });
        ExpertEpilogue { x, up: Some((up, swiglu)), route: shared_route, out: self.out }
    }

    /// An attention kernel rotates the same number of pairs in both, so keys that differ keep a RoPE stage of their
    /// own.
    fn queries_and_keys(&self, q: Value, k: Value, attention: &Attention) -> (AttentionInput, AttentionInput) {
        let queries = self.attention_input(q, attention.head_dim);
        let keys = self.attention_input(k, attention.head_dim);
        if let (Some(query_rope), Some(key_rope)) = (&queries.rope, &keys.rope)
            && query_rope.frequencies.len() != key_rope.frequencies.len()
        {
            return (queries, AttentionInput { x: k, norm: None, rope: None });
        }
        (queries, keys)
    }

    /// Takes in the RoPE and the norm of each head that come before attention.
    fn attention_input(&self, x: Value, head_dim: usize) -> AttentionInput {
        let mut input = AttentionInput { x, norm: None, rope: None };
        if let Some(Op::Rope { x, rope }) = self.fusable_op(input.x)
            && rope.head_dim == head_dim
        {
            input.x = *x;
            input.rope = Some(rope.clone());
        }
        (input.x, input.norm) = self.before_head_norm(input.x, head_dim);
        input
    }

    /// If a norm of each head makes `value`, and can be taken in, that norm's input and the norm.
    fn before_head_norm(&self, value: Value, head_dim: usize) -> (Value, Option<Norm>) {
        match self.fusable_op(value) {
            Some(Op::Norm { x, norm }) if norm.weight.len() == head_dim => (*x, Some(norm.clone())),
            _ => (value, None),
        }
    }
}

/// Moves each projection into the first stage that has the same input, unless its residual is not ready by then.
fn merge_projections(stages: Vec<Stage>) -> Vec<Stage> {
    let mut merged: Vec<Stage> = Vec::new();
    let mut first_by_input = HashMap::new();
    for stage in stages {
        if let Stage::Projections(new) = &stage {
            let first_index = *first_by_input.entry((new.x, new.route)).or_insert(merged.len());
            if let Some(Stage::Projections(first)) = merged.get_mut(first_index)
                && new.projections[0].plus.is_none_or(|residual| residual < first.projections[0].out)
            {
                first.projections.extend_from_slice(&new.projections);
                continue;
            }
        }
        merged.push(stage);
    }
    merged
}

/// Makes the norm of a whole row the prologue of the projections after it, where nothing else reads its result.
fn fuse_norm_prologues(plan: &Plan, stages: Vec<Stage>) -> Vec<Stage> {
    let readers = count_readers(plan, stages.iter().flat_map(Stage::inputs));
    let mut fused: Vec<Stage> = Vec::new();
    for mut stage in stages {
        if let Stage::Projections(projections) = &mut stage
            && let Some(Stage::Elementwise(previous)) = fused.last()
            && let Elementwise { x, norm: Some(norm), activation: None, times: None, plus: None, out, .. } = previous
            && projections.x == *out
            && readers[out.0] == 1
            && norm.weight.len() == plan.shape(*out).width
        {
            projections.x = *x;
            projections.norm = Some(norm.clone());
            fused.pop();
        }
        fused.push(stage);
    }
    fused
}

/// Makes the norm of several streams a second result of the stage right before it, if that spreads them.
fn fuse_stream_norms(stages: Vec<Stage>) -> Vec<Stage> {
    let mut fused: Vec<Stage> = Vec::new();
    for stage in stages {
        if let Stage::StreamNorm { x, norm, out } = &stage
            && let Some(Stage::Spread(spread)) = fused.last_mut()
            && spread.out == *x
            && spread.scales.len() == norm.streams
            && spread.normed.is_none()
        {
            spread.normed = Some((norm.clone(), *out));
            continue;
        }
        fused.push(stage);
    }
    fused
}
