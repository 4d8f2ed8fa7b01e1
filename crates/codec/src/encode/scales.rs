//! The scales that are worth trying for a group. Sizes here are logarithms, in octaves.

use super::{LANES, reaching_scale, search::Grid};
use crate::{float::widen, plane::ladder};
use half::f16;
use std::array::from_fn;

/// The size of a group of zeros.
const FLOOR: f32 = -60.0;

pub type Candidates = [(f32, u16); LANES];

/// Where a group's best scale tends to lie: from `below` under its `size` to `above` over it.
#[derive(Clone, Copy)]
pub struct Guess {
    size: f32,
    below: f32,
    above: f32,
}

impl Guess {
    /// With many levels the scale about reaches the largest weight, and with few it follows their RMS. When some weights
    /// matter more than others, it pays to look `wide`.
    pub fn new(grid: Grid, weights: &[f32], wide: bool) -> Self {
        let rms = || (weights.iter().map(|w| w * w).sum::<f32>() / weights.len() as f32).sqrt();
        let (scale, below, above) = match grid {
            Grid::Whole { above: 1.0, .. } => (1.2 * rms(), 0.4, 0.5),
            Grid::Whole { below, above } => (reaching_scale(weights, below, above), 1.2 / above, 0.12),
            Grid::Halves => (rms(), 0.3, 0.4),
            Grid::Signs => (0.8 * rms(), 0.3, 0.3),
            Grid::Fp4 => (reaching_scale(weights, 6.0, 6.0), 0.0, 0.0),
        };
        let stretch = if wide { 2.0 } else { 1.0 };
        Self { size: libm::log2f(scale).max(FLOOR), below: below * stretch, above: above * stretch }
    }

    pub fn is_below(self, other: Self) -> bool {
        self.size < other.size
    }

    /// Batch `batch` of `batches` that together cover the range evenly with f16 scales of this sign.
    pub fn halves(self, sign: f32, batch: usize, batches: usize) -> Candidates {
        let step = (self.below + self.above) / (LANES * batches - 1) as f32;
        let ratio = libm::exp2f(step);
        let mut next = sign * libm::exp2f(self.size - self.below + step * (LANES * batch) as f32);
        from_fn(|_| {
            let scale = next;
            next *= ratio;
            half(scale)
        })
    }

    /// The powers of two around it, as biased exponents.
    pub fn exponents(self) -> Candidates {
        from_fn(|i| {
            let exponent = (self.size + 127.0) as u16 + 3 - i as u16;
            (f32::from_bits(u32::from(exponent) << 23), exponent)
        })
    }
}

/// The nearest finite f16, and its bits.
pub fn half(scale: f32) -> (f32, u16) {
    let half = f16::from_f32(scale.clamp(-f16::MAX.to_f32_const(), f16::MAX.to_f32_const()));
    (widen(half), half.to_bits())
}

/// The 32 scales of a row of q4tp or q2tp.
pub struct Ladder {
    pub lo: f16,
    pub step: f16,
    /// The rung whose scale is `exp2(lo)`. In q2tp, the one under it is zero.
    first: usize,
    scales: [f32; 32],
}

impl Ladder {
    /// Spans the guesses for a row's groups, with some room.
    pub fn new(guesses: &[Guess], zero_rung: bool) -> Self {
        // Groups this many octaves below the mean add no error to speak of, and must not stretch the ladder.
        const DEPTH: f32 = 4.0;
        let live = || guesses.iter().map(|guess| guess.size).filter(|&size| size > FLOOR);
        let highest = live().fold(FLOOR, f32::max);
        let mean = live().sum::<f32>() / live().count().max(1) as f32;
        let lowest = live().fold(highest, f32::min).max(mean.min(highest) - DEPTH).max(highest - 4.0 * DEPTH);
        let first = usize::from(zero_rung);
        let lo = f16::from_f32(lowest - guesses[0].below / 2.0);
        let step = f16::from_f32((highest + guesses[0].above / 2.0 - widen(lo)) / (31 - first) as f32);
        let rungs = ladder(lo, step);
        Self { lo, step, first, scales: from_fn(|rung| rung.checked_sub(first).map_or(0.0, |k| rungs[k])) }
    }

    /// Batch `batch` of `batches` of rungs that together cover a guess's range.
    pub fn rungs(&self, guess: Guess, batch: usize, batches: usize) -> Candidates {
        let place = |size: f32| ((size - widen(self.lo)) / widen(self.step) + self.first as f32).clamp(0.0, 31.0);
        let (low, high) = (place(guess.size - guess.below), place(guess.size + guess.above));
        let gaps = (LANES * batches - 1) as f32;
        let stride = ((high - low) / gaps).max(1.0);
        let start = ((low + high - stride * gaps) / 2.0).min(31.0 - stride * gaps).max(0.0);
        from_fn(|i| {
            let rung = ((start + stride * (LANES * batch + i) as f32 + 0.5) as usize).min(31);
            (self.scales[rung], rung as u16)
        })
    }
}
