//! Builds a plan op by op and checks every shape, so that back ends need not.

use crate::{
    Activation, Attention, Conv, Delta, DraftHead, Error, Index, Node, Norm, Op, Plan, Result, Rope, Route, Rows,
    Shape, Value, Vector, WeightId, ensure,
};
use lowbeam_codec::Matrix;

#[derive(Default)]
pub struct Builder {
    nodes: Vec<Node>,
    weights: Vec<Matrix>,
}

impl Builder {
    /// Registers a matrix. An id may be used many times, as a tied embedding is.
    pub fn weight(&mut self, matrix: Matrix) -> WeightId {
        self.weights.push(matrix);
        WeightId(self.weights.len() - 1)
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.nodes[value.0].shape
    }

    pub fn embed(&mut self, table: WeightId, index: Index, scale: f32) -> Result<Value> {
        let shape = Shape { rows: Rows::Tokens, choices: None, width: self.weights[table.0].cols() };
        self.push(Op::Embed { table, index, scale }, shape)
    }

    pub fn norm(&mut self, x: Value, norm: Norm) -> Result<Value> {
        let (shape, run) = (self.shape(x), norm.gain.len());
        ensure!(shape.width.is_multiple_of(run), "a norm of {run} gains does not fit rows of {}", shape.width);
        ensure!(norm.bias.as_ref().is_none_or(|bias| bias.len() == run), "a norm's bias and gain differ in length");
        self.push(Op::Norm { x, norm }, shape)
    }

    pub fn linear(&mut self, x: Value, weight: WeightId, bias: Option<Vector>) -> Result<Value> {
        let width = self.product_width(x, weight)?;
        let name = self.weights[weight.0].name();
        ensure!(bias.as_ref().is_none_or(|bias| bias.len() == width), "the bias of {name} must have {width} values");
        self.push(Op::Linear { x, weight, bias }, Shape { width, ..self.shape(x) })
    }

    pub fn rope(&mut self, x: Value, rope: Rope) -> Result<Value> {
        let (shape, dim, turned) = (self.per_token(x)?, rope.head_dim, 2 * rope.frequencies.len());
        ensure!(shape.width.is_multiple_of(dim), "rows of {} are not whole heads of {dim}", shape.width);
        ensure!((2..=dim).contains(&turned), "cannot rotate {turned} values of a head of {dim}");
        self.push(Op::Rope { x, rope }, shape)
    }

    pub fn attention(&mut self, q: Value, k: Value, v: Value, attention: Attention) -> Result<Value> {
        let Attention { heads, kv_heads, head_dim, window, .. } = attention;
        ensure!(heads.is_multiple_of(kv_heads), "{heads} query heads cannot share {kv_heads} key/value heads");
        ensure!(window != Some(0), "a sliding window must hold at least one position");
        self.expect_width("the keys", k, kv_heads.saturating_mul(head_dim))?;
        self.expect_width("the values", v, kv_heads.saturating_mul(head_dim))?;
        let shape = self.expect_width("the queries", q, heads.saturating_mul(head_dim))?;
        self.push(Op::Attention { q, k, v, attention }, shape)
    }

    pub fn conv(&mut self, x: Value, conv: Conv) -> Result<Value> {
        let (shape, taps, count) = (self.per_token(x)?, conv.taps, conv.weights.len());
        let fits = taps > 0 && Some(count) == shape.width.checked_mul(taps);
        ensure!(fits, "{count} convolution weights are not {taps} taps for {} channels", shape.width);
        self.push(Op::Conv { x, conv }, shape)
    }

    pub fn delta(&mut self, qkv: Value, a: Value, b: Value, delta: Delta) -> Result<Value> {
        let Delta { key_heads, value_heads, key_dim, value_dim, .. } = delta;
        let shared = value_heads.is_multiple_of(key_heads) && key_dim > 0;
        ensure!(shared, "{value_heads} value heads cannot share {key_heads} key heads of {key_dim}");
        let complete = delta.decay.len() == value_heads && delta.dt_bias.len() == value_heads;
        ensure!(complete, "the delta rule needs a decay and a bias for each of {value_heads} heads");
        let (keys, width) = (key_heads.saturating_mul(key_dim), value_heads.saturating_mul(value_dim));
        self.expect_width("the delta rule's decays", a, value_heads)?;
        self.expect_width("the delta rule's strengths", b, value_heads)?;
        let shape = self.expect_width("the delta rule's inputs", qkv, keys.saturating_mul(2).saturating_add(width))?;
        self.push(Op::Delta { qkv, a, b, delta }, Shape { width, ..shape })
    }

