//! A part of a plan as a plan of its own, so that any back end can compute any value from stored activations.
//! Calibration runs a model a block at a time this way.

use crate::{Node, Op, Plan, Result, Rows, Section, Shape, Value, Vector, ensure};

/// The name of the input of a plan that was [cut](Plan::cut) at a residual boundary.
pub const CUT_INPUT: &str = "hidden_states";

impl Plan {
    /// The values that alone carry all that later ops need: the finished embedding, and the residual stream after each
    /// attention or feed-forward block.
    pub fn residual_boundaries(&self) -> Vec<Value> {
        let embedding_end = self.nodes.iter().rposition(|node| node.section == Section::Embedding).unwrap_or(0);
        let mut boundaries = Vec::new();
        // This is the oldest value that any op after the present one reads.
        let mut oldest_read = usize::MAX;
        for (index, node) in self.nodes.iter().enumerate().skip(embedding_end).rev() {
            let is_residual = index == embedding_end || matches!(node.op, Op::Add { .. });
            if is_residual && oldest_read >= index {
                boundaries.push(Value(index));
            }
            for input in node.op.inputs() {
                oldest_read = oldest_read.min(input.0);
            }
        }
        boundaries.reverse();
        boundaries
    }

    /// Whether the embedding and every layer have a residual boundary. They have not if layers read more than the
    /// residual stream, as with per-layer embeddings or a shared KV cache.
    pub fn has_boundary_in_every_layer(&self) -> bool {
        let sections: Vec<Section> = self.residual_boundaries().into_iter().map(|value| self.section(value)).collect();
        let layers = (0..self.layer_count()).map(Section::Layer);
        layers.chain([Section::Embedding]).all(|section| sections.contains(&section))
    }

    /// The plan whose output is `to`, on every row that a step asks for.
    ///
    /// It starts at the token ids or, with `from`, takes that residual boundary as its input [`CUT_INPUT`]. With an
    /// `expert`, every row goes to that one, whatever the router says.
    pub fn cut(&self, from: Option<Value>, to: Value, expert: Option<usize>) -> Result<Plan> {
        let op_at = |index: usize| match expert {
            _ if from == Some(Value(index)) => Op::Input { name: CUT_INPUT.into() },
            Some(expert) => self.op_for_expert(Value(index), expert, None),
            None => self.nodes[index].op.clone(),
        };
        let start = from.map_or(0, |boundary| boundary.0);
        let mut is_needed = vec![false; to.0 + 1];
        is_needed[to.0] = true;
        for index in (start..=to.0).rev() {
            if is_needed[index] {
                for input in op_at(index).inputs() {
                    is_needed[input.0] = true;
                }
            }
        }
        ensure!(!is_needed[..start].contains(&true), "a plan can be cut only at a residual boundary");

        let mut part = Plan::empty();
        part.options.int8_kv_cache = self.options.int8_kv_cache;
        // This maps each needed value of the whole plan to its place in the part.
        let mut renumbered = vec![Value(0); to.0 + 1];
        for index in (start..=to.0).filter(|&index| is_needed[index]) {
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
