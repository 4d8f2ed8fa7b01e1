//! The scales that are worth trying for a block. Ranges are in octaves: base-2 logarithms of scales.

use super::{
    lanes::{LANES, scale_without_clipping},
    search::{Grid, Scale},
};
use crate::{
    Codec,
    float::widen,
    row::{RUNGS, ladder_scales},
};
use half::f16;
use std::array::from_fn;

/// The least logarithm of an estimate, which a block of zeros gets.
const MIN_LOG_SCALE: f32 = -60.0;
const TOP_RUNG: usize = RUNGS - 1;

/// How far from its estimate a block's scale is looked for.
#[derive(Clone, Copy)]
pub(super) enum Breadth {
    Narrow,
    /// This is twice as far, which pays when some weights matter more than others.
    Wide,
}

/// One of `count` sets of [`LANES`] candidates that together cover a range evenly.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    index: usize,
    count: usize,
}

impl Batch {
    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| Self { index, count })
    }

    /// The position of its first candidate among those of all batches.
    fn first_position(self) -> usize {
        LANES * self.index
    }

    /// The number of gaps between the candidates of all batches.
    fn gaps(self) -> f32 {
        (LANES * self.count - 1) as f32
    }
}

/// Where a block's best scale tends to lie: from `below` octaves under an estimate to `above` octaves over it.
#[derive(Clone, Copy)]
pub(super) struct ScaleRange {
    pub log_estimate: f32,
    below: f32,
    above: f32,
}

impl ScaleRange {
    /// With many levels the best scale about reaches the largest weight, and with few it follows the weights' RMS.
    pub fn new(grid: Grid, weights: &[f32], breadth: Breadth) -> Self {
        let stretch = match breadth {
            Breadth::Narrow => 1.0,
            Breadth::Wide => 2.0,
        };
        let around = |estimate: f32, below: f32, above: f32| Self {
            log_estimate: libm::log2f(estimate).max(MIN_LOG_SCALE),
            below: below * stretch,
            above: above * stretch,
        };
        let rms = || (weights.iter().map(|weight| weight * weight).sum::<f32>() / weights.len() as f32).sqrt();
        match grid {
            // This is the ternary grid.
            Grid::Integers { positive: 1.0, .. } => around(1.2 * rms(), 0.4, 0.5),
            Grid::Integers { negative, positive } => {
                around(scale_without_clipping(weights, negative, positive), 1.2 / positive, 0.12)
            }
            Grid::HalfIntegers => around(rms(), 0.3, 0.4),
            Grid::Signs => around(0.8 * rms(), 0.3, 0.3),
            Grid::Fp4 => around(scale_without_clipping(weights, 6.0, 6.0), 0.0, 0.0),
        }
    }

    /// A batch of f16 scales in the range, times a `sign` of 1 or −1.
    pub fn f16_candidates(self, sign: f32, batch: Batch) -> [Scale; LANES] {
        let log_step = (self.below + self.above) / batch.gaps();
        let ratio = libm::exp2f(log_step);
        let mut next = sign * libm::exp2f(self.log_estimate - self.below + log_step * batch.first_position() as f32);
        from_fn(|_| {
            let scale = next;
            next *= ratio;
            nearest_f16(scale)
        })
    }

    /// The powers of two around the estimate, from the largest. They are stored as biased exponents.
    pub fn power_of_two_candidates(self) -> [Scale; LANES] {
        const EXPONENT_BIAS: f32 = 127.0;
        const OCTAVES_ABOVE: u16 = 3;
        from_fn(|lane| {
            let exponent = (self.log_estimate + EXPONENT_BIAS) as u16 + OCTAVES_ABOVE - lane as u16;
            Scale { value: f32::from_bits(u32::from(exponent) << 23), stored: exponent }
        })
    }
}

/// The nearest finite f16.
pub(super) fn nearest_f16(scale: f32) -> Scale {
    let half = f16::from_f32(scale.clamp(-f16::MAX.to_f32_const(), f16::MAX.to_f32_const()));
    Scale { value: widen(half), stored: half.to_bits() }
}

/// The scales of a row of q4tp or q2tp.
pub(super) struct Ladder {
    /// The logarithms of its least scale other than zero, and of the ratio of neighbours.
    pub log_start: f16,
    pub log_step: f16,
    /// The rung of that least scale. It is 1 in q2tp, where rung 0 is a scale of zero.
    start_rung: usize,
    scales: [f32; RUNGS],
}

impl Ladder {
    /// Spans the estimates for a row's blocks, with some room at both ends.
    pub fn new(codec: Codec, ranges: &[ScaleRange]) -> Self {
        // Blocks this many octaves below the mean add no error to speak of, and must not stretch the ladder.
        const MAX_BELOW_MEAN: f32 = 4.0;
        const MAX_SPAN: f32 = 16.0;
        let nonzero = || ranges.iter().map(|range| range.log_estimate).filter(|&log| log > MIN_LOG_SCALE);
        let highest = nonzero().fold(MIN_LOG_SCALE, f32::max);
        let mean = nonzero().sum::<f32>() / nonzero().count().max(1) as f32;
        let lowest = nonzero().fold(highest, f32::min).max(mean.min(highest) - MAX_BELOW_MEAN).max(highest - MAX_SPAN);

        // All ranges of a row reach equally far from their estimates.
        let ScaleRange { below, above, .. } = ranges[0];
        let start_rung = if codec == Codec::Q2tp { 1 } else { 0 };
        let log_start = f16::from_f32(lowest - below / 2.0);
        let log_step = f16::from_f32((highest + above / 2.0 - widen(log_start)) / (TOP_RUNG - start_rung) as f32);
        let mut scales = [0.0; RUNGS];
        scales[start_rung..].copy_from_slice(&ladder_scales(log_start, log_step)[..RUNGS - start_rung]);
        Self { log_start, log_step, start_rung, scales }
    }

    /// A batch of rungs. All batches together cover the range, or more where it has fewer rungs than they.
    pub fn candidates(&self, range: ScaleRange, batch: Batch) -> [Scale; LANES] {
        let top = TOP_RUNG as f32;
        let fractional_rung = |log_scale: f32| {
            ((log_scale - widen(self.log_start)) / widen(self.log_step) + self.start_rung as f32).clamp(0.0, top)
        };
        let low = fractional_rung(range.log_estimate - range.below);
        let high = fractional_rung(range.log_estimate + range.above);
        let stride = ((high - low) / batch.gaps()).max(1.0);
        // The candidates are centred on the range, as far as the ends of the ladder allow.
        let span = stride * batch.gaps();
        let first = ((low + high - span) / 2.0).min(top - span).max(0.0);
        from_fn(|lane| {
            let rung = ((first + stride * (batch.first_position() + lane) as f32 + 0.5) as usize).min(TOP_RUNG);
            Scale { value: self.scales[rung], stored: rung as u16 }
        })
    }
}
