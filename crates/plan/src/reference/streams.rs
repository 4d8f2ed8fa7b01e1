//! The ops on several residual streams, each for one row.

use super::math::{dot, normalize};
use crate::{Norm, NormKind, StreamNorm, stream_gate};

pub fn spread(x: &[f32], gates: Option<&[f32]>, scales: &[f32], y: &mut [f32]) {
    for (stream, y) in y.chunks_mut(x.len()).enumerate() {
        let factor = scales[stream] * gates.map_or(1.0, |gates| gates[stream]);
        for (y, x) in y.iter_mut().zip(x) {
            *y = x * factor;
        }
    }
}

/// `y` must start as zeros.
pub fn mix(x: &[f32], gates: Option<&[f32]>, scales: &[f32], y: &mut [f32]) {
    let width = y.len();
    for (index, x) in x.iter().enumerate() {
        y[index % width] += x * scales[index / width] * gates.map_or(1.0, |gates| gates[index]);
    }
}

pub fn normalize_streams(norm: &StreamNorm, x: &[f32], y: &mut [f32]) {
    let width = x.len() / norm.streams;
    for ((x, weight), y) in x.chunks(width).zip(norm.weight.chunks(width)).zip(y.chunks_mut(width)) {
        let of_stream = Norm { kind: NormKind::Rms, weight: weight.into(), bias: None, epsilon: norm.epsilon };
        y.copy_from_slice(&normalize(&of_stream, x));
    }
}

pub fn gate_streams(a: &[f32], b: &[f32], y: &mut [f32]) {
    let width = a.len() / y.len();
    for ((a, b), y) in a.chunks(width).zip(b.chunks(width)).zip(y) {
        *y = stream_gate(dot(a, b), width);
    }
}
