//! Vector functions that several kernels share. A NaN that goes into any of them comes out.

use crate::simd::{Floats, LANES, Simd};
use lowbeam_plan::{Activation, Norm, NormKind};
use std::f32::consts::{LN_2, LOG2_E};

/// `2^x` to about 2e-7, and 0 below −126.5.
#[inline(always)]
pub fn exp2<S: Simd>(s: S, x: S::F) -> S::F {
    let x = s.splat(127.0).min(s.splat(-127.0).max(x));
    let whole = x.round();
    let rest = (x - whole) * s.splat(LN_2);
    let mut series = s.splat(1.0 / 720.0);
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, s.splat(term));
    }
    series * whole.pow2()
}

/// `2^x` to 3e-6, for `x` within ±126.
#[inline(always)]
pub fn exp2_rough<S: Simd>(s: S, x: S::F) -> S::F {
    let whole = x.round();
    let mut fit = s.splat(0.009_570_082);
    for term in [0.055_917_87, 0.240_247_46, 0.693_121_8, 0.999_999_3] {
        fit = fit.mul_add(x - whole, s.splat(term));
    }
    fit * whole.pow2()
}

/// `numerator / (1 + e^(−rate · x))`.
#[inline(always)]
fn logistic<S: Simd>(s: S, numerator: S::F, rate: f32, x: S::F) -> S::F {
    numerator / (s.splat(1.0) + exp2(s, x * s.splat(-rate * LOG2_E)))
}

#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Option<Activation>, x: S::F) -> S::F {
    match activation {
        None => x,
        Some(Activation::Silu) => logistic(s, x, 1.0, x),
        Some(Activation::Sigmoid) => logistic(s, s.splat(1.0), 1.0, x),
        Some(Activation::GeluTanh) => logistic(s, x, 2.0 * 0.797_884_6, (x * x * s.splat(0.044715)).mul_add(x, x)),
        Some(Activation::GeluErf) => s.load(&x.to_array().map(|x| Activation::GeluErf.apply(x))),
        Some(Activation::Softcap(c)) => logistic(s, s.splat(2.0 * c), 2.0 / c, x) - s.splat(c),
        Some(Activation::Scale(c)) => x * s.splat(c),
    }
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(s: S, x: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for x in x.chunks(LANES) {
        let x = s.read(x);
        sum = x.mul_add(x, sum);
    }
    sum.sum()
}

/// `y = x · factor`.
#[inline(always)]
pub fn scale(x: &[f32], factor: f32, y: &mut [f32]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y = x * factor);
}

/// `y = norm(x)`, or `y = x` with no norm.
#[inline(always)]
pub fn normalize<S: Simd>(s: S, norm: Option<&Norm>, x: &[f32], y: &mut [f32]) {
    let Some(norm) = norm else { return y.copy_from_slice(x) };
    let run = norm.weight.len();
    for (x, y) in x.chunks_exact(run).zip(y.chunks_exact_mut(run)) {
        let mut sum = s.splat(0.0);
        if norm.kind == NormKind::Layer {
            for x in x.chunks(LANES) {
                sum = sum + s.read(x);
            }
        }
        let mean = sum.sum() / run as f32;
        y.iter_mut().zip(x).for_each(|(y, x)| *y = x - mean);
        let factor = 1.0 / (sum_of_squares(s, y) / run as f32 + norm.epsilon).sqrt();
        y.iter_mut().zip(&*norm.weight).for_each(|(y, gain)| *y = *y * factor * gain);
        y.iter_mut().zip(norm.bias.as_deref().unwrap_or_default()).for_each(|(y, bias)| *y += bias);
    }
}

/// The step that takes `peak` to `levels` steps, and its inverse, which is 0 where it would overflow.
#[inline(always)]
pub fn quantum(peak: f32, levels: f32) -> (f32, f32) {
    (peak / levels, if peak > 1e-30 { levels / peak } else { 0.0 })
}
