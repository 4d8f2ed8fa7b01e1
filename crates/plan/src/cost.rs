//! The least work that a token takes. Benchmarks compare it with the hardware's limits, and drafting budgets by it.

use crate::{Node, Plan, Rows};
use lowbeam_codec::Matrix;

impl Plan {
    /// The bytes of weights that decoding one token reads. Each chosen expert counts at the experts' mean size.
    pub fn bytes_per_token(&self) -> usize {
        self.model_nodes().iter().map(|node| self.matmul_cost(node, Matrix::stored_bytes)).sum()
    }

    /// The bytes of weights that one step of the MTP head reads.
    pub fn draft_bytes(&self) -> usize {
        let head_nodes = &self.nodes[self.model_nodes().len()..];
        head_nodes.iter().map(|node| self.matmul_cost(node, Matrix::stored_bytes)).sum()
    }

    /// The multiply-adds with weights that prefill does for each token, less those done only for wanted logits.
    pub fn multiply_adds_per_token(&self) -> usize {
        let for_every_token = self.model_nodes().iter().filter(|node| node.shape.rows == Rows::Tokens);
        for_every_token.map(|node| self.matmul_cost(node, |matrix| matrix.rows() * matrix.cols())).sum()
    }

    /// The nodes up to the model's logits, without those of an MTP head.
    pub fn model_nodes(&self) -> &[Node] {
        &self.nodes[..=self.output().0]
    }

    /// The mean cost of a node's matrices, times the number of them that one token meets.
    fn matmul_cost(&self, node: &Node, matrix_cost: impl Fn(&Matrix) -> usize) -> usize {
        if !node.op.is_matmul() {
            return 0;
        }
        let weights = node.op.weights();
        let total: usize = weights.iter().map(|id| matrix_cost(&self.weights[id.0])).sum();
        total / weights.len() * node.shape.choices.unwrap_or(1)
    }
}
