//! Finds the scale and the offset with which one block is rounded best.
//!
//! Sixteen candidates are tried side by side, each with its own error feedback, in loops that the compiler vectorises.
//! The first round spreads them around the block's extremes, and the second around a least-squares fit to the winner.

use super::GgmlType;
use lowbeam_codec::Metric;
use std::array::from_fn;

const MAX_BLOCK_LEN: usize = 32;
const CANDIDATES: usize = 16;
/// How far the candidates of the two rounds move the outermost levels, in steps between levels.
const SPREADS: [f32; 2] = [1.0, 0.3];
/// ggml's `kvalues_iq4nl`.
const IQ4_LEVELS: [f32; 16] =
    [-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0];

/// A number for each candidate.
type Lanes = [f32; CANDIDATES];

#[derive(Clone, Copy)]
pub enum Levels {
    Integers { lowest: f32, highest: f32 },
    Iq4,
}

/// The values that a block can hold, which are `scale · level + offset`.
#[derive(Clone, Copy, Default)]
pub struct Grid {
    pub scale: f32,
    pub offset: f32,
}

pub struct Rounded {
    pub grid: Grid,
    /// The level of each weight. A shorter block uses the first of them.
    pub levels: [f32; MAX_BLOCK_LEN],
    cost: f32,
}

impl Levels {
    /// The index of a level, counted from the lowest.
    pub fn code(self, level: f32) -> u8 {
        match self {
            Self::Integers { lowest, .. } => (level - lowest) as u8,
            Self::Iq4 => IQ4_LEVELS.partition_point(|&lower| lower < level) as u8,
        }
    }

    fn lowest(self) -> f32 {
        if let Self::Integers { lowest, .. } = self { lowest } else { IQ4_LEVELS[0] }
    }

    fn highest(self) -> f32 {
        if let Self::Integers { highest, .. } = self { highest } else { IQ4_LEVELS[15] }
    }

    /// The distance from the lowest level to the next.
    fn outer_step(self) -> f32 {
        if let Self::Integers { .. } = self { 1.0 } else { IQ4_LEVELS[1] - IQ4_LEVELS[0] }
    }

    #[inline(always)]
    fn nearest(self, values: Lanes) -> Lanes {
        let Self::Integers { lowest, highest } = self else {
            let mut levels = [IQ4_LEVELS[0]; CANDIDATES];
            for pair in IQ4_LEVELS.windows(2) {
                let middle = (pair[0] + pair[1]) / 2.0;
                levels = each_lane(|lane| if values[lane] > middle { pair[1] } else { levels[lane] });
            }
            return levels;
        };
        each_lane(|lane| {
            let raised = if values[lane] > lowest { values[lane] } else { lowest };
            nearest_integer(if raised < highest { raised } else { highest })
        })
    }
}

/// This is `from_fn`, which a build without link-time optimisation would not inline, and so not vectorise.
#[inline(always)]
fn each_lane(value_of: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; CANDIDATES];
    for (lane, value) in lanes.iter_mut().enumerate() {
        *value = value_of(lane);
    }
    lanes
}

/// Rounds a number under 2²² without a call to the maths library, by adding one so large that no fraction is left.
#[inline(always)]
pub fn nearest_integer(value: f32) -> f32 {
    const LARGE: f32 = 1.5 * (1 << 23) as f32;
    (value + LARGE) - LARGE
}

/// Rounds a block. `storable` gives the nearest grid that the file can hold. The metric's feedback may be empty.
pub fn round(kind: &GgmlType, weights: &[f32], metric: Metric, storable: impl Fn(Grid) -> Grid) -> Rounded {
    let try_around =
        |center: Grid, spread: f32| best_of(&candidates(kind, center, spread).map(&storable), kind, weights, &metric);
    let first = try_around(spanning_grid(kind, weights), SPREADS[0]);
    let second = try_around(refit(kind, weights, metric.importance, &first), SPREADS[1]);
    if second.cost < first.cost { second } else { first }
}

/// The grid that just reaches the block's extremes.
fn spanning_grid(kind: &GgmlType, weights: &[f32]) -> Grid {
    let least = weights.iter().copied().fold(f32::MAX, f32::min);
    let greatest = weights.iter().copied().fold(f32::MIN, f32::max);
    if !kind.has_offset {
        // The lowest level is the largest, so the largest weight gets it, whatever its sign.
        let extreme = if -least > greatest { least } else { greatest };
        return Grid { scale: extreme / kind.levels.lowest(), offset: 0.0 };
    }
    // A super-block's offsets cannot be positive.
    let offset = if kind.sub_scales.is_some() { least.min(0.0) } else { least };
    Grid { scale: (greatest - offset) / kind.levels.highest(), offset }
}

