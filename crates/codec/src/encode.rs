//! The encoders that need no calibration: floats, q4tp and q8_2f. Their bytes do not depend on the number of threads.

use crate::{
    Codec, Result, ensure,
    float::{self, widen},
    matrix::CHUNK_ROWS,
    plane::ladder,
};
use half::{bf16, f16};
use rayon::prelude::*;

/// Fills a buffer with whole rows of the source, from the given row on.
type Read<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

pub(crate) fn encode(codec: Codec, rows: usize, cols: usize, read: Read) -> Result<Vec<u8>> {
    let source = Source { codec, rows, cols, read };
    let factors = if codec == Codec::Q8TwoField { column_factors(&source)? } else { Vec::new() };
    let strips = codec.strips(cols);
    let mut bytes = vec![0; codec.strips_len(rows, cols) + 2 * factors.len()];
    let (mut a, rest) = bytes.split_at_mut(rows * strips[0]);
    let (mut b, rest) = rest.split_at_mut(rows * strips[1]);
    let (mut c, tail) = rest.split_at_mut(rows * strips[2]);
    float::encode(Codec::F16, &factors, tail);

    let firsts = (0..rows).step_by(CHUNK_ROWS);
    let chunks: Vec<_> = firsts.map(|first| (first, take([&mut a, &mut b, &mut c], strips, CHUNK_ROWS))).collect();
    chunks.into_par_iter().try_for_each_init(<(Vec<f32>, Vec<f32>)>::default, |(values, scratch), (first, out)| {
        let [mut a, mut b, mut c] = out;
        source.chunk(first, values)?;
        for row in values.chunks_exact_mut(cols) {
            let [codes, scales, rungs] = take([&mut a, &mut b, &mut c], strips, 1);
            match codec {
                Codec::Q4tp => q4tp(row, scratch, codes, scales, rungs),
                Codec::Q8TwoField => q8_2f(row, &factors, codes, scales),
                _ => float::encode(codec, row, codes),
            }
        }
        Ok(())
    })?;
    Ok(bytes)
}

/// Splits up to `rows` rows off the front of each strip.
fn take<'a>(rest: [&mut &'a mut [u8]; 3], strips: [usize; 3], rows: usize) -> [&'a mut [u8]; 3] {
    std::array::from_fn(|i| rest[i].split_off_mut(..rest[i].len().min(rows * strips[i])).unwrap_or_default())
}

struct Source<'a> {
    codec: Codec,
    rows: usize,
    cols: usize,
    read: Read<'a>,
}

impl Source<'_> {
    /// Reads the chunk that starts at row `first`, and checks that the codec can hold its weights.
    fn chunk(&self, first: usize, values: &mut Vec<f32>) -> Result<()> {
        values.resize(CHUNK_ROWS.min(self.rows - first) * self.cols, 0.0);
        (self.read)(first, values);
        // As integers, magnitudes keep their order and NaN is the largest.
        let largest = f32::from_bits(values.iter().fold(0, |most, w| most.max(w.abs().to_bits() as i32)) as u32);
        ensure!(largest.is_finite(), "a weight is NaN or infinite; the checkpoint is damaged");
        let limit = match self.codec {
            Codec::F32 => f32::MAX,
            Codec::Bf16 => bf16::MAX.to_f32(),
            _ => f16::MAX.to_f32(),
        };
        ensure!(largest <= limit, "a weight of {largest:e} is too large for {}; keep the file's own codec", self.codec);
        Ok(())
    }
}

/// Sums side by side: a fixed order that the compiler can vectorise.
const LANES: usize = 8;
/// Adding this to a small f32 rounds it to an integer, ties to even, and leaves that integer in its low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The nearest level from `-top - 1` to `top`, plus `ROUNDER`.
#[inline]
fn nearest(x: f32, top: f32) -> f32 {
    let x = if x < top { x } else { top };
    (if x > -top - 1.0 { x } else { -top - 1.0 }) + ROUNDER
}

/// The smallest scale at which levels from `-top - 1` to `top` reach every weight.
#[inline]
fn reaching_scale(weights: &[f32], top: f32) -> f32 {
    let (up, down) = (1.0 / top, -1.0 / (top + 1.0));
    let needed = |w: f32| if w > 0.0 { w * up } else { w * down };
    f32::from_bits(weights.iter().fold(0, |most, &w| most.max(needed(w).to_bits() as i32)) as u32)
}

