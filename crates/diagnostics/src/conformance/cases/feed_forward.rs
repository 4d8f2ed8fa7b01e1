//! Feed-forward blocks, dense and MoE, whose ops a back end fuses into a few stages.

use super::tolerance::{BYTE, EXACT, HALF};
use crate::conformance::Case;
use crate::conformance::random_plan::RandomPlan;
use lowbeam_codec::{Codec, Trellis};
use lowbeam_plan::{Activation, ClampedSwiglu, ExpertGroups, NormKind, Result, Route, Value};

/// `x + down · (activation(gate · norm(x) + bias) · (up · norm(x)))`, which with SiLU is SwiGLU.
#[derive(Clone, Copy)]
struct GatedBlock {
    gate: Codec,
    up: Codec,
    down: Codec,
    hidden_size: usize,
    intermediate_size: usize,
    norm: NormKind,
    activation: Activation,
    /// This multiplies the norm's weight, and so is about the size of the matmuls' input.
    input_size: f32,
}

impl GatedBlock {
    /// A block with RMSNorm and SiLU, whose matrices have the codecs of `gate`, `up` and `down`.
    fn swiglu([gate, up, down]: [Codec; 3], hidden_size: usize, intermediate_size: usize) -> Self {
        Self {
            gate,
            up,
            down,
            hidden_size,
            intermediate_size,
            norm: NormKind::Rms,
            activation: Activation::Silu,
            input_size: 1.0,
        }
    }

    fn case(self) -> Case {
        let Self { gate, up, down, norm, activation, input_size, .. } = self;
        let name = format!("fused {gate} {up} {down}, {norm:?} {activation:?}, inputs near {input_size}");
        Case::of_ops(name, block_tolerance(gate), move |plan| self.add_ops(plan))
    }

    fn add_ops(&self, plan: &mut RandomPlan) -> Result<Value> {
        let x = plan.input(self.hidden_size, 1.0)?;
        let mut norm = plan.norm(self.norm, self.hidden_size);
        norm.weight = norm.weight.iter().map(|weight| weight * self.input_size).collect();
        let normed = plan.builder.norm(x, norm)?;

        let gate_weight = plan.weight(self.gate, self.intermediate_size, self.hidden_size)?;
        let gate_bias = plan.vector(self.intermediate_size, 0.0, 0.5);
        let gate = plan.builder.linear(normed, gate_weight, Some(gate_bias))?;
        let up = plan.linear(normed, self.up, self.intermediate_size)?;
        let gate = plan.builder.activate(gate, self.activation)?;
        let gated = plan.builder.mul(gate, up)?;
        let down = plan.linear(gated, self.down, self.hidden_size)?;
        plan.builder.add(x, down)
    }
}

/// With quantised weights, each of a block's two rounds of matmuls may round its input to 8 bits.
fn block_tolerance(codec: Codec) -> f32 {
    if codec.is_float() { HALF } else { 2.0 * BYTE }
}

fn trellis(bits: f64) -> Codec {
    Codec::Trellis(Trellis::with_bits(bits).expect("the cases name widths that exist"))
}

pub fn fused_cases() -> Vec<Case> {
    use {Activation::*, Codec::*};
    let swiglu = GatedBlock::swiglu;
    let blocks = [
        swiglu([F32, F32, F32], 72, 100),
        GatedBlock { norm: NormKind::Layer, activation: GeluErf, ..swiglu([F16, Bf16, F16], 96, 48) },
        GatedBlock { activation: GeluTanh, ..swiglu([Q4_0, Q4_0, Q8_0], 96, 160) },
        GatedBlock { norm: NormKind::Layer, ..swiglu([Q4K, Q6K, Q5K], 256, 512) },
        swiglu([Q8TwoField, Q8TwoField, Q8Row], 72, 100),
        GatedBlock { activation: Sigmoid, ..swiglu([Q2tp, F16, Q1t], 64, 96) },
        swiglu([Blr, Blr, Blr], 256, 392),
        swiglu([Q1g, Q1g, Blr], 128, 8192),
        swiglu([Q1t, Q1g, Q1], 128, 608),
        swiglu([VbitRo, Q4tp, Q1s], 64, 96),
        swiglu([Vbit, VbitRo, VbitRo], 64, 96),
        swiglu([Iq2Xs, Iq2Xs, Iq3S], 256, 256),
        // The rotation of 576 columns also permutes them.
        swiglu([2.5, 4.0, 3.0].map(trellis), 576, 64),
        // These inputs are beyond the range of f16.
        GatedBlock { input_size: 3e5, ..swiglu([F16, F16, F16], 64, 96) },
        GatedBlock { input_size: 3e5, ..swiglu([Q4tp, Q4tp, Q4tp], 64, 96) },
    ];
    let mut cases: Vec<Case> = blocks.into_iter().map(GatedBlock::case).collect();
    cases.push(Case::of_ops("fused stack of unequal projections", BYTE, unequal_projections));
    // One launch needs several tables, and floats beside them.
    cases.push(mixed_projections("grids", 256, vec![Iq3S, Iq1S, Iq2S, Fp8]));
    cases.push(mixed_projections("trellis codes", 1536, [3.0, 1.5, 5.0].map(trellis).into()));
    cases
}