/// Grids near the center, which is one of them.
fn candidates(kind: &GgmlType, center: Grid, spread: f32) -> [Grid; CANDIDATES] {
    let levels = kind.levels;
    from_fn(|lane| {
        if !kind.has_offset {
            let shift = spread * levels.outer_step() * (lane as f32 / 8.0 - 1.0);
            return Grid { scale: center.scale * levels.lowest() / (levels.lowest() + shift), offset: 0.0 };
        }
        // Each end takes one of four places, most of them further in.
        let inwards = |place: usize| center.scale * spread * (place as f32 - 1.0) / 4.0;
        let low_shift = inwards(lane % 4);
        let high_shift = inwards(lane / 4);
        Grid { scale: center.scale - (low_shift + high_shift) / levels.highest(), offset: center.offset + low_shift }
    })
}

/// Rounds the block on each grid, and keeps the cheapest result.
fn best_of(grids: &[Grid; CANDIDATES], kind: &GgmlType, weights: &[f32], metric: &Metric) -> Rounded {
    let scales: Lanes = each_lane(|lane| grids[lane].scale);
    let offsets: Lanes = each_lane(|lane| grids[lane].offset);
    let inverses: Lanes = each_lane(|lane| if scales[lane] == 0.0 { 0.0 } else { 1.0 / scales[lane] });
    let mut levels = [[0.0; CANDIDATES]; MAX_BLOCK_LEN];
    let mut errors = [[0.0; CANDIDATES]; MAX_BLOCK_LEN];
    let mut costs = [0.0; CANDIDATES];
    for (index, (&weight, &importance)) in weights.iter().zip(metric.importance).enumerate() {
        let mut targets = [weight; CANDIDATES];
        if !metric.feedback.is_empty() {
            for (share, error) in metric.feedback[index * weights.len()..][..index].iter().zip(&errors) {
                targets = each_lane(|lane| targets[lane] + share * error[lane]);
            }
        }
        let nearest = kind.levels.nearest(each_lane(|lane| (targets[lane] - offsets[lane]) * inverses[lane]));
        let values: Lanes = each_lane(|lane| scales[lane] * nearest[lane] + offsets[lane]);
        let misses: Lanes = each_lane(|lane| targets[lane] - values[lane]);
        costs = each_lane(|lane| costs[lane] + importance * misses[lane] * misses[lane]);
        errors[index] = each_lane(|lane| weight - values[lane]);
        levels[index] = nearest;
    }
    // A scale beyond f16 costs NaN, whose sign must not make it the least.
    let best = (0..CANDIDATES).min_by(|&a, &b| f32::abs(costs[a]).total_cmp(&costs[b].abs())).unwrap_or(0);
    Rounded { grid: grids[best], levels: from_fn(|index| levels[index][best]), cost: costs[best] }
}

/// The grid on which these levels come nearest to the weights, by weighted least squares.
fn refit(kind: &GgmlType, weights: &[f32], importance: &[f32], rounded: &Rounded) -> Grid {
    let sum = |term: &dyn Fn(f32, f32) -> f32| -> f32 {
        let terms = weights.iter().zip(&rounded.levels).map(|(&weight, &level)| term(weight, level));
        terms.zip(importance).map(|(term, importance)| term * importance).sum()
    };
    let mut mean_weight = 0.0;
    let mut mean_level = 0.0;
    if kind.has_offset {
        let total: f32 = importance.iter().sum();
        mean_weight = sum(&|weight, _| weight) / total;
        mean_level = sum(&|_, level| level) / total;
    }
    let covariance = sum(&|weight, level| (weight - mean_weight) * (level - mean_level));
    let scale = covariance / sum(&|_, level| (level - mean_level) * (level - mean_level));
    let offset = mean_weight - scale * mean_level;
    // Levels that are all the same say nothing about the scale.
    let is_usable = scale.is_normal() && (scale > 0.0 || !kind.has_offset);
    if is_usable { Grid { scale, offset } } else { rounded.grid }
}
