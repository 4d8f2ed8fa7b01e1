//! Rounds one group with eight scales at once, and keeps the best.

use super::{LANES, ROUNDER, clamp};
use crate::Codec;

/// The longest group.
pub const MAX_GROUP: usize = 128;

/// The cost of a group's errors `e`: the sum of `importance[k] · (e[k] + Σ feedback[k][j] · e[j])²`, with `j` below `k`.
#[derive(Clone, Copy)]
pub struct Metric<'a> {
    pub importance: &'a [f32],
    /// A square of the group's size, row by row; empty for none.
    pub feedback: &'a [f32],
}

impl Metric<'_> {
    /// How the errors before weight `k` bear on it.
    #[inline(always)]
    fn before(&self, k: usize) -> &[f32] {
        self.feedback.get(k * self.importance.len()..).and_then(|row| row.get(..k)).unwrap_or_default()
    }

    /// The scale at which the levels cost least, if they are not all zero.
    pub(super) fn best_scale(&self, weights: &[f32], levels: &[f32]) -> Option<f32> {
        let (mut along, mut norm) = (0.0, 0.0);
        for (k, importance) in self.importance.iter().enumerate() {
            let fed = |x: &[f32]| x[k] + self.before(k).iter().zip(x).map(|(f, x)| f * x).sum::<f32>();
            let level = fed(levels);
            along += importance * level * fed(weights);
            norm += importance * level * level;
        }
        Some(along / norm).filter(|scale| scale.is_finite())
    }
}

/// The multiples of its scale that a weight can be.
#[derive(Clone, Copy)]
pub enum Grid {
    /// The integers from `-below` to `above`.
    Whole {
        below: f32,
        above: f32,
    },
    /// ±0.5 and ±1.5.
    Halves,
    Signs,
    /// ±0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    Fp4,
}

impl Grid {
    /// `width` is for vbit.
    pub fn of(codec: Codec, width: u8) -> Self {
        let half = f32::from((1u16 << width) / 2);
        match codec {
            Codec::VbitRo => Self::Whole { below: half - 1.0, above: half },
            Codec::Q1t => Self::Whole { below: 1.0, above: 1.0 },
            Codec::Q2tp => Self::Halves,
            Codec::Q1 | Codec::Q1g => Self::Signs,
            Codec::Mxfp4 => Self::Fp4,
            _ => Self::Whole { below: 8.0, above: 7.0 },
        }
    }
}

/// The best rounding of a group so far.
pub struct Search {
    pub cost: f32,
    pub scale: f32,
    /// The scale as the file spells it.
    pub stored: u16,
    pub levels: [f32; MAX_GROUP],
    /// Each weight's level and error under each scale being tried.
    tried: [[f32; LANES]; MAX_GROUP],
    errors: [[f32; LANES]; MAX_GROUP],
}

impl Search {
    pub fn new() -> Self {
        let lanes = [[0.0; LANES]; MAX_GROUP];
        Self { cost: f32::NAN, scale: 0.0, stored: 0, levels: [0.0; MAX_GROUP], tried: lanes, errors: lanes }
    }

    pub fn restart(&mut self) {
        self.cost = f32::NAN;
    }

    /// Tries these scales, each given with its stored form.
    pub fn attempt(&mut self, grid: Grid, weights: &[f32], metric: Metric, candidates: [(f32, u16); LANES]) {
        let scales = candidates.map(|(scale, _)| scale);
        let round = |x: f32| (x + ROUNDER) - ROUNDER;
        let costs = match grid {
            Grid::Whole { below, above } => self.costs(weights, metric, scales, |x| round(clamp(x, -below, above))),
            Grid::Halves => self.costs(weights, metric, scales, |x| round(clamp(x - 0.5, -2.0, 1.0)) + 0.5),
            Grid::Signs => self.costs(weights, metric, scales, |x| 1f32.copysign(x)),
            Grid::Fp4 => self.costs(weights, metric, scales, |x| {
                let size = clamp(x.abs(), 0.0, 6.0);
                let step = if size < 2.0 { 0.5 } else { 1.0 } + if size < 4.0 { 0.0 } else { 1.0 };
                ((size + ROUNDER * step) - ROUNDER * step).copysign(x)
            }),
        };
        let lane = (1..LANES).fold(0, |best, lane| if costs[lane] < costs[best] { lane } else { best });
        if self.cost.is_nan() || costs[lane] < self.cost {
            (self.cost, (self.scale, self.stored)) = (costs[lane], candidates[lane]);
            self.levels.iter_mut().zip(&self.tried[..weights.len()]).for_each(|(level, tried)| *level = tried[lane]);
        }
    }

    /// Each weight is rounded after the errors before it have been fed into it.
    #[inline(always)]
    fn costs(
        &mut self,
        weights: &[f32],
        metric: Metric,
        scales: [f32; LANES],
        nearest: impl Fn(f32) -> f32,
    ) -> [f32; LANES] {
        use std::array::from_fn;
        let inverses = scales.map(|scale| if scale == 0.0 { 0.0 } else { scale.recip() });
        let mut costs = [0.0; LANES];
        let mut round = |aims: [f32; LANES], importance: f32| {
            let levels: [f32; LANES] = from_fn(|i| nearest(aims[i] * inverses[i]));
            let misses: [f32; LANES] = from_fn(|i| aims[i] - levels[i] * scales[i]);
            costs = from_fn(|i| costs[i] + importance * misses[i] * misses[i]);
            levels
        };
        let each = weights.iter().zip(metric.importance).zip(&mut self.tried);
        if metric.feedback.is_empty() {
            each.for_each(|((&weight, &importance), tried)| *tried = round([weight; LANES], importance));
        } else {
            for (k, ((&weight, &importance), tried)) in each.enumerate() {
                let before = metric.before(k).iter().zip(&self.errors);
                let aims = before.fold([weight; LANES], |aims, (f, errors)| from_fn(|i| aims[i] + f * errors[i]));
                *tried = round(aims, importance);
                self.errors[k] = from_fn(|i| weight - tried[i] * scales[i]);
            }
        }
        costs
    }
}