/// Four projections of one input, in four codecs. One of them makes a single number that scales a whole row.
fn unequal_projections(plan: &mut RandomPlan) -> Result<Value> {
    let x = plan.input(256, 1.0)?;
    let norm = plan.norm(NormKind::Rms, 256);
    let x = plan.builder.norm(x, norm)?;
    let first = plan.linear(x, Codec::Q4K, 50)?;
    let second = plan.linear(x, Codec::Q6K, 50)?;
    let third = plan.linear(x, Codec::Q4_0, 50)?;
    let gate = plan.linear(x, Codec::F16, 1)?;
    let sum = plan.builder.add(first, second)?;
    let gate = plan.builder.activate(gate, Activation::Sigmoid)?;
    let gated = plan.builder.mul(third, gate)?;
    plan.builder.add(sum, gated)
}

/// A projection of one input in each codec, as in files whose types were chosen matrix by matrix.
fn mixed_projections(kind: &str, width: usize, codecs: Vec<Codec>) -> Case {
    Case::of_ops(format!("fused projections in several {kind}"), BYTE, move |plan| {
        let x = plan.input(width, 1.0)?;
        let norm = plan.norm(NormKind::Rms, width);
        let x = plan.builder.norm(x, norm)?;
        let mut product = plan.linear(x, codecs[0], 20)?;
        for &codec in &codecs[1..] {
            let gate = plan.linear(x, codec, 20)?;
            let gate = plan.builder.activate(gate, Activation::Sigmoid)?;
            product = plan.builder.mul(product, gate)?;
        }
        Ok(product)
    })
}

/// An MoE layer of SwiGLU experts. The router's scores are an input, so that no rounding can change its choice.
#[derive(Clone, Copy)]
struct MoeBlock<'a> {
    /// The experts take these in turn.
    codecs: &'a [Codec],
    hidden_size: usize,
    intermediate_size: usize,
    experts: usize,
    top_k: usize,
    /// Whether the router has a sigmoid and a bias, in place of a softmax whose kept weights are normalised.
    sigmoid: bool,
    /// Whether the experts are SwiGLU. Otherwise they have ReLU² and no gate.
    is_gated: bool,
}

impl MoeBlock<'_> {
    fn case(self) -> Case
    where
        Self: 'static,
    {
        let suffix = if self.is_gated { "" } else { ", ungated" };
        let name = format!("experts {:?}, {} of {}{suffix}", self.codecs, self.top_k, self.experts);
        Case::of_ops(name, block_tolerance(self.codecs[0]), move |plan| self.add_ops(plan))
    }

    fn add_ops(&self, plan: &mut RandomPlan) -> Result<Value> {
        let Self { hidden_size, intermediate_size, experts, top_k, sigmoid, .. } = *self;
        let x = plan.input(hidden_size, 2.0)?;
        let scores = plan.input(experts, 2.0)?;
        let bias = sigmoid.then(|| plan.vector(experts, 0.0, 0.2));
        let settings = Route { sigmoid, bias, normalize: !sigmoid, scale: 1.5, ..Route::softmax(top_k) };
        let route = plan.builder.route(scores, settings)?;

        let first = self.project(plan, x, route, intermediate_size)?;
        let activated = if self.is_gated {
            let up = self.project(plan, x, route, intermediate_size)?;
            let gate = plan.builder.activate(first, Activation::Silu)?;
            plan.builder.mul(gate, up)?
        } else {
            plan.builder.activate(first, Activation::ReluSquared)?
        };
        let down = self.project(plan, activated, route, hidden_size)?;
        let combined = plan.builder.combine(down, route)?;
        plan.builder.add(x, combined)
    }

    /// Projects `x` to `width` numbers, by a new matrix for each expert.
    fn project(&self, plan: &mut RandomPlan, x: Value, route: Value, width: usize) -> Result<Value> {
        let cols = plan.builder.shape(x).width;
        let codecs = self.codecs.iter().cycle().take(self.experts);
        let weights = codecs.map(|&codec| plan.weight(codec, width, cols)).collect::<Result<_>>()?;
        plan.builder.experts(x, route, weights)
    }
}

