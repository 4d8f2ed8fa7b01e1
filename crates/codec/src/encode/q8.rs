//! The encoder of q8_row and q8_2f, which have signed bytes and one scale for a row.

use super::{
    BAND_ROWS, Encoder, ReadRows,
    lanes::{LANES, clamp, max_magnitude, round, round_to_byte, scale_without_clipping},
};
use crate::{Result, float::widen, strips::Strips};
use half::f16;
use rayon::prelude::*;

const MIN_LEVEL: f32 = -128.0;
const MAX_LEVEL: f32 = 127.0;

/// q8_2f's factor for each column: its RMS, rounded to a normal f16.
pub(super) fn col_factors(encoder: &Encoder, read_rows: ReadRows) -> Result<Vec<f32>> {
    // The rows are summed in at most this many parts, whatever the number of threads.
    const MAX_PARTS: usize = 32;
    let Encoder { rows, cols, .. } = *encoder;
    let part_rows = rows.div_ceil(MAX_PARTS).next_multiple_of(BAND_ROWS);
    let sum_part = |start: usize| {
        let mut values = Vec::new();
        let mut squares = vec![0.0; cols];
        for first_row in (start..rows.min(start + part_rows)).step_by(BAND_ROWS) {
            encoder.read_band(read_rows, first_row, &mut values)?;
            for row in values.chunks_exact(cols) {
                for (sum, &weight) in squares.iter_mut().zip(row) {
                    *sum += f64::from(weight) * f64::from(weight);
                }
            }
        }
        Ok(squares)
    };
    let parts: Vec<Vec<f64>> = (0..rows).into_par_iter().step_by(part_rows).map(sum_part).collect::<Result<_>>()?;
    let rms = |col: usize| (parts.iter().map(|squares| squares[col]).sum::<f64>() / rows as f64).sqrt();
    Ok((0..cols).map(|col| widen(f16::from_f64(rms(col)).max(f16::MIN_POSITIVE))).collect())
}

/// Encodes a row with the better of two scales: the usual `max / 127`, and the least f16 that clips no weight when
/// level −128 is used too. The weights are left divided by the column factors.
pub(super) fn encode_row(weights: &mut [f32], col_factors: Option<&[f32]>, out: Strips<&mut [u8]>) {
    if let Some(col_factors) = col_factors {
        for (weight, factor) in weights.iter_mut().zip(col_factors) {
            *weight /= factor;
        }
    }
    let usual = f16::from_f32(max_magnitude(weights) / MAX_LEVEL).max(f16::MIN_POSITIVE);
    let tight = round_up_to_f16(scale_without_clipping(weights, -MIN_LEVEL, MAX_LEVEL));
    let error = |scale: f16| squared_error(weights, col_factors, widen(scale));
    let scale = if error(tight) < error(usual) { tight } else { usual };

    out.scales.copy_from_slice(&scale.to_le_bytes());
    let inverse = widen(scale).recip();
    for (code, weight) in out.main.iter_mut().zip(weights) {
        *code = round_to_byte(clamp(*weight * inverse, MIN_LEVEL, MAX_LEVEL));
    }
}

/// The least positive f16 that is not below `scale`.
fn round_up_to_f16(scale: f32) -> f16 {
    const SMALLEST: f16 = f16::from_bits(1);
    let nearest = f16::from_f32(scale);
    let rounded_up = if widen(nearest) < scale { f16::from_bits(nearest.to_bits() + 1) } else { nearest };
    rounded_up.max(SMALLEST)
}

/// The squared error of a row with this scale, once the column factors are applied again.
#[inline]
fn squared_error(weights: &[f32], col_factors: Option<&[f32]>, scale: f32) -> f32 {
    const ONES: [f32; LANES] = [1.0; LANES];
    let inverse = scale.recip();
    let mut sums = [0.0; LANES];
    let mut add = |weights: &[f32], factors: &[f32]| {
        for ((sum, weight), factor) in sums.iter_mut().zip(weights).zip(factors) {
            let level = round(clamp(weight * inverse, MIN_LEVEL, MAX_LEVEL));
            let error = (weight - level * scale) * factor;
            *sum += error * error;
        }
    };
    let (weight_chunks, weight_tail) = weights.as_chunks::<LANES>();
    let (factor_chunks, factor_tail) = col_factors.unwrap_or_default().as_chunks::<LANES>();
    for (index, chunk) in weight_chunks.iter().enumerate() {
        add(chunk, factor_chunks.get(index).unwrap_or(&ONES));
    }
    add(weight_tail, if col_factors.is_some() { factor_tail } else { &ONES });
    sums.iter().sum()
}
