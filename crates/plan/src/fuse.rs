//! Fusion, shared by every fast back end.
//!
//! Going backwards from the logits, each needed value is peeled into a chain `activation(norm(x)) · times + plus`. If
//! the op that makes `x` has a kernel with that epilogue they become one stage; otherwise the chain is a stage of its
//! own. Projections that share an input are then stacked, and take in the norm before them.

use crate::stage::{Attend, Heads, Map, Projection, Recur, Stack, Stage};
use crate::{Error, Op, Plan, Result, Value, Vector, WeightId};

/// The plan's stages in running order.
pub fn fuse(plan: &Plan) -> Result<Vec<Stage>> {
    let mut readers = vec![0; plan.nodes().len()];
    plan.nodes().iter().flat_map(|node| node.op.inputs()).for_each(|input| readers[input.0] += 1);
    // The next step reads it.
    plan.draft_head().inspect(|head| readers[head.carried.0] += 1);
    let graph = Graph { plan, readers };

    let mut needed = vec![false; plan.nodes().len()];
    [false, true].into_iter().for_each(|drafting| needed[plan.logits(drafting).0] = true);
    let mut stages = Vec::new();
    for value in (0..needed.len()).rev() {
        if needed[value] {
            let stage = graph.stage(Value(value))?;
            stage.inputs().iter().for_each(|input| needed[input.0] = true);
            stages.push(stage);
        }
    }
    stages.reverse();
    Ok(take_in_norms(plan, stack(stages)))
}

struct Graph<'a> {
    plan: &'a Plan,
    readers: Vec<usize>,
}

/// A `Linear` or `Experts` op.
struct Product {
    x: Value,
    route: Option<Value>,
    weights: Vec<WeightId>,
    bias: Option<Vector>,
}