pub fn moe_cases() -> Vec<Case> {
    use Codec::*;
    let usual = MoeBlock {
        codecs: &[],
        hidden_size: 64,
        intermediate_size: 96,
        experts: 5,
        top_k: 2,
        sigmoid: false,
        is_gated: true,
    };
    let blocks = [
        MoeBlock { codecs: &[Bf16], hidden_size: 72, intermediate_size: 40, ..usual },
        MoeBlock { codecs: &[Q4tp], hidden_size: 128, intermediate_size: 64, experts: 16, top_k: 4, ..usual },
        MoeBlock { codecs: &[Q1, Q1t], ..usual },
        MoeBlock { codecs: &[Q4_0], is_gated: false, ..usual },
        MoeBlock { codecs: &[Blr], hidden_size: 256, intermediate_size: 264, experts: 4, ..usual },
        MoeBlock { codecs: &[Q8TwoField], experts: 3, top_k: 3, sigmoid: true, ..usual },
        MoeBlock { codecs: &[Q4tp, Q8TwoField, Q2tp, F16, VbitRo], experts: 7, sigmoid: true, ..usual },
        MoeBlock { codecs: &[Iq2Xxs, Fp8], hidden_size: 256, intermediate_size: 256, experts: 4, ..usual },
    ];
    let mut cases: Vec<Case> = blocks.into_iter().map(MoeBlock::case).collect();
    // Only experts of one size can share a GPU's cache.
    for (name, codecs) in
        [("one trellis code", vec![trellis(3.0)]), ("two trellis codes", vec![trellis(2.0), trellis(3.5)])]
    {
        cases.push(Case::of_ops(format!("experts in {name}"), block_tolerance(codecs[0]), move |plan| {
            MoeBlock { codecs: &codecs, hidden_size: 256, intermediate_size: 256, experts: 4, ..usual }.add_ops(plan)
        }));
    }
    for codec in [F16, Mxfp4] {
        let name = format!("experts with biases, scales and a clamped SwiGLU in {codec}");
        cases.push(Case::of_ops(name, block_tolerance(codec), move |plan| biased_experts(plan, codec)));
    }
    // The first is DeepSeek V3's router. In the second, groups straddle a warp's lanes.
    cases.push(grouped_route(256, 8, ExpertGroups { count: 8, kept: 4 }));
    cases.push(grouped_route(45, 4, ExpertGroups { count: 3, kept: 1 }));
    cases.push(grouped_route(64, 6, ExpertGroups { count: 32, kept: 3 }));
    cases
}

/// A router by itself, whose result is the numbers and the weights of the chosen experts.
fn grouped_route(experts: usize, top_k: usize, groups: ExpertGroups) -> Case {
    let name = format!("experts chosen from {} of {} groups, {top_k} of {experts}", groups.kept, groups.count);
    Case::of_ops(name, EXACT, move |plan| {
        let scores = plan.input(experts, 2.0)?;
        let bias = Some(plan.vector(experts, 0.0, 0.2));
        let route = Route { sigmoid: true, bias, scale: 2.5, groups: Some(groups), ..Route::softmax(top_k) };
        plan.builder.route(scores, route)
    })
}

/// gpt-oss's experts, after Gemma 4's norm and with its scale for each expert.
fn biased_experts(plan: &mut RandomPlan, codec: Codec) -> Result<Value> {
    const EXPERTS: usize = 5;
    const HIDDEN_SIZE: usize = 96;
    const INTERMEDIATE_SIZE: usize = 160;
    let x = plan.input(HIDDEN_SIZE, 2.0)?;
    let scores = plan.input(EXPERTS, 2.0)?;
    let expert_scales = Some(plan.vector(EXPERTS, 1.0, 0.5));
    let route = plan.builder.route(scores, Route { expert_scales, ..Route::softmax(2) })?;
    let norm = plan.norm(NormKind::Rms, HIDDEN_SIZE);
    let normed = plan.builder.norm(x, norm)?;

    let project = |plan: &mut RandomPlan, x: Value, width: usize| {
        let cols = plan.builder.shape(x).width;
        let weights = (0..EXPERTS).map(|_| plan.weight(codec, width, cols)).collect::<Result<_>>()?;
        let y = plan.builder.experts(x, route, weights)?;
        let bias = plan.vector(EXPERTS * width, 0.0, 1.0);
        plan.builder.expert_bias(y, bias)
    };
    let gate = project(plan, normed, INTERMEDIATE_SIZE)?;
    let up = project(plan, normed, INTERMEDIATE_SIZE)?;
    let gated = plan.builder.clamped_swiglu(gate, up, ClampedSwiglu { alpha: 1.702, limit: 1.5 })?;
    let down = project(plan, gated, HIDDEN_SIZE)?;
    plan.builder.combine(down, route)
}