/// One row. Each group's target is the log of the scale that just reaches its weights, using level −8 too. The ladder
/// spans the targets with some room, and each group takes the best of the rungs near its target.
fn q4tp(row: &[f32], targets: &mut Vec<f32>, codes: &mut [u8], head: &mut [u8], rungs: &mut [u8]) {
    // In octaves: how far below and above its target a group's best scale tends to lie.
    const BELOW: f32 = 0.16;
    const ABOVE: f32 = 0.12;
    // Groups this many octaves below the mean add no error to speak of, and must not stretch the ladder.
    const DEPTH: f32 = 4.0;
    // The target of a group of zeros.
    const FLOOR: f32 = -60.0;
    const TRIES: usize = 8;

    let groups = row.as_chunks::<32>().0;
    targets.clear();
    targets.extend(groups.iter().map(|group| libm::log2f(reaching_scale(group, 7.0)).max(FLOOR)));
    let live = || targets.iter().copied().filter(|&target| target > FLOOR);
    let highest = live().fold(FLOOR, f32::max);
    let mean = live().sum::<f32>() / live().count().max(1) as f32;
    let lowest = live().fold(highest, f32::min).max(mean.min(highest) - DEPTH).max(highest - 4.0 * DEPTH);
    let lo = f16::from_f32(lowest - BELOW / 2.0);
    let step = f16::from_f32((highest + ABOVE / 2.0 - widen(lo)) / 31.0);
    head[..2].copy_from_slice(&lo.to_le_bytes());
    head[2..].copy_from_slice(&step.to_le_bytes());

    let ladder = ladder(lo, step);
    let inverses = ladder.map(f32::recip);
    let (lo, per_octave) = (widen(lo), widen(step).recip());
    let rung_below = |log: f32| (((log - lo) * per_octave) as usize).min(31);
    for (g, (group, codes)) in groups.iter().zip(codes.as_chunks_mut::<16>().0).enumerate() {
        let (first, last) = (rung_below(targets[g] - BELOW), (rung_below(targets[g] + ABOVE) + 1).min(31));
        let mut best = (f32::INFINITY, last);
        for rung in (first..last + 1).step_by((last - first) / TRIES + 1) {
            let mut sums = [0.0; LANES];
            for weights in group.as_chunks::<LANES>().0 {
                for (sum, w) in sums.iter_mut().zip(weights) {
                    let x = w * inverses[rung];
                    let miss = x - (nearest(x, 7.0) - ROUNDER);
                    *sum += miss * miss;
                }
            }
            let error = sums.iter().sum::<f32>() * ladder[rung] * ladder[rung];
            if error < best.0 {
                best = (error, rung);
            }
        }
        let rung = best.1;
        let levels = group.map(|w| (nearest(w * inverses[rung], 7.0).to_bits() as u8 & 15) ^ 8);
        codes.iter_mut().zip(levels.as_chunks().0).for_each(|(code, [even, odd])| *code = even | (odd << 4));
        let shifted = ((rung as u16) << (5 * g % 8)).to_le_bytes();
        rungs[5 * g / 8..].iter_mut().zip(shifted).for_each(|(byte, bits)| *byte |= bits);
    }
}

/// Each column's RMS, as a normal f16.
fn column_factors(source: &Source) -> Result<Vec<f32>> {
    // Rows are summed in at most this many bands, whatever the number of threads.
    const BANDS: usize = 32;
    let band_rows = source.rows.div_ceil(BANDS).next_multiple_of(CHUNK_ROWS);
    let bands = (0..source.rows).into_par_iter().step_by(band_rows).map(|start| {
        let (mut values, mut squares) = (Vec::new(), vec![0.0; source.cols]);
        for first in (start..source.rows.min(start + band_rows)).step_by(CHUNK_ROWS) {
            source.chunk(first, &mut values)?;
            for row in values.chunks_exact(source.cols) {
                squares.iter_mut().zip(row).for_each(|(sum, &w)| *sum += f64::from(w) * f64::from(w));
            }
        }
        Ok(squares)
    });
    let bands: Vec<Vec<f64>> = bands.collect::<Result<_>>()?;
    let rms = |column: usize| (bands.iter().map(|band| band[column]).sum::<f64>() / source.rows as f64).sqrt();
    Ok((0..source.cols).map(|column| widen(f16::from_f64(rms(column)).max(f16::MIN_POSITIVE))).collect())
}

/// One row, at the better of two scales: `max / 127`, and the least f16 that reaches every weight using level −128 too.
fn q8_2f(row: &mut [f32], factors: &[f32], codes: &mut [u8], scale: &mut [u8]) {
    row.iter_mut().zip(factors).for_each(|(w, factor)| *w /= factor);
    let largest = f32::from_bits(row.iter().fold(0, |most, w| most.max(w.abs().to_bits() as i32)) as u32);
    let plain = f16::from_f32(largest / 127.0).max(f16::MIN_POSITIVE);
    let reaching = reaching_scale(row, 127.0);
    let rounded = f16::from_f32(reaching);
    let tight = f16::from_bits(rounded.to_bits() + u16::from(widen(rounded) < reaching)).max(f16::from_bits(1));
    let error = |scale: f16| {
        let (scale, inverse, mut sums) = (widen(scale), widen(scale).recip(), [0.0; LANES]);
        let mut add = |weights: &[f32], factors: &[f32]| {
            for ((sum, w), factor) in sums.iter_mut().zip(weights).zip(factors) {
                let miss = (w - (nearest(w * inverse, 127.0) - ROUNDER) * scale) * factor;
                *sum += miss * miss;
            }
        };
        let (weights, factors) = (row.as_chunks::<LANES>(), factors.as_chunks::<LANES>());
        weights.0.iter().zip(factors.0).for_each(|(weights, factors)| add(weights, factors));
        add(weights.1, factors.1);
        sums.iter().sum::<f32>()
    };
    let best = if error(tight) < error(plain) { tight } else { plain };
    scale.copy_from_slice(&best.to_le_bytes());
    let inverse = widen(best).recip();
    codes.iter_mut().zip(row).for_each(|(code, w)| *code = nearest(*w * inverse, 127.0).to_bits() as u8);
}
