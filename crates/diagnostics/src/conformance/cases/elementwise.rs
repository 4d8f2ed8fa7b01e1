//! Ops that work on each row by itself with no matmul: activations, norms and sums. Their kind is `rows`.

use super::tolerance::EXACT;
use crate::conformance::Case;
use lowbeam_codec::Codec;
use lowbeam_plan::{Activation, ClampedSwiglu, Index, NormKind};

pub fn cases() -> Vec<Case> {
    use Activation::*;
    let mut cases = Vec::new();
    for activation in [Silu, GeluTanh, GeluErf, Sigmoid, Softplus, ReluSquared, Softcap(5.0), Scale(0.3)] {
        // At the wider spread, a careless exponential overflows.
        for spread in [4.0, 1e5] {
            cases.push(Case::of_ops(format!("rows {activation:?} within {spread}"), EXACT, move |plan| {
                let x = plan.input(45, spread)?;
                plan.builder.activate(x, activation)
            }));
        }
    }
    cases.push(gated_norm(NormKind::Rms, 1100, 1100));
    cases.push(gated_norm(NormKind::Layer, 75, 75));
    cases.push(gated_norm(NormKind::Rms, 24, 72));
    cases.push(Case::of_ops("rows times a gate for each head", EXACT, |plan| {
        let x = plan.input(47 * 27, 1.0)?;
        let gates = plan.input(47, 1.0)?;
        plan.builder.mul(x, gates)
    }));
    cases.push(Case::of_ops("rows by position", EXACT, |plan| {
        let x = plan.input(40, 0.2)?;
        let table = plan.weight(Codec::F32, 256, 40)?;
        let positions = plan.builder.embed(table, Index::Position, 1.0)?;
        plan.builder.add(x, positions)
    }));
    cases.push(Case::of_ops("rows of a scaled sum of slices", EXACT, |plan| {
        let x = plan.input(150, 2.0)?;
        let aligned = plan.builder.slice(x, 8..48)?;
        let unaligned = plan.builder.slice(x, 101..141)?;
        let sum = plan.builder.add(aligned, unaligned)?;
        plan.builder.activate(sum, Scale(0.3))
    }));
    for spread in [4.0, 1e5] {
        cases.push(Case::of_ops(format!("rows of a clamped SwiGLU within {spread}"), EXACT, move |plan| {
            let gate = plan.input(555, spread)?;
            let up = plan.input(555, spread)?;
            plan.builder.clamped_swiglu(gate, up, ClampedSwiglu { alpha: 1.702, limit: 2.0 })
        }));
    }
    cases
}

/// `norm(x) · gate + residual`, where the norm is of each run of `norm_len` numbers in a row of `width`.
fn gated_norm(kind: NormKind, norm_len: usize, width: usize) -> Case {
    Case::of_ops(format!("rows {kind:?} norm of {norm_len} in {width}"), EXACT, move |plan| {
        let residual = plan.input(width, 1.0)?;
        let gate = plan.input(width, 1.0)?;
        let x = plan.input(width, 1e5)?;
        let norm = plan.norm(kind, norm_len);
        let normed = plan.builder.norm(x, norm)?;
        let gated = plan.builder.mul(normed, gate)?;
        plan.builder.add(residual, gated)
    })
}
