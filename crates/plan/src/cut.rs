//! A part of a plan as a plan of its own, so that any back end can compute any value from a stored one.

use crate::{Index, Node, Op, Plan, Result, Rows, Shape, Value, WeightId, ensure};
use lowbeam_codec::Matrix;

impl Plan {
    /// The values that alone carry all that later ops need: the embedding, and the residual after each block.
    pub fn joints(&self) -> Vec<Value> {
        let (mut earliest_read, mut joints) = (usize::MAX, Vec::new());
        for (at, node) in self.nodes.iter().enumerate().rev() {
            if earliest_read >= at && matches!(node.op, Op::Add { .. } | Op::Embed { .. }) {
                joints.push(Value(at));
            }
            earliest_read = node.op.inputs().iter().fold(earliest_read, |least, input| least.min(input.0));
        }
        joints.reverse();
        joints
    }

    /// The plan whose logits are `to`. With `from`, a token is the number of a row of that matrix, which stands for that
    /// joint. With an `expert`, every row goes to that one.
    pub fn cut(&self, from: Option<(Value, Matrix)>, to: Value, expert: Option<usize>) -> Result<Plan> {
        let op_at = |at: usize| match (&self.nodes[at].op, expert) {
            (Op::Experts { x, weights, .. }, Some(expert)) => Op::Linear { x: *x, weight: weights[expert], bias: None },
            (op, _) => op.clone(),
        };
        let start = from.as_ref().map_or(0, |(joint, _)| joint.0);
        let mut needed = vec![false; to.0 + 1];
        needed[to.0] = true;
        for at in (start + 1..=to.0).rev() {
            if needed[at] {
                op_at(at).inputs().iter().for_each(|input| needed[input.0] = true);
            }
        }
        ensure!(!needed[..start].contains(&true), "a plan can be cut only at a joint");

        let mut plan = Plan {
            nodes: Vec::new(),
            weights: Vec::new(),
            byte_cache: self.byte_cache,
            head: None,
            share: Default::default(),
        };
        let mut moved = vec![Value(0); to.0 + 1];
        for at in (start..=to.0).filter(|&at| needed[at]) {
            let mut op = op_at(at);
            op.inputs_mut().into_iter().for_each(|input| *input = moved[input.0]);
            if let Some((_, rows)) = from.as_ref().filter(|_| at == start) {
                ensure!(rows.cols() == self.nodes[at].shape.width, "the rows of a cut have the wrong width");
                plan.weights.push(rows.clone());
                op = Op::Embed { table: WeightId(0), index: Index::Token, scale: 1.0 };
            } else if let Op::Gather { x } = op {
                moved[at] = x;
                continue;
            } else {
                for id in op.weights_mut() {
                    plan.weights.push(self.weights[id.0].clone());
                    *id = WeightId(plan.weights.len() - 1);
                }
            }
            let Shape { choices, width, .. } = self.nodes[at].shape;
            let shape = Shape { rows: Rows::Tokens, choices: choices.filter(|_| expert.is_none()), width };
            plan.nodes.push(Node { op, shape });
            moved[at] = plan.output();
        }
        let shape = Shape { rows: Rows::Outputs, ..plan.shape(moved[to.0]) };
        ensure!(shape.choices.is_none(), "routed rows can be cut out only for one expert");
        plan.nodes.push(Node { op: Op::Gather { x: moved[to.0] }, shape });
        Ok(plan)
    }
}
