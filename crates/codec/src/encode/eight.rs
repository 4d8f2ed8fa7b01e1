//! q8_row and q8_2f, which have one scale for a row.

use super::{Encoder, LANES, ROUNDER, Read, clamp, largest, reaching_scale};
use crate::{Result, float::widen, matrix::CHUNK_ROWS};
use half::f16;
use rayon::prelude::*;

/// Each column's RMS, as a normal f16.
pub fn column_factors(encoder: &Encoder, read: Read) -> Result<Vec<f32>> {
    // Rows are summed in at most this many parts, whatever the number of threads.
    const PARTS: usize = 32;
    let Encoder { rows, cols, .. } = *encoder;
    let part_rows = rows.div_ceil(PARTS).next_multiple_of(CHUNK_ROWS);
    let parts = (0..rows).into_par_iter().step_by(part_rows).map(|start| {
        let (mut values, mut squares) = (Vec::new(), vec![0.0; cols]);
        for first in (start..rows.min(start + part_rows)).step_by(CHUNK_ROWS) {
            encoder.read_band(read, first, &mut values)?;
            for row in values.chunks_exact(cols) {
                squares.iter_mut().zip(row).for_each(|(sum, &w)| *sum += f64::from(w) * f64::from(w));
            }
        }
        Ok(squares)
    });
    let parts: Vec<Vec<f64>> = parts.collect::<Result<_>>()?;
    let rms = |column: usize| (parts.iter().map(|part| part[column]).sum::<f64>() / rows as f64).sqrt();
    Ok((0..cols).map(|column| widen(f16::from_f64(rms(column)).max(f16::MIN_POSITIVE))).collect())
}

/// One row, at the better of two scales: `max / 127`, and the least f16 that reaches every weight using level −128 too.
/// q8_row has no `factors`.
pub fn row(row: &mut [f32], factors: &[f32], [codes, scale, _]: [&mut [u8]; 3]) {
    let nearest = |x: f32| clamp(x, -128.0, 127.0) + ROUNDER;
    row.iter_mut().zip(factors).for_each(|(w, factor)| *w /= factor);
    let plain = f16::from_f32(largest(row) / 127.0).max(f16::MIN_POSITIVE);
    let reaching = reaching_scale(row, 128.0, 127.0);
    let rounded = f16::from_f32(reaching);
    let tight = f16::from_bits(rounded.to_bits() + u16::from(widen(rounded) < reaching)).max(f16::from_bits(1));
    let error = |scale: f16| {
        let (scale, inverse, mut sums) = (widen(scale), widen(scale).recip(), [0.0; LANES]);
        let mut add = |weights: &[f32], factors: &[f32]| {
            for ((sum, w), factor) in sums.iter_mut().zip(weights).zip(factors) {
                let miss = (w - (nearest(w * inverse) - ROUNDER) * scale) * factor;
                *sum += miss * miss;
            }
        };
        let (weights, whole) = (row.as_chunks::<LANES>(), factors.as_chunks::<LANES>());
        for (i, weights) in weights.0.iter().enumerate() {
            add(weights, whole.0.get(i).unwrap_or(&[1.0; LANES]));
        }
        add(weights.1, if factors.is_empty() { &[1.0; LANES] } else { whole.1 });
        sums.iter().sum::<f32>()
    };
    let best = if error(tight) < error(plain) { tight } else { plain };
    scale.copy_from_slice(&best.to_le_bytes());
    let inverse = widen(best).recip();
    codes.iter_mut().zip(row).for_each(|(code, w)| *code = nearest(*w * inverse).to_bits() as u8);
}