impl Graph<'_> {
    /// The op that makes `value`, if the stage that ends in `out` may swallow it: nothing else reads it.
    fn private(&self, value: Value, out: Value) -> Option<&Op> {
        (value == out || self.readers[value.0] == 1).then(|| &self.plan.nodes()[value.0].op)
    }

    fn chain(&self, out: Value) -> Map {
        let mut map = Map { x: out, norm: None, activation: None, times: None, plus: None, out };
        if let Some(&Op::Add { a, b }) = self.private(map.x, out) {
            (map.x, map.plus) = (a.max(b), Some(a.min(b)));
        }
        if let Some(&Op::Mul { a, b }) = self.private(map.x, out) {
            (map.x, map.times) = (a, Some(b));
        }
        if let Some(&Op::Activate { x, activation }) = self.private(map.x, out) {
            (map.x, map.activation) = (x, Some(activation));
        }
        if let Some(Op::Norm { x, norm }) = self.private(map.x, out) {
            (map.x, map.norm) = (*x, Some(norm.clone()));
        }
        map
    }

    fn stage(&self, out: Value) -> Result<Stage> {
        let chain = self.chain(out);
        match self.with_epilogue(&chain) {
            Some(stage) => Ok(stage),
            None if chain.x != out => Ok(Stage::Map(chain)),
            None => Err(Error("a rotation must feed one attention op and nothing else; use --device reference".into())),
        }
    }

    fn with_epilogue(&self, chain: &Map) -> Option<Stage> {
        let &Map { x: core, ref norm, activation, times, plus, out } = chain;
        if times.is_some_and(|times| self.plan.shape(times) != self.plan.shape(out)) {
            return None;
        }
        let parts = [norm.is_some(), activation.is_some(), times.is_some(), plus.is_some()];
        Some(match (self.private(core, out)?.clone(), parts) {
            (Op::Linear { .. } | Op::Experts { .. }, [false, ..]) => {
                let Product { x, route, weights, bias } = self.product(core, out)?;
                let twin = |up: &Product| (up.x, up.route) == (x, route) && up.bias.is_none();
                let up = match times {
                    Some(times) => Some(self.product(times, out).filter(twin)?.weights),
                    None => None,
                };
                let projections = vec![Projection { weights, bias, activation, up, plus, out }];
                Stage::Stack(Stack { x, norm: None, route, projections })
            }
            (Op::Attention { q, k, v, attention }, [false, false, _, false]) => {
                let [q, k] = [q, k].map(|x| self.heads(x, attention.head_dim, out));
                Stage::Attend(Attend { q, k, v, attention, gate: times, out })
            }
            (Op::Delta { qkv, a, b, delta }, [_, false, _, false])
                if norm.as_ref().is_none_or(|norm| norm.gain.len() == delta.value_dim) =>
            {
                Stage::Recur(Recur { qkv, a, b, delta, norm: norm.clone(), gate: times, out })
            }
            (Op::Conv { x, conv }, [false, _, false, false]) => Stage::Conv { x, conv, activation, out },
            (Op::Combine { x, route }, [false, false, false, _]) => Stage::Combine { x, route, plus, out },
            (Op::Embed { table, index, scale }, _) if core == out => Stage::Embed { table, index, scale, out },
            (Op::Route { scores, route }, _) if core == out => Stage::Route { scores, route, out },
            (Op::Gather { x }, _) if core == out => Stage::Gather { x, out },
            (Op::Recall { x }, _) if core == out => Stage::Recall { x, out },
            _ => return None,
        })
    }

    fn product(&self, value: Value, out: Value) -> Option<Product> {
        match self.private(value, out)?.clone() {
            Op::Linear { x, weight, bias } => Some(Product { x, route: None, weights: vec![weight], bias }),
            Op::Experts { x, route, weights } => Some(Product { x, route: Some(route), weights, bias: None }),
            _ => None,
        }
    }

    fn heads(&self, x: Value, head_dim: usize, out: Value) -> Heads {
        let mut heads = Heads { x, norm: None, rope: None };
        if let Some(Op::Rope { x, rope }) = self.private(heads.x, out)
            && rope.head_dim == head_dim
        {
            (heads.x, heads.rope) = (*x, Some(rope.clone()));
        }
        if let Some(Op::Norm { x, norm }) = self.private(heads.x, out)
            && norm.gain.len() == head_dim
        {
            (heads.x, heads.norm) = (*x, Some(norm.clone()));
        }
        heads
    }
}

/// Moves each projection into the first stack with its input, unless its residual is not ready by then.
fn stack(stages: Vec<Stage>) -> Vec<Stage> {
    let mut merged: Vec<Stage> = Vec::new();
    let mut firsts = std::collections::HashMap::new();
    for stage in stages {
        if let Stage::Stack(new) = &stage {
            let first = *firsts.entry((new.x, new.route)).or_insert(merged.len());
            if let Some(Stage::Stack(first)) = merged.get_mut(first)
                && new.projections[0].plus.is_none_or(|plus| plus < first.projections[0].out)
            {
                first.projections.extend_from_slice(&new.projections);
                continue;
            }
        }
        merged.push(stage);
    }
    merged
}

/// Makes a whole-row norm the prologue of the stack after it, where nothing else reads its result.
fn take_in_norms(plan: &Plan, stages: Vec<Stage>) -> Vec<Stage> {
    let mut readers = vec![0; plan.nodes().len()];
    stages.iter().flat_map(Stage::inputs).for_each(|input| readers[input.0] += 1);
    let mut fused: Vec<Stage> = Vec::new();
    for mut stage in stages {
        if let Stage::Stack(stack) = &mut stage
            && let Some(Stage::Map(Map { x, norm: Some(norm), activation: None, times: None, plus: None, out })) =
                fused.last()
            && (stack.x, readers[out.0], norm.gain.len()) == (*out, 1, plan.shape(*out).width)
        {
            (stack.x, stack.norm) = (*x, Some(norm.clone()));
            fused.pop();
        }
        fused.push(stage);
    }
    fused
}
