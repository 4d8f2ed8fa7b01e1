//! Rounds one block with eight candidate scales at once, one in each lane, and keeps the best.

use super::lanes::{LANES, ROUNDING_BIAS, clamp, round};
use std::array::from_fn;

/// The weights of the longest block.
pub(super) const MAX_BLOCK_LEN: usize = 128;

/// The cost of a block's errors `e`: the sum over `k` of `importance[k] · (e[k] + Σ feedback[k][j] · e[j])²`, where `j`
/// goes over the weights before `k`. With feedback, this is GPTQ's objective.
#[derive(Clone, Copy)]
pub struct Metric<'a> {
    pub importance: &'a [f32],
    /// A square matrix with the block's length as its side, row by row. It is empty if there is no feedback.
    pub feedback: &'a [f32],
}

impl Metric<'_> {
    /// The factors by which the errors before weight `k` are fed into it.
    #[inline(always)]
    fn feedback_into(&self, k: usize) -> &[f32] {
        self.feedback.get(k * self.importance.len()..).and_then(|row| row.get(..k)).unwrap_or_default()
    }

    /// The scale at which these levels cost least, by least squares. There is none if they are all zero.
    pub(super) fn best_scale(&self, weights: &[f32], levels: &[f32]) -> Option<f32> {
        let mut correlation = 0.0;
        let mut norm = 0.0;
        for (k, importance) in self.importance.iter().enumerate() {
            let with_feedback = |values: &[f32]| {
                values[k] + self.feedback_into(k).iter().zip(values).map(|(factor, value)| factor * value).sum::<f32>()
            };
            let level = with_feedback(levels);
            correlation += importance * level * with_feedback(weights);
            norm += importance * level * level;
        }
        Some(correlation / norm).filter(|scale| scale.is_finite())
    }
}

/// The quantisation grid: the multiples of its scale that a weight can be. Unlike a [`Scheme`](crate::Scheme)'s levels,
/// these are not doubled to make them integers.
#[derive(Clone, Copy)]
pub(super) enum Grid {
    /// The integers from `-negative` to `positive`.
    Integers { negative: f32, positive: f32 },
    /// ±0.5 and ±1.5.
    HalfIntegers,
    /// ±1.
    Signs,
    /// ±0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    Fp4,
}

/// A scale that a block can have.
#[derive(Clone, Copy, Default)]
pub(super) struct Scale {
    pub value: f32,
    /// What the file holds for it: the bits of an f16, a rung or an exponent.
    pub stored: u16,
}

/// The search for one block's scale. It is reused from block to block.
pub(super) struct Search {
    /// The best scale so far, with its cost and each weight's level.
    pub scale: Scale,
    cost: Option<f32>,
    pub levels: [f32; MAX_BLOCK_LEN],
    /// Each weight's level and error under each of the scales that are being tried.
    lane_levels: [[f32; LANES]; MAX_BLOCK_LEN],
    lane_errors: [[f32; LANES]; MAX_BLOCK_LEN],
}

impl Search {
    pub fn new() -> Self {
        Self {
            scale: Scale::default(),
            cost: None,
            levels: [0.0; MAX_BLOCK_LEN],
            lane_levels: [[0.0; LANES]; MAX_BLOCK_LEN],
            lane_errors: [[0.0; LANES]; MAX_BLOCK_LEN],
        }
    }

    /// Forgets the last block's result.
    pub fn restart(&mut self) {
        self.cost = None;
    }

    /// Rounds the weights with each of these scales, and keeps the best if it beats all before it.
    pub fn try_scales(&mut self, grid: Grid, weights: &[f32], metric: Metric, candidates: [Scale; LANES]) {
        let scales = candidates.map(|candidate| candidate.value);
        let costs = match grid {
            Grid::Integers { negative, positive } => {
                self.round_lanes(weights, metric, scales, |x| round(clamp(x, -negative, positive)))
            }
            Grid::HalfIntegers => self.round_lanes(weights, metric, scales, |x| round(clamp(x - 0.5, -2.0, 1.0)) + 0.5),
            Grid::Signs => self.round_lanes(weights, metric, scales, |x| 1f32.copysign(x)),
            Grid::Fp4 => self.round_lanes(weights, metric, scales, nearest_fp4),
        };
        let best_lane = (1..LANES).fold(0, |best, lane| if costs[lane] < costs[best] { lane } else { best });
        if self.cost.is_none_or(|cost| cost.is_nan() || costs[best_lane] < cost) {
            self.cost = Some(costs[best_lane]);
            self.scale = candidates[best_lane];
            for (level, lanes) in self.levels.iter_mut().zip(&self.lane_levels[..weights.len()]) {
                *level = lanes[best_lane];
            }
        }
    }

    /// Fills `lane_levels`, and returns the cost of each scale. Each weight is rounded after the errors before it have
    /// been fed into it.
    #[inline(always)]
    fn round_lanes(
        &mut self,
        weights: &[f32],
        metric: Metric,
        scales: [f32; LANES],
        nearest_level: impl Fn(f32) -> f32,
    ) -> [f32; LANES] {
        let inverses = scales.map(|scale| if scale == 0.0 { 0.0 } else { scale.recip() });
        let mut costs = [0.0; LANES];
        let mut round_and_add_cost = |targets: [f32; LANES], importance: f32| {
            let levels: [f32; LANES] = from_fn(|lane| nearest_level(targets[lane] * inverses[lane]));
            let errors: [f32; LANES] = from_fn(|lane| targets[lane] - levels[lane] * scales[lane]);
            costs = from_fn(|lane| costs[lane] + importance * errors[lane] * errors[lane]);
            levels
        };
        let columns = weights.iter().zip(metric.importance).zip(&mut self.lane_levels);
        if metric.feedback.is_empty() {
            for ((&weight, &importance), levels) in columns {
                *levels = round_and_add_cost([weight; LANES], importance);
            }
        } else {
            for (k, ((&weight, &importance), levels)) in columns.enumerate() {
                let earlier = metric.feedback_into(k).iter().zip(&self.lane_errors);
                let targets = earlier.fold([weight; LANES], |targets, (factor, errors)| {
                    from_fn(|lane| targets[lane] + factor * errors[lane])
                });
                *levels = round_and_add_cost(targets, importance);
                self.lane_errors[k] = from_fn(|lane| weight - levels[lane] * scales[lane]);
            }
        }
        costs
    }
}

#[inline(always)]
fn nearest_fp4(x: f32) -> f32 {
    let magnitude = clamp(x.abs(), 0.0, 6.0);
    // The step is 0.5 up to 2, 1 up to 4, and 2 from there. As a sum of two choices it needs no branch.
    let step = if magnitude < 2.0 { 0.5 } else { 1.0 } + if magnitude < 4.0 { 0.0 } else { 1.0 };
    let bias = ROUNDING_BIAS * step;
    ((magnitude + bias) - bias).copysign(x)
}
