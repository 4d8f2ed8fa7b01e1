//! Several residual streams side by side in one row, as hyper-connections have them, and the builder's ops on those.

use crate::{Builder, Op, Result, Shape, Value, Vector, ensure};

/// An RMSNorm of each stream by itself. Unlike the heads of a [`Norm`](crate::Norm), each has its own weights.
#[derive(Clone, Debug, PartialEq)]
pub struct StreamNorm {
    pub streams: usize,
    /// The factor of each number of the whole row.
    pub weight: Vector,
    pub epsilon: f32,
}

/// The result of [`Op::StreamGate`] for two streams of `width` numbers, from their dot product.
pub fn stream_gate(dot: f32, width: usize) -> f32 {
    const LEAST_MAGNITUDE: f32 = 1e-6;
    let score = dot / (width as f32).sqrt();
    let root = if score == 0.0 { 0.0 } else { score.abs().max(LEAST_MAGNITUDE).sqrt() * score.signum() };
    crate::Activation::Sigmoid.apply(root)
}

impl Builder {
    /// Makes a stream of `x` for each of `scales`. Any `gates` have one number for each stream.
    pub fn spread(&mut self, x: Value, gates: Option<Value>, scales: Vector) -> Result<Value> {
        let shape = self.stream_shape(x, 1)?;
        let streams = scales.len();
        let gates_fit = gates.is_none_or(|gates| self.shape(gates) == Shape { width: streams, ..shape });
        ensure!(gates_fit, "{streams} streams need as many gates in each row");
        self.push(Op::Spread { x, gates, scales }, Shape { width: streams * shape.width, ..shape })
    }

    /// Sums the streams of `x`, of which there is one for each of `scales`. Any `gates` have the shape of `x`.
    pub fn mix(&mut self, x: Value, gates: Option<Value>, scales: Vector) -> Result<Value> {
        let shape = self.stream_shape(x, scales.len())?;
        ensure!(gates.is_none_or(|gates| self.shape(gates) == self.shape(x)), "the gates do not fit their streams");
        self.push(Op::Mix { x, gates, scales }, shape)
    }

    pub fn stream_norm(&mut self, x: Value, norm: StreamNorm) -> Result<Value> {
        self.stream_shape(x, norm.streams)?;
        let shape = self.shape(x);
        let len = norm.weight.len();
        ensure!(len == shape.width, "a norm of {len} weights does not fit streams of {} in all", shape.width);
        self.push(Op::StreamNorm { x, norm }, shape)
    }

    pub fn stream_gate(&mut self, a: Value, b: Value, streams: usize) -> Result<Value> {
        let shape = self.stream_shape(a, streams)?;
        ensure!(self.shape(a) == self.shape(b), "cannot compare {:?} with {:?}", self.shape(a), self.shape(b));
        self.push(Op::StreamGate { a, b }, Shape { width: streams, ..shape })
    }

    /// The shape of one of a value's streams.
    fn stream_shape(&self, x: Value, streams: usize) -> Result<Shape> {
        let shape = self.shape(x);
        ensure!(shape.choices.is_none(), "routed rows have no streams");
        ensure!(shape.width.is_multiple_of(streams), "rows of {} are not {streams} equal streams", shape.width);
        Ok(Shape { width: shape.width / streams, ..shape })
    }
}
