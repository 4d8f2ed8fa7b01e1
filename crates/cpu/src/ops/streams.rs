//! The stages on several residual streams, which lie side by side in a row.

use super::StageContext;
use crate::math::{add_assign, scale_into, sum_of_squares};
use crate::simd::{Floats, LANES, Simd, vectorized};
use lowbeam_plan::{StreamNorm, Value, stage::FusedSpread, stream_gate};

impl<S: Simd> StageContext<'_, S> {
    pub fn spread(&mut self, stage: &FusedSpread) {
        let Self { simd, buffers, .. } = *self;
        let x = buffers.input(stage.x);
        let gates = stage.gates.map(|value| buffers.input(value));
        let plus = stage.plus.map(|value| buffers.input(value));
        let normed = stage.normed.as_ref().map(|(norm, value)| (norm, buffers.output(*value)));
        self.fill_rows(stage.out, |_, row, y| {
            vectorized!(simd, {
                for (stream, y) in y.chunks_mut(x.width).enumerate() {
                    let gate = gates.map_or(1.0, |gates| gates.row(row)[stream]);
                    scale_into(x.row(row), stage.scales[stream] * gate, y);
                }
                if let Some(plus) = plus {
                    add_assign(y, plus.row(row));
                }
                if let Some((norm, normed)) = &normed {
                    // SAFETY: each row belongs to one task.
                    normalize_streams(simd, norm, y, unsafe { normed.slice_mut(row, 0, normed.width) });
                }
            })
        });
    }

    pub fn mix(&mut self, x: Value, gates: Option<Value>, scales: &[f32], out: Value) {
        let Self { simd, buffers, .. } = *self;
        let x = buffers.input(x);
        let gates = gates.map(|value| buffers.input(value));
        self.fill_rows(out, |_, row, y| {
            vectorized!(simd, {
                let width = y.len();
                y.fill(0.0);
                for (stream, scale) in scales.iter().enumerate() {
                    let terms = y.iter_mut().zip(x.head(row, stream, width));
                    if let Some(gates) = gates {
                        for ((y, x), gate) in terms.zip(gates.head(row, stream, width)) {
                            *y += x * scale * gate;
                        }
                    } else {
                        for (y, x) in terms {
                            *y += x * scale;
                        }
                    }
                }
            })
        });
    }

    pub fn stream_norm(&mut self, x: Value, norm: &StreamNorm, out: Value) {
        let simd = self.simd;
        let x = self.buffers.input(x);
        self.fill_rows(out, |_, row, y| vectorized!(simd, { normalize_streams(simd, norm, x.row(row), y) }));
    }

    pub fn stream_gate(&mut self, a: Value, b: Value, out: Value) {
        let Self { simd, buffers, .. } = *self;
        let a = buffers.input(a);
        let b = buffers.input(b);
        self.fill_rows(out, |_, row, y| {
            vectorized!(simd, {
                let width = a.width / y.len();
                for (stream, y) in y.iter_mut().enumerate() {
                    let mut dot = simd.splat(0.0);
                    for (a, b) in a.head(row, stream, width).chunks(LANES).zip(b.head(row, stream, width).chunks(LANES))
                    {
                        dot = simd.load_partial(a).mul_add(simd.load_partial(b), dot);
                    }
                    *y = stream_gate(dot.reduce_sum(), width);
                }
            })
        });
    }
}

#[inline(always)]
fn normalize_streams<S: Simd>(simd: S, norm: &StreamNorm, x: &[f32], y: &mut [f32]) {
    let width = x.len() / norm.streams;
    for ((x, weight), y) in x.chunks(width).zip(norm.weight.chunks(width)).zip(y.chunks_mut(width)) {
        let inverse_rms = 1.0 / (sum_of_squares(simd, x) / width as f32 + norm.epsilon).sqrt();
        for ((y, x), weight) in y.iter_mut().zip(x).zip(weight) {
            *y = x * inverse_rms * weight;
        }
    }
}
