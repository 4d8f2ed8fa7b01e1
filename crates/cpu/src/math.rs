//! Vector functions that several kernels share. A NaN that goes into any of them comes out.
//!
//! They are all inlined, so that they are compiled for the instruction set of the `vectorized!` block that calls them.

use crate::simd::{Floats, LANES, Simd};
use lowbeam_plan::{Activation, ClampedSwiglu, Norm, NormKind, Rope, RopePosition};
use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

/// The constants of GELU's approximation `x/2 · (1 + tanh(√(2/π) · (x + 0.044715 x³)))`.
const SQRT_2_OVER_PI: f32 = 0.797_884_6;
const GELU_CUBIC: f32 = 0.044715;

/// `2^x` to about 2e-7, and 0 below −126.5.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::F) -> S::F {
    let x = simd.splat(127.0).min(simd.splat(-127.0).max(x));
    let whole = x.round();
    // The fraction goes through the Taylor series of `e^y`, by Horner's rule.
    let y = (x - whole) * simd.splat(LN_2);
    let mut series = simd.splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(y, simd.splat(coefficient));
    }
    series * whole.pow2()
}

/// `2^x` to 3e-6 by a fitted polynomial, for `x` within ±126.
#[inline(always)]
pub fn exp2_fast<S: Simd>(simd: S, x: S::F) -> S::F {
    let whole = x.round();
    let mut polynomial = simd.splat(0.009_570_082);
    for coefficient in [0.055_917_87, 0.240_247_46, 0.693_121_8, 0.999_999_3] {
        polynomial = polynomial.mul_add(x - whole, simd.splat(coefficient));
    }
    polynomial * whole.pow2()
}

/// `numerator / (1 + e^(−rate · x))`.
#[inline(always)]
fn logistic<S: Simd>(simd: S, numerator: S::F, rate: f32, x: S::F) -> S::F {
    numerator / (simd.splat(1.0) + exp2(simd, x * simd.splat(-rate * LOG2_E)))
}

/// The exact GELU, as `max(x, 0) − |x|/2 · erfc(|x| / √2)`. Its `erfc` is Abramowitz and Stegun's 7.1.26, to 1.5e-7.
#[inline(always)]
fn gelu_erf<S: Simd>(simd: S, x: S::F) -> S::F {
    let zero = simd.splat(0.0);
    let one = simd.splat(1.0);
    let magnitude = (zero - x).max(x);
    let t = one / magnitude.mul_add(simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one);
    let mut polynomial = simd.splat(1.061_405_4);
    for coefficient in [-1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6] {
        polynomial = polynomial.mul_add(t, simd.splat(coefficient));
    }
    let erfc = polynomial * t * exp2(simd, x * x * simd.splat(-0.5 * LOG2_E));
    (magnitude * simd.splat(-0.5)).mul_add(erfc, zero.max(x))
}

/// Applies an activation function, if there is one. Those with a `tanh` use `tanh(x) = 2 · sigmoid(2x) − 1`.
#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Option<Activation>, x: S::F) -> S::F {
    match activation {
        None => x,
        Some(Activation::Silu) => logistic(simd, x, 1.0, x),
        Some(Activation::Sigmoid) => logistic(simd, simd.splat(1.0), 1.0, x),
        Some(Activation::GeluTanh) => {
            let cubic = (x * x * simd.splat(GELU_CUBIC)).mul_add(x, x);
            logistic(simd, x, 2.0 * SQRT_2_OVER_PI, cubic)
        }
        Some(Activation::GeluErf) => gelu_erf(simd, x),
        Some(Activation::Softplus) => simd.load(&x.to_array().map(|x| Activation::Softplus.apply(x))),
        Some(Activation::ReluSquared) => {
            let positive = simd.splat(0.0).max(x);
            positive * positive
        }
        Some(Activation::Softcap(cap)) => logistic(simd, simd.splat(2.0 * cap), 2.0 / cap, x) - simd.splat(cap),
        Some(Activation::Scale(factor)) => x * simd.splat(factor),
        Some(Activation::AtLeast(bound)) => simd.splat(bound).max(x),
        Some(Activation::AtMost(bound)) => simd.splat(bound).min(x),
    }
}

