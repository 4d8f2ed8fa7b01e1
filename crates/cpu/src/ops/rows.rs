//! The light stages, which make each row of their output on its own.

use super::StageContext;
use crate::math::{activate, add_assign, clamped_swiglu, mul_assign, normalize, rotate_heads};
use crate::simd::{LANES, Simd, vectorized};
use crate::threads::{Scratch, task_range};
use lowbeam_plan::{
    Index, Regroup, Rope, Route, Span, Value, WeightId, fill_head_route,
    stage::{BiasedRows, Elementwise, ExpertEpilogue},
};

/// Fewer rows than this are not worth waking a thread for.
const TASK_ROWS: usize = 4;

impl<S: Simd> StageContext<'_, S> {
    /// Calls `fill(scratch, row, y)` for each row `y` of a value, in parallel.
    pub(super) fn fill_rows(&mut self, out: Value, fill: impl Fn(&mut Scratch, usize, &mut [f32]) + Sync) {
        let out = self.buffers.output(out);
        self.pool.run(out.rows.div_ceil(TASK_ROWS), |scratch, task| {
            for row in task_range(task, TASK_ROWS, out.rows) {
                // SAFETY: each row belongs to one task.
                fill(scratch, row, unsafe { out.slice_mut(row, 0, out.width) });
            }
        });
    }

    pub fn embed(&mut self, table: WeightId, index: Index, scale: f32, out: Value) {
        let Self { simd, weights, step, .. } = *self;
        self.fill_rows(out, |scratch, row, y| {
            let entry = match index {
                Index::Token => step.tokens[row] as usize,
                Index::Position => step.span_of(row).position_of(row),
            };
            weights.decode_row(simd, table, entry, &mut scratch.matmul, y);
            for y in y {
                *y *= scale;
            }
        });
    }

    /// `out` already has the rows of the stage's input, whose buffer it shares.
    pub fn image_features(&mut self, start: usize, out: Value) {
        let step = self.step;
        if step.spans.iter().any(Span::has_image_rows) {
            self.fill_rows(out, |_, row, y| {
                let span = step.span_of(row);
                span.images.apply_features(span.position_of(row), start, y);
            });
        }
    }

    pub fn elementwise(&mut self, stage: &Elementwise) {
        let Self { simd, buffers, .. } = *self;
        let x = buffers.input(stage.x);
        let times = stage.times.map(|value| buffers.input(value));
        let plus = stage.plus.map(|value| buffers.input(value));
        self.fill_rows(stage.out, |_, row, y| {
            vectorized!(simd, {
                normalize(simd, stage.norm.as_ref(), x.row(row), y);
                if stage.activation.is_some() {
                    for y in y.chunks_mut(LANES) {
                        simd.store_partial(y, activate(simd, stage.activation, simd.load_partial(y)));
                    }
                }
                if let Some(times) = times {
                    match y.len() / times.width {
                        1 => mul_assign(y, times.row(row)),
                        run_len => {
                            for (run, factor) in y.chunks_mut(run_len).zip(times.row(row)) {
                                for y in run {
                                    *y *= factor;
                                }
                            }
                        }
                    }
                }
                if let Some(plus) = plus {
                    add_assign(y, plus.row(row));
                }
                if let Some(scale) = stage.scale {
                    for y in y.iter_mut() {
                        *y *= scale;
                    }
                }
            })
        });
    }

    pub fn slice(&mut self, x: Value, start: usize, out: Value) {
        let x = self.buffers.input(x);
        self.fill_rows(out, |_, row, y| y.copy_from_slice(&x.row(row)[start..][..y.len()]));
    }

    pub fn regroup(&mut self, x: Value, tail: Option<Value>, regroup: Regroup, out: Value) {
        let buffers = self.buffers;
        let x = buffers.input(x).data;
        let tail = tail.map_or(&[][..], |tail| buffers.input(tail).data);
        self.fill_rows(out, |_, row, y| regroup.fill_row(x, tail, row, y));
    }

    pub fn head_route(&mut self, out: Value) {
        self.fill_rows(out, |_, _, y| fill_head_route(y));
    }

    pub fn expert_epilogue(&mut self, stage: &ExpertEpilogue) {
        let Self { simd, buffers, .. } = *self;
        let route = stage.route.map(|value| buffers.input(value));
        let load_biased = |rows: &BiasedRows, row: usize, y: &mut [f32]| {
            y.copy_from_slice(buffers.input(rows.x).row(row));
            if let Some((bias, route)) = rows.bias.as_ref().zip(route) {
                let top_k = route.width / 2;
                let expert = route.row(row / top_k)[row % top_k] as usize;
                add_assign(y, &bias[expert * y.len()..]);
            }
        };
        self.fill_rows(stage.out, |scratch, row, y| {
            load_biased(&stage.x, row, y);
            let Some((up_rows, swiglu)) = &stage.up else { return };
            let up = scratch.floats.take(y.len());
            load_biased(up_rows, row, up);
            vectorized!(simd, {
                for (y, up) in y.chunks_mut(LANES).zip(up.chunks(LANES)) {
                    simd.store_partial(y, clamped_swiglu(simd, *swiglu, simd.load_partial(y), simd.load_partial(up)));
                }
            })
        });
    }

    /// RoPE by itself. Models seldom need it, since attention takes in the RoPE of its queries and keys.
    pub fn rope(&mut self, x: Value, rope: &Rope, out: Value) {
        let x = self.buffers.input(x);
        let step = self.step;
        self.fill_rows(out, |_, row, y| {
            y.copy_from_slice(x.row(row));
            rotate_heads(rope, step.span_of(row).rope_position_of(row), y);
        });
    }

    /// The MoE router. A row of its output has the `top_k` experts' numbers, and then their weights.
    pub fn route(&mut self, scores: Value, route: &Route, out: Value) {
        let scores = self.buffers.input(scores);
        self.fill_rows(out, |_, row, y| route.choose(scores.row(row), y));
    }

    /// The weighted sum of each token's `top_k` rows of `x`, which the experts made, and then `+ plus`.
    pub fn combine(&mut self, x: Value, route: Value, plus: Option<Value>, out: Value) {
        let buffers = self.buffers;
        let x = buffers.input(x);
        let route = buffers.input(route);
        let plus = plus.map(|value| buffers.input(value));
        let top_k = route.width / 2;
        self.fill_rows(out, |_, row, y| {
            y.fill(0.0);
            for (choice, weight) in route.row(row)[top_k..].iter().enumerate() {
                for (y, x) in y.iter_mut().zip(x.row(row * top_k + choice)) {
                    *y += weight * x;
                }
            }
            if let Some(plus) = plus {
                add_assign(y, plus.row(row));
            }
        });
    }

    /// Fetches the hidden states of the step before, from which the MTP head starts.
    pub fn mtp_hidden(&mut self, x: Value, out: Value) {
        let Self { buffers, step, .. } = *self;
        self.fill_rows(out, |_, row, y| {
            let span = step.span_of(row);
            y.copy_from_slice(buffers.previous_row(x, span.mtp_hidden_row + row - span.rows.start));
        });
    }

    /// Keeps the rows whose logits are wanted.
    pub fn gather(&mut self, x: Value, out: Value) {
        let x = self.buffers.input(x);
        let step = self.step;
        self.fill_rows(out, |_, row, y| y.copy_from_slice(x.row(step.outputs[row] as usize)));
    }
}
