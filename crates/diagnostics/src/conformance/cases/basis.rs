//! Matrices that are stored in another basis, so that a back end must transform their input. The reference does not: it
//! restores their weights.

use super::tolerance::{BYTE, EXACT, HALF};
use crate::conformance::Case;
use crate::conformance::random_plan::RandomPlan;
use crate::conformance::skills;
use lowbeam_codec::{Codec, InputTransform};
use lowbeam_plan::{Activation, Conv, Index, NormKind, Result, Route, Value, WeightId};

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (cols, block_len) in [(75, 1), (1300, 1), (6, 2), (200, 8), (768, 256), (3072, 1024), (2048, 2048)] {
        let name = format!("basis of {cols} columns in blocks of {block_len}");
        cases.push(Case::of_ops(name, HALF, move |plan| {
            let x = plan.input(cols, 1.0)?;
            let transform = plan.transform(cols, block_len)?;
            project(plan, x, Codec::F16, 37, Some(&transform))
        }));
    }
    // CUDA applies a transform that keeps the order within its matmuls' kernels.
    for (codec, cols, block_len, norm) in [
        (Codec::Q1_0, 5120, 1024, Some(NormKind::Rms)),
        (Codec::Pq2_0, 2048, 2048, None),
        (Codec::Q8TwoField, 768, 256, Some(NormKind::Rms)),
        (Codec::Q4_0, 512, 512, Some(NormKind::Layer)),
    ] {
        cases.push(Case::of_ops(format!("basis in order, {codec} in blocks of {block_len}"), BYTE, move |plan| {
            let mut x = plan.input(cols, 1.0)?;
            if let Some(kind) = norm {
                let norm = plan.norm(kind, cols);
                x = plan.builder.norm(x, norm)?;
            }
            let transform = plan.ordered_transform(cols, block_len)?;
            project(plan, x, codec, 21, Some(&transform))
        }));
    }
    cases.push(Case::of_ops("basis in order, of experts", 2.0 * BYTE, experts_in_order));
    cases.push(Case::of_ops("basis of an embedding", EXACT, |plan| {
        let transform = plan.transform(640, 128)?;
        let table = plan.weight_in_basis(Codec::Q1_0, 53, 640, Some(&transform))?;
        plan.builder.embed(table, Index::Token, 1.5)
    }));
    cases.push(Case::of_ops("basis of a tied LM head", BYTE, tied_head));
    cases.push(Case::of_ops("basis of some projections of one input", BYTE, delta_net_projections));
    for (name, block) in [
        ("basis of a Hadamard block", GatedBlock { codec: Codec::Q1_0, block_len: 128, ..DENSE }),
        ("basis of a block of blr", GatedBlock { codec: Codec::Blr, block_len: 64, ..DENSE }),
        ("basis of a block of vbit", GatedBlock { codec: Codec::VbitRo, block_len: 32, ..DENSE }),
        ("basis that differs in gate and up", GatedBlock { norm: NormKind::Layer, shares_basis: false, ..DENSE }),
        ("basis shared by experts", GatedBlock { codec: Codec::Q4_0, block_len: 128, experts: 5, ..DENSE }),
        ("basis of each expert", GatedBlock { experts: 5, shares_basis: false, ..DENSE }),
    ] {
        let tolerance = if block.codec.is_float() { HALF } else { 2.0 * BYTE };
        cases.push(Case::of_ops(name, tolerance, move |plan| block.add_ops(plan)));
    }
    let block = GatedBlock { block_len: 64, ..DENSE };
    let adapted = Case::of_ops("basis of a block with LoRAs", HALF, move |plan| block.add_ops(plan));
    cases.push(Case { skills: skills::loras, ..adapted });
    cases
}

fn project(
    plan: &mut RandomPlan,
    x: Value,
    codec: Codec,
    rows: usize,
    transform: Option<&InputTransform>,
) -> Result<Value> {
    let weight = plan.weight_in_basis(codec, rows, plan.builder.shape(x).width, transform)?;
    plan.builder.linear(x, weight, None)
}

/// The experts of the first matmul share their input, and those of the second each have their own.
fn experts_in_order(plan: &mut RandomPlan) -> Result<Value> {
    const EXPERTS: usize = 3;
    let mut x = plan.input(512, 1.0)?;
    let scores = plan.input(EXPERTS, 2.0)?;
    let settings = Route::softmax(2);
    let route = plan.builder.route(scores, settings)?;
    for (rows, cols) in [(256, 512), (21, 256)] {
        let transform = plan.ordered_transform(cols, 256)?;
        let experts = (0..EXPERTS).map(|_| plan.weight_in_basis(Codec::Q1_0, rows, cols, Some(&transform)));
        let experts = experts.collect::<Result<_>>()?;
        x = plan.builder.experts(x, route, experts)?;
    }
    plan.builder.combine(x, route)
}

