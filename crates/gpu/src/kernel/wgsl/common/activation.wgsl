// The activation functions.

#include "common/math.wgsl"

// Returns `factor · sigmoid(x)`. The exponent is capped so that the divisor stays finite.
fn times_sigmoid(factor: f32, x: f32) -> f32 {
    return factor / (1.0 + exp2(min(-LOG2_E * x, 120.0)));
}

fn tanh_by_sigmoid(x: f32) -> f32 {
    return times_sigmoid(2.0, 2.0 * x) - 1.0;
}

// Returns ln(1 + e^x). WGSL has no log1p, so a series takes its place where 1 + e^−|x| would lose digits.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (0.5 - small / 3.0));
    return select(0.0, x, x > 0.0) + select(log(1.0 + small), series, small < 0.02);
}

// `constant` is the cap of SOFTCAP, the factor of SCALE, or a bound. A number that is not finite stays as it is.
fn activate(kind: u32, constant: f32, x: f32) -> f32 {
    if kind == NO_ACTIVATION || max_abs_bits(vec4(x)) >= INFINITY_BITS {
        return x;
    }
    switch kind {
        case SILU: {
            return times_sigmoid(x, x);
        }
        case GELU_TANH: {
            // This uses (1 + tanh(y)) / 2 = sigmoid(2y), and the constant is 2 · sqrt(2 / π).
            return times_sigmoid(x, 1.59576912 * fma(0.044715 * x * x, x, x));
        }
        case GELU_ERF: {
            // WGSL has no erf. The normal distribution's tail comes from erfc by Abramowitz and Stegun, 7.1.26.
            let t = 1.0 / fma(0.2316419, abs(x), 1.0);
            let series = 0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576014 + t * 0.530702715)));
            let tail = t * series * exp(-0.5 * x * x);
            return x * select(tail, 1.0 - tail, x > 0.0);
        }
        case SIGMOID: {
            return times_sigmoid(1.0, x);
        }
        case SOFTPLUS: {
            return softplus(x);
        }
        case RELU_SQUARED: {
            return x * max(x, 0.0);
        }
        case SOFTCAP: {
            return constant * tanh_by_sigmoid(x / constant);
        }
        case AT_LEAST: {
            return max(x, constant);
        }
        case AT_MOST: {
            return min(x, constant);
        }
        default: {
            // This is SCALE.
            return constant * x;
        }
    }
}
