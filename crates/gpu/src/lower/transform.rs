//! Lowers the input transforms of matrices that are stored in another basis.

use super::context::Lowering;
use super::launch::Scratch;
use crate::kernel::args::{NormArgs, TransformArgs};
use crate::kernel::{Spec, transform_run_cols};
use crate::load::DeviceTransform;
use lowbeam_plan::stage::FusedProjections;
use lowbeam_plan::{Result, Value};

/// The address of the scratch memory that holds the transformed input of fused projections.
pub fn input_address(lowering: &mut Lowering, fused: &FusedProjections) -> u64 {
    let choices = lowering.plan.shape(fused.projections[0].out).choices.unwrap_or(1);
    let len = lowering.tokens(fused.x) * choices * lowering.plan.shape(fused.x).width;
    lowering.scratch_numbers(Scratch::StoredBasis, len)
}

/// Normalises and transforms that input. Where the experts' transforms differ, each of a token's experts gets a row.
pub fn transform_input(
    lowering: &mut Lowering,
    fused: &FusedProjections,
    norm: NormArgs,
    transform: DeviceTransform,
) -> Result<()> {
    let input_choices = lowering.plan.shape(fused.x).choices.unwrap_or(1);
    let mut args = TransformArgs {
        x: lowering.address(fused.x),
        out: input_address(lowering, fused),
        choices: input_choices,
        norm,
        ..common_args(lowering, fused.x, transform)
    };
    if transform.differs_by_expert {
        args.route = lowering.address_or_null(fused.route);
        args.choices = lowering.plan.shape(fused.projections[0].out).choices.unwrap_or(1);
        args.copies = args.choices / input_choices;
    }
    launch(lowering, fused.x, transform, args)
}

/// Turns the rows of an embedding table that have been looked up at `stored` into the value that they stand for.
pub fn restore_rows(lowering: &mut Lowering, stored: u64, transform: DeviceTransform, out: Value) -> Result<()> {
    let args = TransformArgs {
        x: stored,
        out: lowering.address(out),
        restores: true,
        ..common_args(lowering, out, transform)
    };
    launch(lowering, out, transform, args)
}

/// The arguments for rows with the shape of `value`, with no addresses of rows, no norm and no experts.
fn common_args(lowering: &Lowering, value: Value, transform: DeviceTransform) -> TransformArgs {
    TransformArgs {
        batch: lowering.batch(),
        x: 0,
        out: 0,
        sources: transform.sources,
        route: 0,
        width: lowering.plan.shape(value).width,
        count_index: lowering.count_index(value),
        choices: 1,
        copies: 1,
        restores: false,
        scale: (transform.block_len as f32).sqrt().recip(),
        norm: NormArgs::default(),
    }
}

fn launch(lowering: &mut Lowering, value: Value, transform: DeviceTransform, args: TransformArgs) -> Result<()> {
    let block_len = transform.block_len;
    let grid = [lowering.tokens(value) * args.choices, args.width.div_ceil(transform_run_cols(block_len)), 1];
    lowering.launch(format!("transform {}", args.width), Spec::Transform { block_len }, args, |_| grid)
}
