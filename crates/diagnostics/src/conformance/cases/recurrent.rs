//! The ops with a recurrent state: the causal convolution, the gated delta rule and Mamba-2's scan.

use super::matmul::project_and_convolve;
use super::tolerance::{EXACT, HALF};
use crate::conformance::Case;
use crate::conformance::random_plan::RandomPlan;
use lowbeam_codec::Codec;
use lowbeam_plan::{Activation, Conv, Delta, HeadOrder, NormKind, Result, StateUpdate, Value};

pub fn cases() -> Vec<Case> {
    use HeadOrder::{Grouped, Tiled};
    let mut cases = Vec::new();
    for (channels, taps) in [(1100, 4), (37, 2), (16, 1), (50, 7)] {
        cases.push(convolution(channels, taps, false));
    }
    cases.push(convolution(150, 4, true));
    for (codec, taps) in [(Codec::Q4tp, 4), (Codec::F16, 1)] {
        cases.push(convolution_of_matmul(codec, taps));
    }
    let layers = [
        DeltaLayer { key_heads: 2, value_heads: 6, key_dim: 128, value_dim: 128, order: Grouped, decay_rate: 0.1 },
        DeltaLayer { key_heads: 2, value_heads: 4, key_dim: 32, value_dim: 32, order: Tiled, decay_rate: 30.0 },
        DeltaLayer { key_heads: 1, value_heads: 3, key_dim: 20, value_dim: 27, order: Grouped, decay_rate: 0.01 },
    ];
    cases.extend(layers.map(DeltaLayer::case));
    let scans = [
        DeltaLayer { key_heads: 2, value_heads: 4, key_dim: 128, value_dim: 64, order: Grouped, decay_rate: 0.1 },
        DeltaLayer { key_heads: 1, value_heads: 3, key_dim: 20, value_dim: 27, order: Grouped, decay_rate: 5.0 },
    ];
    cases.extend(scans.map(DeltaLayer::mamba2_case));
    cases
}

fn convolution(channels: usize, taps: usize, has_bias: bool) -> Case {
    let suffix = if has_bias { ", with a bias" } else { "" };
    Case::of_ops(format!("recurrent convolution of {channels} by {taps}{suffix}"), EXACT, move |plan| {
        let x = plan.input(channels, 2.0)?;
        let weights = plan.vector(channels * taps, 0.0, 1.0);
        let bias = has_bias.then(|| plan.vector(channels, 0.0, 1.0));
        let convolved = plan.builder.conv(x, Conv { taps, weights, bias })?;
        plan.builder.activate(convolved, Activation::Silu)
    })
}

/// When decoding, a GPU runs such a convolution inside the GEMV before it.
fn convolution_of_matmul(codec: Codec, taps: usize) -> Case {
    Case::of_ops(format!("recurrent convolution by {taps} of a {codec} product"), HALF, move |plan| {
        let matrix = plan.matrix(codec, 4500, 128)?;
        let convolved = project_and_convolve(plan, matrix, taps)?;
        plan.builder.activate(convolved, Activation::Silu)
    })
}

/// The delta rule, with a norm of each head and a gate after it.
#[derive(Clone, Copy)]
struct DeltaLayer {
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
    order: HeadOrder,
    /// The mean of `exp(A_log)` over the heads. The greater it is, the sooner a state forgets.
    decay_rate: f32,
}

impl DeltaLayer {
    fn case(self) -> Case {
        let Self { key_heads, value_heads, key_dim, value_dim, .. } = self;
        let name = format!("recurrent delta rule, {key_heads} heads of {key_dim} and {value_heads} of {value_dim}");
        Case::of_ops(name, HALF, move |plan| self.add_ops(plan))
    }

    /// Mamba-2's scan of the same sizes, with a gate and no norm.
    fn mamba2_case(self) -> Case {
        let Self { key_heads, value_heads, key_dim, value_dim, .. } = self;
        let name = format!("recurrent Mamba-2, {key_heads} groups of {key_dim} and {value_heads} heads of {value_dim}");
        Case::of_ops(name, HALF, move |plan| {
            let skip = plan.vector(value_heads, 2.0, 2.0);
            let scan = self.delta(plan, StateUpdate::Mamba2 { skip });
            let qkv = plan.input(2 * key_heads * key_dim + value_heads * value_dim, 1.0)?;
            let gate = plan.input(value_heads * value_dim, 1.0)?;
            let time_step = plan.input(value_heads, 3.0)?;
            let mixed = plan.builder.delta(qkv, time_step, time_step, scan)?;
            plan.builder.mul(mixed, gate)
        })
    }

    fn delta(&self, plan: &mut RandomPlan, update: StateUpdate) -> Delta {
        let Self { key_heads, value_heads, key_dim, value_dim, order, decay_rate } = *self;
        let decay = plan.vector(value_heads, -decay_rate, decay_rate);
        let dt_bias = plan.vector(value_heads, 0.0, 1.0);
        Delta { key_heads, value_heads, key_dim, value_dim, order, decay, dt_bias, update }
    }

    fn add_ops(&self, plan: &mut RandomPlan) -> Result<Value> {
        let Self { key_heads, value_heads, key_dim, value_dim, .. } = *self;
        let delta = self.delta(plan, StateUpdate::DeltaRule);
        let qkv = plan.input(2 * key_heads * key_dim + value_heads * value_dim, 2.0)?;
        let gate = plan.input(value_heads * value_dim, 1.0)?;
        let a = plan.input(value_heads, 3.0)?;
        let b = plan.input(value_heads, 3.0)?;
        let norm = plan.norm(NormKind::Rms, value_dim);
        let mixed = plan.builder.delta(qkv, a, b, delta)?;
        let normed = plan.builder.norm(mixed, norm)?;
        plan.builder.mul(normed, gate)
    }
}
