//! Lowers the end of projections whose rows are sorted by width, as vbit's are.

use super::lora::Lora;
use crate::kernel::args::{UnsortArgs, UnsortPartArgs};
use crate::kernel::{MAX_PARTS, Spec};
use crate::load::{LoadedStage, SortedProjection};
use crate::lower::context::Lowering;
use crate::lower::launch::Scratch;
use lowbeam_plan::Result;
use lowbeam_plan::stage::FusedProjections;

/// Puts the results that the stage's matmuls left in scratch memory in order, and applies their epilogues.
pub fn unsort(lowering: &mut Lowering, loaded: &LoadedStage, fused: &FusedProjections, lora: &Lora) -> Result<()> {
    let choices = lowering.plan.shape(fused.projections[0].out).choices.unwrap_or(1);
    let rows = lowering.tokens(fused.x) * choices;
    for projections in loaded.sorted_projections.chunks(MAX_PARTS) {
        let mut parts = [UnsortPartArgs::default(); MAX_PARTS];
        for (part, sorted) in parts.iter_mut().zip(projections) {
            *part = part_args(lowering, fused, lora, sorted, rows);
        }
        let widest = parts.iter().map(|part| part.width).max().unwrap_or(0);
        let args = UnsortArgs {
            batch: lowering.batch(),
            route: lowering.address_or_null(fused.route),
            count_index: lowering.count_index(fused.x),
            choices,
            parts,
        };
        lowering.launch("unsort", Spec::Unsort, args, |schedule| {
            [rows, widest.div_ceil(schedule.threads), projections.len()]
        })?;
    }
    Ok(())
}

fn part_args(
    lowering: &mut Lowering,
    fused: &FusedProjections,
    lora: &Lora,
    sorted: &SortedProjection,
    rows: usize,
) -> UnsortPartArgs {
    let projection = &fused.projections[sorted.index];
    let width = lowering.plan.shape(projection.out).width;
    let mut args = UnsortPartArgs {
        positions: sorted.positions,
        bias: sorted.bias,
        plus: lowering.address_or_null(projection.plus),
        out: lowering.address(projection.out),
        width,
        activation: projection.activation.into(),
        ..UnsortPartArgs::default()
    };
    for matrix in 0..1 + usize::from(projection.up.is_some()) {
        let side = 2 * sorted.index + matrix;
        args.results[matrix] = lowering.scratch_numbers(Scratch::SortedResults(side), rows * width);
        args.addends[matrix] = lora.addends(side).unwrap_or(0);
    }
    args
}
