//! The stages that make each row on its own.

use super::{Context, Scratch};
use crate::math::{activate, normalize};
use crate::simd::{LANES, Simd, vectorized};
use lowbeam_plan::{Index, Rope, Route, Value, WeightId, stage::Elementwise};

/// Fewer rows than this are not worth waking a thread for.
const TASK_ROWS: usize = 4;

impl<S: Simd> Context<'_, S> {
    fn each_row(&mut self, out: Value, fill: impl Fn(&mut Scratch, usize, &mut [f32]) + Sync) {
        let out = self.values.output(out);
        self.pool.run(out.rows.div_ceil(TASK_ROWS), |scratch, task| {
            for row in task * TASK_ROWS..out.rows.min((task + 1) * TASK_ROWS) {
                // SAFETY: each row belongs to one task.
                fill(scratch, row, unsafe { out.part(row, 0, out.width) });
            }
        });
    }

    pub fn embed(&mut self, table: WeightId, index: Index, scale: f32, out: Value) {
        let Self { s, weights, step, .. } = *self;
        self.each_row(out, |scratch, row, y| {
            let entry = match index {
                Index::Token => step.tokens[row] as usize,
                Index::Position => step.span_of(row).position_of(row),
            };
            weights.decode_row(s, table, entry, &mut scratch.tile, y);
            y.iter_mut().for_each(|y| *y *= scale);
        });
    }

    pub fn map(&mut self, map: &Elementwise) {
        let Self { s, values, .. } = *self;
        let (x, times, plus) =
            (values.input(map.x), map.times.map(|v| values.input(v)), map.plus.map(|v| values.input(v)));
        self.each_row(map.out, |_, row, y| {
            vectorized!(s, {
                normalize(s, map.norm.as_ref(), x.row(row), y);
                if map.activation.is_some() {
                    for y in y.chunks_mut(LANES) {
                        s.write(y, activate(s, map.activation, s.read(y)));
                    }
                }
                match times.map(|times| times.row(row)).unwrap_or_default() {
                    [factor] => y.iter_mut().for_each(|y| *y *= factor),
                    factors => y.iter_mut().zip(factors).for_each(|(y, factor)| *y *= factor),
                }
                y.iter_mut().zip(plus.map(|plus| plus.row(row)).unwrap_or_default()).for_each(|(y, plus)| *y += plus);
            })
        });
    }

    /// RoPE by itself. Models seldom need it, since attention takes in the RoPE of its queries and keys.
    pub fn rope(&mut self, x: Value, rope: &Rope, out: Value) {
        let x = self.values.input(x);
        let step = self.step;
        let pairs = rope.frequencies.len();
        self.each_row(out, |_, row, y| {
            let position = step.span_of(row).position_of(row) as u32;
            y.copy_from_slice(x.row(row));
            for pair in 0..pairs {
                let (cos, sin) = rope.cos_sin(position, pair);
                for head in y.chunks_mut(rope.head_dim) {
                    let first = head[pair];
                    let second = head[pair + pairs];
                    head[pair] = first * cos - second * sin;
                    head[pair + pairs] = second * cos + first * sin;
                }
            }
        });
    }

    pub fn route(&mut self, scores: Value, route: &Route, out: Value) {
        let scores = self.values.input(scores);
        self.each_row(out, |_, row, y| route.choose(scores.row(row), y));
    }

    pub fn combine(&mut self, x: Value, route: Value, plus: Option<Value>, out: Value) {
        let values = self.values;
        let (x, route, plus) = (values.input(x), values.input(route), plus.map(|plus| values.input(plus)));
        let top_k = route.width / 2;
        self.each_row(out, |_, row, y| {
            y.fill(0.0);
            for (k, weight) in route.row(row)[top_k..].iter().enumerate() {
                y.iter_mut().zip(x.row(row * top_k + k)).for_each(|(y, x)| *y += weight * x);
            }
            y.iter_mut().zip(plus.map(|plus| plus.row(row)).unwrap_or_default()).for_each(|(y, plus)| *y += plus);
        });
    }

    pub fn recall(&mut self, x: Value, out: Value) {
        let Self { values, step, .. } = *self;
        self.each_row(out, |_, row, y| {
            let span = step.span_of(row);
            y.copy_from_slice(values.left(x, span.mtp_hidden_row + row - span.rows.start));
        });
    }

    pub fn gather(&mut self, x: Value, out: Value) {
        let (x, step) = (self.values.input(x), self.step);
        self.each_row(out, |_, row, y| y.copy_from_slice(x.row(step.outputs[row] as usize)));
    }
}
