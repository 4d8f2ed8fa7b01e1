//! Matmuls with a matrix for each head, as multi-head latent attention (MLA) has them.
//!
//! They run as the matmuls of experts do. A token's row is split into a routed row for each head, a constant route
//! sends each of those to its own matrix, and the results are joined again.

use crate::{Builder, Op, Plan, Result, Rows, Shape, Value, ensure};

/// How [`Op::Regroup`] makes each head: of the same head of `x` from `start` on, and then of that of `tail`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Regroup {
    /// The size of a head of `x`.
    pub x_dim: usize,
    pub start: usize,
    /// The size of a head of `tail`, which is 0 if there is none.
    pub tail_dim: usize,
}

impl Regroup {
    /// The size of a head of the result.
    pub fn head_dim(self) -> usize {
        self.x_dim - self.start + self.tail_dim
    }

    /// Fills one row of the result, from all rows of the inputs.
    pub fn fill_row(self, x: &[f32], tail: &[f32], row: usize, y: &mut [f32]) {
        let first_head = row * (y.len() / self.head_dim());
        for (head, y) in (first_head..).zip(y.chunks_mut(self.head_dim())) {
            let (front, back) = y.split_at_mut(self.x_dim - self.start);
            front.copy_from_slice(&x[head * self.x_dim..][self.start..self.x_dim]);
            back.copy_from_slice(&tail[head * self.tail_dim..][..self.tail_dim]);
        }
    }
}

/// Fills a row of [`Op::HeadRoute`]: every head's index, and then a weight of 1 for each.
pub fn fill_head_route(y: &mut [f32]) {
    let (indices, weights) = y.split_at_mut(y.len() / 2);
    for (head, index) in indices.iter_mut().enumerate() {
        *index = head as f32;
    }
    weights.fill(1.0);
}

impl Plan {
    /// The number of matrices among which a value chooses, if it is a route of either kind.
    pub fn expert_count(&self, route: Value) -> Option<usize> {
        match self.nodes[route.0].op {
            Op::Route { scores, .. } => Some(self.shape(scores).width),
            Op::HeadRoute => Some(self.shape(route).width / 2),
            _ => None,
        }
    }

    /// Whether a route is that of heads, and not a router's choice of experts.
    pub fn is_head_route(&self, route: Value) -> bool {
        matches!(self.nodes[route.0].op, Op::HeadRoute)
    }

    /// Whether an op is a matmul with a matrix for each head.
    pub fn is_matmul_by_head(&self, op: &Op) -> bool {
        matches!(*op, Op::Experts { route, .. } if self.is_head_route(route))
    }
}

impl Builder {
    /// The route with which [`experts`](Self::experts) multiplies each head by its own matrix.
    pub fn head_route(&mut self, heads: usize) -> Result<Value> {
        self.push(Op::HeadRoute, Shape { rows: Rows::Tokens, choices: None, width: 2 * heads })
    }

    /// Makes a routed row of each head of `x`, without that head's first `start` numbers.
    pub fn split_heads(&mut self, x: Value, heads: usize, start: usize) -> Result<Value> {
        let regroup = Regroup { x_dim: self.head_dim_of(x, heads)?, start, tail_dim: 0 };
        ensure!(start < regroup.x_dim, "heads of {} have no numbers from {start} on", regroup.x_dim);
        let shape = Shape { rows: Rows::Tokens, choices: Some(heads), width: regroup.head_dim() };
        self.push(Op::Regroup { x, tail: None, regroup }, shape)
    }

    /// Makes one row for each token, in which each head of `x` is followed by the same head of any `tail`.
    pub fn join_heads(&mut self, x: Value, tail: Option<Value>, heads: usize) -> Result<Value> {
        let tail_dim = tail.map_or(Ok(0), |tail| self.head_dim_of(tail, heads))?;
        let regroup = Regroup { x_dim: self.head_dim_of(x, heads)?, start: 0, tail_dim };
        let shape = Shape { rows: Rows::Tokens, choices: None, width: heads * regroup.head_dim() };
        self.push(Op::Regroup { x, tail, regroup }, shape)
    }

    /// The size of each head of a value, whose heads lie side by side or have a routed row each.
    fn head_dim_of(&self, x: Value, heads: usize) -> Result<usize> {
        let shape = self.shape(x);
        let fits = shape.choices.map_or(shape.width.is_multiple_of(heads), |choices| choices == heads);
        ensure!(fits && shape.rows == Rows::Tokens, "{shape:?} is not {heads} heads for every token");
        Ok(shape.row_count(1, 0) * shape.width / heads)
    }
}