    pub fn activate(&mut self, x: Value, activation: Activation) -> Result<Value> {
        self.push(Op::Activate { x, activation }, self.shape(x))
    }

    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        let (left, right) = (self.shape(a), self.shape(b));
        ensure!(left == right, "cannot add {left:?} and {right:?}");
        self.push(Op::Add { a, b }, left)
    }

    pub fn mul(&mut self, a: Value, b: Value) -> Result<Value> {
        let (left, right) = (self.shape(a), self.shape(b));
        ensure!(right == left || right == Shape { width: 1, ..left }, "cannot multiply {left:?} by {right:?}");
        self.push(Op::Mul { a, b }, left)
    }

    pub fn route(&mut self, scores: Value, route: Route) -> Result<Value> {
        let (shape, top_k) = (self.shape(scores), route.top_k);
        ensure!(shape.choices.is_none(), "routed rows cannot be routed again");
        ensure!((1..=shape.width).contains(&top_k), "cannot choose {top_k} of {} experts", shape.width);
        let complete = route.bias.as_ref().is_none_or(|bias| bias.len() == shape.width);
        ensure!(complete, "the router's bias must have {} values", shape.width);
        self.push(Op::Route { scores, route }, Shape { width: 2 * top_k, ..shape })
    }

    pub fn experts(&mut self, x: Value, route: Value, weights: Vec<WeightId>) -> Result<Value> {
        let (routed, count) = self.routing(route)?;
        let shape = self.shape(x);
        ensure!(weights.len() == count, "the router scores {count} experts, but there are {}", weights.len());
        let fits = shape.rows == routed.rows && shape.choices.is_none_or(|_| shape.choices == routed.choices);
        ensure!(fits, "the experts' input and their route have different rows");
        let width = self.product_width(x, weights[0])?;
        for &weight in &weights {
            let name = self.weights[weight.0].name();
            ensure!(self.product_width(x, weight)? == width, "{name} must have {width} rows, as the first expert has");
        }
        self.push(Op::Experts { x, route, weights }, Shape { width, ..routed })
    }

    pub fn combine(&mut self, x: Value, route: Value) -> Result<Value> {
        let ((routed, _), shape) = (self.routing(route)?, self.shape(x));
        ensure!((shape.rows, shape.choices) == (routed.rows, routed.choices), "only routed rows can be combined");
        self.push(Op::Combine { x, route }, Shape { choices: None, ..shape })
    }

    /// Keeps the rows whose logits are wanted. No op with state can follow.
    pub fn gather(&mut self, x: Value) -> Result<Value> {
        let shape = self.per_token(x)?;
        self.push(Op::Gather { x }, Shape { rows: Rows::Outputs, ..shape })
    }

    /// Begins a draft head, right after the model's logits.
    pub fn recall(&mut self, x: Value) -> Result<Value> {
        let shape = self.per_token(x)?;
        self.push(Op::Recall { x }, shape)
    }

    /// Ends a plan with a draft head at that head's logits. A further draft recalls `carried`.
    pub fn finish_with_head(self, logits: Value, carried: Value) -> Result<Plan> {
        let recall = |(at, node): (usize, &Node)| if let Op::Recall { x } = node.op { Some((at, x)) } else { None };
        let (at, recalled) =
            self.nodes.iter().enumerate().find_map(recall).ok_or(Error("nothing is recalled".into()))?;
        let head = DraftHead { after: Value(at - 1), recalled, carried };
        let fits =
            self.shape(head.after) == self.shape(logits) && self.shape(carried).width == self.shape(recalled).width;
        ensure!(fits, "a draft head must have the model's width and vocabulary");
        let plan = self.finish(logits)?;
        ensure!(plan.window().is_none(), "a draft head cannot go with a sliding window");
        Ok(Plan { head: Some(head), ..plan })
    }

    /// Ends the plan at `logits`, which must be the last value made and come after a [`gather`](Self::gather).
    pub fn finish(self, logits: Value) -> Result<Plan> {
        let shape = self.shape(logits);
        let last = logits.0 + 1 == self.nodes.len() && shape.rows == Rows::Outputs && shape.choices.is_none();
        ensure!(last, "a plan must end with its logits, on the gathered rows");
        Ok(Plan { nodes: self.nodes, weights: self.weights, byte_cache: false, head: None, share: Default::default() })
    }

    fn push(&mut self, op: Op, shape: Shape) -> Result<Value> {
        ensure!(shape.width > 0, "a layer has a width of 0");
        self.nodes.push(Node { op, shape });
        Ok(Value(self.nodes.len() - 1))
    }

    fn product_width(&self, x: Value, weight: WeightId) -> Result<usize> {
        let (matrix, width) = (&self.weights[weight.0], self.shape(x).width);
        ensure!(matrix.cols() == width, "{} has {} columns, but its input has {width}", matrix.name(), matrix.cols());
        Ok(matrix.rows())
    }

    fn per_token(&self, x: Value) -> Result<Shape> {
        let shape = self.shape(x);
        ensure!(shape.rows == Rows::Tokens && shape.choices.is_none(), "this op needs one row for every token");
        Ok(shape)
    }

    fn expect_width(&self, what: &str, x: Value, width: usize) -> Result<Shape> {
        let shape = self.per_token(x)?;
        ensure!(shape.width == width, "{what} have {} values a token, but the heads need {width}", shape.width);
        Ok(shape)
    }

    /// The rows that a route gives its experts, and the number of experts.
    fn routing(&self, route: Value) -> Result<(Shape, usize)> {
        let Node { op: Op::Route { scores, route }, shape } = &self.nodes[route.0] else {
            return Err(Error("experts need the result of a route".into()));
        };
        Ok((Shape { choices: Some(route.top_k), ..*shape }, self.shape(*scores).width))
    }
}
