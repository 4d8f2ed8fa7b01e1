//! A part of a plan as a plan of its own, so that any back end can compute any value from stored activations.
//! Calibration runs a model a block at a time this way.
//!
//! Beside the residual stream, a layer may read *side inputs*: per-layer embeddings, and the keys and values of an
//! earlier layer whose KV cache it shares. A part makes the former from its tokens, and takes the latter as inputs.

use crate::{Node, Op, Plan, Result, Rows, Section, Shape, Value, Vector, ensure};
use std::collections::BTreeMap;

/// The name of the input of a plan that was [cut](Plan::cut) at a residual boundary.
pub const CUT_INPUT: &str = "hidden_states";

/// The name of the input by which a [cut](Plan::cut_with_known) plan takes a value that is known already.
pub fn known_input_name(value: Value) -> String {
    format!("value_{}", value.0)
}

impl Plan {
    /// The values that alone carry all that later ops need, but for side inputs: the finished embedding, and the
    /// residual stream after each attention or feed-forward block.
    pub fn residual_boundaries(&self) -> Vec<Value> {
        let embedding_end = self.embedding_end();
        let mut boundaries = Vec::new();
        // This is the oldest value that any op after the present one reads.
        let mut oldest_read = usize::MAX;
        for (index, node) in self.nodes.iter().enumerate().skip(embedding_end).rev() {
            let is_residual = index == embedding_end || matches!(node.op, Op::Add { .. });
            if is_residual && oldest_read >= index {
                boundaries.push(Value(index));
            }
            for input in self.main_inputs(node) {
                oldest_read = oldest_read.min(input.0);
            }
        }
        boundaries.reverse();
        boundaries
    }

    /// The index of the finished embedding. Per-layer embeddings are made from it, and so come after it.
    fn embedding_end(&self) -> usize {
        let is_embedding = |value: &Value| self.section(*value) == Section::Embedding;
        let later_nodes = self.nodes.iter().filter(|node| node.section != Section::Embedding);
        let last_read = later_nodes.flat_map(|node| self.main_inputs(node)).filter(is_embedding).max();
        last_read.or((0..self.nodes.len()).map(Value).rfind(is_embedding)).map_or(0, |value| value.0)
    }

    /// Whether any layer reads more than the residual stream.
    pub fn has_side_inputs(&self) -> bool {
        self.nodes.iter().any(|node| !self.side_inputs(node).is_empty())
    }

    /// The keys and values that later layers read, each with the name of the input by which a cut plan takes it.
    pub fn shared_keys_and_values(&self) -> BTreeMap<Value, String> {
        let side_inputs = self.nodes.iter().flat_map(|node| self.side_inputs(node));
        let shared = side_inputs.filter(|&value| self.section(value) != Section::Embedding);
        shared.map(|value| (value, known_input_name(value))).collect()
    }

    fn side_inputs(&self, node: &Node) -> Vec<Value> {
        let mut inputs = match node.op {
            Op::Attention { k, v, .. } => vec![k, v],
            Op::Slice { x, .. } => vec![x],
            _ => Vec::new(),
        };
        inputs.retain(|&input| self.section(input) != node.section);
        inputs
    }

    fn main_inputs(&self, node: &Node) -> impl Iterator<Item = Value> {
        let side_inputs = self.side_inputs(node);
        node.op.inputs().into_iter().filter(move |input| !side_inputs.contains(input))
    }

    /// The plan whose output is `to`, on every row that a step asks for.
    ///
    /// It starts at the token ids or, with `from`, takes that residual boundary as its input [`CUT_INPUT`]. With an
    /// `expert`, every row goes to that one, whatever the router says.
    pub fn cut(&self, from: Option<Value>, to: Value, expert: Option<usize>) -> Result<Plan> {
        self.cut_with_known(from, &[], to, expert)
    }

    /// Like [`cut`](Self::cut), but the `known` values, which have a row for each token, are inputs too. The ops that
    /// only they needed are left out.
    pub fn cut_with_known(
        &self,
        from: Option<Value>,
        known: &[Value],
        to: Value,
        expert: Option<usize>,
    ) -> Result<Plan> {
        let start = from.map_or(0, |boundary| boundary.0);
        let mut input_names = self.shared_keys_and_values();
        input_names.retain(|value, _| value.0 < start);
        input_names.extend(known.iter().map(|&value| (value, known_input_name(value))));
        input_names.extend(from.map(|boundary| (boundary, CUT_INPUT.into())));
        let op_at = |index: usize| match expert {
            _ if input_names.contains_key(&Value(index)) => {
                Op::Input { name: input_names[&Value(index)].as_str().into() }
            }
            Some(expert) => self.op_for_expert(Value(index), expert, None),
            None => self.nodes[index].op.clone(),
        };
        let mut is_needed = vec![false; to.0 + 1];
        is_needed[to.0] = true;
        for index in (0..=to.0).rev() {
            if is_needed[index] {
                let side_inputs = self.side_inputs(&self.nodes[index]);
                for input in op_at(index).inputs() {
                    let crosses_cut = input.0 < start && start < index;
                    ensure!(
                        !crosses_cut || side_inputs.contains(&input),
                        "a plan can be cut only at a residual boundary"
                    );
                    is_needed[input.0] = true;
                }
            }
        }

        let mut part = Plan::empty();
        part.options.int8_kv_cache = self.options.int8_kv_cache;
        // This maps each needed value of the whole plan to its place in the part.
        let mut renumbered = vec![Value(0); to.0 + 1];
        for index in (0..=to.0).filter(|&index| is_needed[index]) {
            let mut op = op_at(index);
            for input in op.inputs_mut() {
                *input = renumbered[input.0];
            }
            // The part keeps every row, and gathers only at its end.
            if let Op::Gather { x } = op {
                renumbered[index] = x;
                continue;
            }
            for id in op.weights_mut() {
                *id = part.add_weight(self.weights[id.0].clone(), self.weight_infos[id.0].clone());
            }
            let Node { shape, section, .. } = self.nodes[index];
            let choices = if expert.is_some() { None } else { shape.choices };
            part.nodes.push(Node { op, shape: Shape { rows: Rows::Tokens, choices, width: shape.width }, section });
            renumbered[index] = part.output();
        }

        let x = renumbered[to.0];
        let shape = Shape { rows: Rows::Outputs, ..part.shape(x) };
        ensure!(shape.choices.is_none(), "routed rows can be cut out only for one expert");
        part.nodes.push(Node { op: Op::Gather { x }, shape, section: self.section(to) });
        Ok(part)
    }

    /// The op that makes a value if every row goes to one expert. `bias` is that expert's, if a later op adds one.
    fn op_for_expert(&self, value: Value, expert: usize, bias: Option<Vector>) -> Op {
        let Node { op, shape, .. } = &self.nodes[value.0];
        match op {
            Op::Experts { x, weights, .. } => Op::Linear { x: *x, weight: weights[expert], bias },
            Op::ExpertBias { x, bias, .. } => {
                self.op_for_expert(*x, expert, Some(bias[expert * shape.width..][..shape.width].into()))
            }
            _ => op.clone(),
        }
    }
}
