//! Single matmuls and embeddings, in every codec and in awkward shapes.

use super::tolerance::{BYTE, EXACT, HALF};
use crate::conformance::Case;
use crate::conformance::random_plan::RandomPlan;
use lowbeam_codec::{Codec, IntCodec, Matrix, Tensor, Trellis};
use lowbeam_plan::{Conv, Index, Result, Value, WeightRole};

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for &codec in Codec::ALL {
        let whole_blocks = |cols: usize| cols.next_multiple_of(codec.col_multiple());
        for (rows, cols) in [(64, 512), (37, whole_blocks(75)), (9, whole_blocks(13)), (130, whole_blocks(1300))] {
            cases.push(linear_case(codec, rows, cols));
        }
        cases.push(embedding(codec, whole_blocks(75)));
    }
    // This is the width of a 70B's down projection, for which a GEMV may lack the shared memory.
    cases.push(linear_case(Codec::Q4_0, 17, 28_672));
    // The last is so wide that CUDA cuts its input into slices.
    for (cols, paths, rank) in [(200, 1, 8), (200, 2, 40), (200, 1, 136), (8704, 2, 24)] {
        cases.push(binary_low_rank(cols, paths, rank));
    }
    // A back end may round the input of such a matmul more finely than others.
    for codec in [Codec::Q1g, Codec::Q1t] {
        cases.push(Case::of_ops(format!("linear {codec} before a convolution"), HALF, move |plan| {
            let matrix = plan.matrix(codec, 70, 256)?;
            project_and_convolve(plan, matrix, 2)
        }));
    }
    cases.push(Case::of_ops("linear of chosen rows", EXACT, |plan| {
        let matrix = plan.matrix(Codec::Q4tp, 90, 96)?.select_rows((0..45).rev().map(|row| 2 * row))?;
        project(plan, matrix)
    }));
    // A GPU holds one copy for both uses, in which each row has its own width.
    cases.push(Case::of_ops("linear tied to an embedding of vbit", BYTE, |plan| tied_head(plan, Codec::VbitRo, 64)));
    cases.push(Case::of_ops("linear tied to a table of trellis", BYTE, |plan| tied_head(plan, Codec::TRELLIS, 512)));
    // With no rotation, nothing is rounded and a single wrong weight shows. A GPU's last chunk is half full.
    for codec in Trellis::all().map(Codec::Trellis) {
        cases.push(Case::of_ops(format!("linear {codec} unrotated"), EXACT, move |plan| {
            let matrix = plan.matrix(codec, 21, 320)?.in_stored_basis();
            project(plan, matrix)
        }));
    }
    cases
}

fn tied_head(plan: &mut RandomPlan, codec: Codec, width: usize) -> Result<Value> {
    let table = plan.weight(codec, 70, width)?;
    let x = plan.builder.embed(table, Index::Token, 1.0)?;
    plan.builder.linear(x, table, None)
}

/// A matmul and an embedding in each integer codec, of which the usual cases have only a sample.
pub fn integer_codec_cases() -> Vec<Case> {
    let cases_of = |codec: Codec| {
        let cols = 150usize.next_multiple_of(codec.col_multiple());
        [linear_case(codec, 21, cols), embedding(codec, cols)]
    };
    IntCodec::all().map(Codec::Int).flat_map(cases_of).collect()
}

/// One matmul by a random matrix.
pub fn linear_case(codec: Codec, rows: usize, cols: usize) -> Case {
    // A blr matrix is two matmuls, and the input of the second is rounded. So is a trellis's, after its rotation.
    let tolerance = if matches!(codec, Codec::Blr | Codec::Trellis(_)) { BYTE } else { EXACT };
    Case::of_ops(format!("linear {codec} {rows}x{cols}"), tolerance, move |plan| {
        let matrix = plan.matrix(codec, rows, cols)?;
        project(plan, matrix)
    })
}

fn embedding(codec: Codec, width: usize) -> Case {
    Case::of_ops(format!("embed {codec}"), EXACT, move |plan| {
        let table = plan.weight(codec, 53, width)?;
        plan.builder.embed(table, Index::Token, 1.5)
    })
}

fn binary_low_rank(cols: usize, paths: usize, rank: usize) -> Case {
    Case::of_ops(format!("linear blr of {cols} columns, {paths} paths of rank {rank}"), BYTE, move |plan| {
        let weight = plan.builder.weight(Tensor::random_blr("weights", 150, cols, paths, rank, 3)?.matrix()?);
        let x = plan.input(cols, 1.0)?;
        plan.builder.linear(x, weight, None)
    })
}

/// Multiplies a matrix by an input that no back end needs to round.
fn project(plan: &mut RandomPlan, matrix: Matrix) -> Result<Value> {
    let x = plan.rounded_input(&matrix)?;
    let weight = plan.builder.weight(matrix);
    plan.builder.linear(x, weight, None)
}

/// The start of a delta net's layer: a projection into the recurrent state, and a convolution of its result.
pub fn project_and_convolve(plan: &mut RandomPlan, matrix: Matrix, taps: usize) -> Result<Value> {
    let channels = matrix.rows();
    let x = plan.rounded_input(&matrix)?;
    let weight = plan.builder.named_weight(matrix, WeightRole::RecurrentInput, "qkv");
    let projected = plan.builder.linear(x, weight, None)?;
    let weights = plan.vector(channels * taps, 0.0, 1.0);
    plan.builder.conv(projected, Conv { taps, weights, bias: None })
}