#[inline(always)]
pub fn clamped_swiglu<S: Simd>(simd: S, swiglu: ClampedSwiglu, gate: S::F, up: S::F) -> S::F {
    let limit = simd.splat(swiglu.limit);
    let gate = limit.min(gate);
    let up = limit.min(simd.splat(-swiglu.limit).max(up));
    logistic(simd, gate, swiglu.alpha, gate) * (up + simd.splat(1.0))
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, x: &[f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    for chunk in x.chunks(LANES) {
        let x = simd.load_partial(chunk);
        sum = x.mul_add(x, sum);
    }
    sum.reduce_sum()
}

/// `y = x · factor`, as far as the shorter slice goes.
#[inline(always)]
pub fn scale_into(x: &[f32], factor: f32, y: &mut [f32]) {
    for (y, x) in y.iter_mut().zip(x) {
        *y = x * factor;
    }
}

/// `y += x`, as far as the shorter slice goes.
#[inline(always)]
pub fn add_assign(y: &mut [f32], x: &[f32]) {
    for (y, x) in y.iter_mut().zip(x) {
        *y += x;
    }
}

/// `y *= x`, as far as the shorter slice goes.
#[inline(always)]
pub fn mul_assign(y: &mut [f32], x: &[f32]) {
    for (y, x) in y.iter_mut().zip(x) {
        *y *= x;
    }
}

/// `y = norm(x)`, or `y = x` with no norm. A row that is longer than the norm weight is normalised head by head.
#[inline(always)]
pub fn normalize<S: Simd>(simd: S, norm: Option<&Norm>, x: &[f32], y: &mut [f32]) {
    let Some(norm) = norm else {
        y.copy_from_slice(x);
        return;
    };
    let width = norm.weight.len();
    for (x, y) in x.chunks_exact(width).zip(y.chunks_exact_mut(width)) {
        // RMSNorm is LayerNorm with a mean of 0.
        let mut sum = simd.splat(0.0);
        if norm.kind == NormKind::Layer {
            for chunk in x.chunks(LANES) {
                sum = sum + simd.load_partial(chunk);
            }
        }
        let mean = sum.reduce_sum() / width as f32;
        for (y, x) in y.iter_mut().zip(x) {
            *y = x - mean;
        }
        let inverse_rms = 1.0 / (sum_of_squares(simd, y) / width as f32 + norm.epsilon).sqrt();
        for (y, weight) in y.iter_mut().zip(&*norm.weight) {
            *y = *y * inverse_rms * weight;
        }
        if let Some(bias) = &norm.bias {
            add_assign(y, bias);
        }
    }
}

/// Applies RoPE to each head of a row, in place.
#[inline(always)]
pub fn rotate_heads(rope: &Rope, position: RopePosition, row: &mut [f32]) {
    let pairs = rope.frequencies.len();
    for pair in 0..pairs {
        let (cos, sin) = rope.cos_sin(position, pair);
        for head in row.chunks_mut(rope.head_dim) {
            let first = head[pair];
            let second = head[pair + pairs];
            head[pair] = first * cos - second * sin;
            head[pair + pairs] = second * cos + first * sin;
        }
    }
}

/// The scale of a symmetric quantisation, in which `x ≈ scale · round(x · inverse)`.
#[derive(Clone, Copy)]
pub struct QuantScale {
    pub scale: f32,
    /// `1 / scale`, or 0 where that would overflow.
    pub inverse: f32,
}

impl QuantScale {
    /// The scale that takes the greatest magnitude to the greatest level.
    #[inline(always)]
    pub fn new(max_abs: f32, max_level: f32) -> Self {
        const LEAST_MAGNITUDE: f32 = 1e-30;
        let inverse = if max_abs > LEAST_MAGNITUDE { max_level / max_abs } else { 0.0 };
        Self { scale: max_abs / max_level, inverse }
    }
}
