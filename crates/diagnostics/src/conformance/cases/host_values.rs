//! Named inputs, which the host writes before each step, and named outputs, which it reads after.

use super::tolerance::{EXACT, HALF};
use crate::conformance::Case;
use crate::conformance::random_plan::RandomPlan;
use lowbeam_codec::Codec;
use lowbeam_plan::{Activation, NormKind, Result, Value};

const WIDTH: usize = 40;

pub fn cases() -> Vec<Case> {
    vec![
        Case::of_ops("named inputs, one of them read late", EXACT, late_input),
        Case::of_ops("named outputs inside a block", HALF, outputs_inside_a_block),
    ]
}

/// The second input is declared and read only after several stages, whose values must not take its buffer.
fn late_input(plan: &mut RandomPlan) -> Result<Value> {
    let tokens = plan.input(WIDTH, 1.0)?;
    let early = plan.builder.input("early", WIDTH)?;
    let mut x = plan.builder.add(tokens, early)?;
    for _ in 0..3 {
        let norm = plan.norm(NormKind::Rms, WIDTH);
        x = plan.builder.norm(x, norm)?;
    }
    let late = plan.builder.input("late", WIDTH)?;
    let scaled = plan.builder.mul(x, late)?;
    plan.builder.add(scaled, early)
}

/// A SwiGLU block with outputs that fusion would otherwise swallow, and later stages that could reuse their buffers.
fn outputs_inside_a_block(plan: &mut RandomPlan) -> Result<Value> {
    let x = plan.input(WIDTH, 1.0)?;
    let norm = plan.norm(NormKind::Rms, WIDTH);
    let normed = plan.builder.norm(x, norm)?;
    plan.builder.output("normed", normed)?;
    let gate = plan.linear(normed, Codec::F16, 56)?;
    plan.builder.output("gate", gate)?;
    let up = plan.linear(normed, Codec::F16, 56)?;
    let gate = plan.builder.activate(gate, Activation::Silu)?;
    let gated = plan.builder.mul(gate, up)?;
    let down = plan.linear(gated, Codec::F16, WIDTH)?;
    let x = plan.builder.add(x, down)?;
    let norm = plan.norm(NormKind::Rms, WIDTH);
    plan.builder.norm(x, norm)
}