fn tied_head(plan: &mut RandomPlan) -> Result<Value> {
    let transform = plan.transform(256, 64)?;
    let table = plan.weight_in_basis(Codec::Q4_0, 53, 256, Some(&transform))?;
    let x = plan.builder.embed(table, Index::Token, 1.0)?;
    let norm = plan.norm(NormKind::Rms, 256);
    let x = plan.builder.norm(x, norm)?;
    plan.builder.linear(x, table, None)
}

/// As in Bonsai 2's delta nets, the large matrices after a norm are rotated and a small one is not.
fn delta_net_projections(plan: &mut RandomPlan) -> Result<Value> {
    const ROWS: usize = 70;
    const TAPS: usize = 4;
    let x = plan.input(256, 1.0)?;
    let norm = plan.norm(NormKind::Rms, 256);
    let x = plan.builder.norm(x, norm)?;
    let transform = plan.transform(256, 128)?;
    let first = project(plan, x, Codec::Q1_0, ROWS, Some(&transform))?;
    let second = project(plan, x, Codec::Q1_0, ROWS, Some(&transform))?;
    let small = project(plan, x, Codec::F16, ROWS, None)?;
    let weights = plan.vector(ROWS * TAPS, 0.0, 1.0);
    let convolved = plan.builder.conv(first, Conv { taps: TAPS, weights, bias: None })?;
    let gated = plan.builder.mul(convolved, second)?;
    plan.builder.add(gated, small)
}

/// A SwiGLU block with its norm and its residual, or an MoE layer of such.
#[derive(Clone, Copy)]
struct GatedBlock {
    codec: Codec,
    block_len: usize,
    norm: NormKind,
    /// This is 0 for a dense block.
    experts: usize,
    /// Whether the matrices of one width have one transform. Otherwise each has its own, but the second expert's none.
    shares_basis: bool,
}

const DENSE: GatedBlock =
    GatedBlock { codec: Codec::F16, block_len: 1, norm: NormKind::Rms, experts: 0, shares_basis: true };

impl GatedBlock {
    fn add_ops(&self, plan: &mut RandomPlan) -> Result<Value> {
        const HIDDEN_SIZE: usize = 256;
        const INTERMEDIATE_SIZE: usize = 384;
        let x = plan.input(HIDDEN_SIZE, 1.0)?;
        let mut route = None;
        if self.experts > 0 {
            let scores = plan.input(self.experts, 2.0)?;
            let settings = Route::softmax(2);
            route = Some(plan.builder.route(scores, settings)?);
        }
        let norm = plan.norm(self.norm, HIDDEN_SIZE);
        let normed = plan.builder.norm(x, norm)?;
        let hidden_basis = plan.transform(HIDDEN_SIZE, self.block_len)?;
        let intermediate_basis = plan.transform(INTERMEDIATE_SIZE, self.block_len)?;

        let gate = self.project(plan, normed, route, INTERMEDIATE_SIZE, &hidden_basis)?;
        let up = self.project(plan, normed, route, INTERMEDIATE_SIZE, &hidden_basis)?;
        let gate = plan.builder.activate(gate, Activation::Silu)?;
        let gated = plan.builder.mul(gate, up)?;
        let mut down = self.project(plan, gated, route, HIDDEN_SIZE, &intermediate_basis)?;
        if let Some(route) = route {
            down = plan.builder.combine(down, route)?;
        }
        plan.builder.add(x, down)
    }

    fn project(
        &self,
        plan: &mut RandomPlan,
        x: Value,
        route: Option<Value>,
        rows: usize,
        shared: &InputTransform,
    ) -> Result<Value> {
        let cols = shared.width();
        let mut weights: Vec<WeightId> = Vec::new();
        for expert in 0..self.experts.max(1) {
            let transform = match (self.shares_basis, expert) {
                (true, _) => Some(shared.clone()),
                (false, 1) => None,
                (false, _) => Some(plan.transform(cols, self.block_len)?),
            };
            weights.push(plan.weight_in_basis(self.codec, rows, cols, transform.as_ref())?);
        }
        match route {
            Some(route) => plan.builder.experts(x, route, weights),
            None => plan.builder.linear(x, weights[0], None),
        }
    }
}
