// The activation functions. Their last multiplication is never fused with what follows, so all callers round alike.

#include "common/math.cuh"

constexpr u32 ALL_ACTIVATIONS = 0xFFFFFFFF;

// Returns `factor · sigmoid(x)`.
INLINE float times_sigmoid(float factor, float x) {
    return __fmul_rn(factor, __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)));
}

// Returns ln(1 + e^x).
INLINE float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

// KINDS has a bit for each kind of activation that can occur. The code for the others is left out.
template <u32 KINDS = ALL_ACTIVATIONS>
INLINE float activate(Activation activation, float x) {
    auto is = [&](u32 kind) { return KINDS == 1 << kind || ((KINDS >> kind & 1) && activation.kind == kind); };
    if (is(SILU)) {
        return times_sigmoid(x, x);
    }
    if (is(GELU_TANH)) {
        // This uses (1 + tanh(y)) / 2 = sigmoid(2y), and the constant is 2 · sqrt(2 / π).
        return times_sigmoid(x, 1.59576912f * fmaf(0.044715f * x * x, x, x));
    }
    if (is(GELU_ERF)) {
        return __fmul_rn(0.5f * x, 1.0f + erff(0.70710678f * x));
    }
    if (is(SIGMOID)) {
        return times_sigmoid(1.0f, x);
    }
    if (is(SOFTPLUS)) {
        return softplus(x);
    }
    if (is(RELU_SQUARED)) {
        return x < 0 ? 0 : __fmul_rn(x, x);
    }
    if (is(SOFTCAP)) {
        return __fmul_rn(activation.constant, tanhf(x / activation.constant));
    }
    if (is(AT_LEAST)) {
        return x < activation.constant ? activation.constant : x;
    }
    if (is(AT_MOST)) {
        return x > activation.constant ? activation.constant : x;
    }
    return is(SCALE) ? __fmul_rn(activation.constant, x) : x;
}
