//! Lowers the work that takes each row by itself: embeddings, elementwise ops, gathers and sampling.

use super::context::Lowering;
use super::launch::Scratch;
use super::transform;
use crate::kernel::Spec;
use crate::kernel::args::{
    ElementwiseArgs, EmbedArgs, ExpertEpilogueArgs, Gather, ImageFeaturesArgs, NormArgs, RegroupArgs, SampleArgs,
};
use crate::load::{LoadedStage, bank_of};
use lowbeam_plan::stage::{Elementwise, ExpertEpilogue};
use lowbeam_plan::{Index, Regroup, Result, Value, WeightId};

/// The columns that a thread of `embed` decodes.
const EMBED_THREAD_COLS: usize = 32;
/// The columns that a thread of `expert_epilogue` takes.
const EPILOGUE_THREAD_COLS: usize = 4;
/// The numbers that a thread of `regroup` takes.
const REGROUP_THREAD_COLS: usize = 4;
/// The size of what CUDA's `sample` finds in a row: 16 bytes for each of at most 1,024 runs.
const SAMPLE_SUMMARY_BYTES: usize = 16 * 1024;

/// Makes a launch for each piece of the table, which writes only the rows that it finds in that piece.
pub fn embed(
    lowering: &mut Lowering,
    loaded: &LoadedStage,
    table: WeightId,
    index: Index,
    scale: f32,
    out: Value,
) -> Result<()> {
    let tokens = lowering.tokens(out);
    let width = lowering.plan.shape(out).width;
    let looked_up = match loaded.table_transform {
        Some(_) => lowering.scratch_numbers(Scratch::StoredBasis, tokens * width),
        None => lowering.address(out),
    };
    for piece in &loaded.table {
        let args = EmbedArgs {
            batch: lowering.batch(),
            table: piece.address,
            sampled: lowering.model.sampled_tokens,
            out: looked_up,
            rows: piece.rows.len(),
            cols: width,
            by_position: index == Index::Position,
            scale,
            first_row: piece.rows.start,
            all_rows: lowering.plan.weights()[table.0].rows(),
        };
        lowering.banks = [bank_of(piece.address); 2];
        lowering.launch("embed", Spec::Embed(piece.layout), args, |schedule| {
            [tokens, width.div_ceil(EMBED_THREAD_COLS * schedule.threads), 1]
        })?;
    }
    match loaded.table_transform {
        Some(table_transform) => transform::restore_rows(lowering, looked_up, table_transform, out),
        None => Ok(()),
    }
}

/// `out` has the buffer of the stage's input, so a step without images needs no launch.
pub fn image_features(lowering: &mut Lowering, start: usize, out: Value) -> Result<()> {
    if !lowering.has_images {
        return Ok(());
    }
    let tokens = lowering.tokens(out);
    let width = lowering.plan.shape(out).width;
    let args = ImageFeaturesArgs { batch: lowering.batch(), x: lowering.address(out), width, start };
    lowering
        .launch("image features", Spec::ImageFeatures, args, |schedule| [tokens, width.div_ceil(schedule.threads), 1])
}

pub fn elementwise(lowering: &mut Lowering, stage: &Elementwise, norm: NormArgs) -> Result<()> {
    launch_elementwise(lowering, "elementwise", stage, norm, Gather::None, 0)
}

/// A gather is the elementwise kernel with nothing to compute.
pub fn gather(lowering: &mut Lowering, x: Value, rows: Gather, out: Value) -> Result<()> {
    launch_elementwise(lowering, "gather", &Elementwise::copy(x, out), NormArgs::default(), rows, 0)
}

/// So is a slice of the columns from `start` on.
pub fn slice(lowering: &mut Lowering, x: Value, start: usize, out: Value) -> Result<()> {
    launch_elementwise(lowering, "slice", &Elementwise::copy(x, out), NormArgs::default(), Gather::None, start)
}

fn launch_elementwise(
    lowering: &mut Lowering,
    name: &str,
    stage: &Elementwise,
    norm: NormArgs,
    gather: Gather,
    x_start: usize,
) -> Result<()> {
    let shape = lowering.plan.shape(stage.out);
    let choices = shape.choices.unwrap_or(1);
    // One team must have all the columns that a norm spans.
    let block_cols = stage.norm.as_ref().map_or(lowering.profile().elementwise_block_cols, |norm| norm.weight.len());
    let args = ElementwiseArgs {
        batch: lowering.batch(),
        x: lowering.address(stage.x),
        times: lowering.address_or_null(stage.times),
        plus: lowering.address_or_null(stage.plus),
        out: lowering.address(stage.out),
        width: shape.width,
        x_width: lowering.plan.shape(stage.x).width,
        x_start,
        run: block_cols,
        times_run: stage.times.map_or(1, |times| shape.width / lowering.plan.shape(times).width),
        count_index: lowering.count_index(stage.out),
        choices,
        gather,
        scale: stage.scale.unwrap_or(1.0),
        norm,
        activation: stage.activation.into(),
    };
    let rows = lowering.tokens(stage.out) * choices;
    lowering.launch(name, Spec::Elementwise { block_cols }, args, |schedule| {
        [rows, shape.width.div_ceil(block_cols * schedule.teams()), 1]
    })
}

pub fn regroup(lowering: &mut Lowering, x: Value, tail: Option<Value>, regroup: Regroup, out: Value) -> Result<()> {
    let inputs = RegroupArgs {
        x: lowering.address(x),
        tail: lowering.address_or_null(tail),
        x_dim: regroup.x_dim,
        x_start: regroup.start,
        tail_dim: regroup.tail_dim,
        ..RegroupArgs::default()
    };
    launch_regroup(lowering, "regroup", inputs, out)
}

/// The same kernel writes the route of heads, when it has no input.
pub fn head_route(lowering: &mut Lowering, out: Value) -> Result<()> {
    launch_regroup(lowering, "head route", RegroupArgs::default(), out)
}

fn launch_regroup(lowering: &mut Lowering, name: &str, inputs: RegroupArgs, out: Value) -> Result<()> {
    let shape = lowering.plan.shape(out);
    let width = shape.choices.unwrap_or(1) * shape.width;
    let tokens = lowering.tokens(out);
    let args = RegroupArgs { batch: lowering.batch(), out: lowering.address(out), width, ..inputs };
    lowering.launch(name, Spec::Regroup, args, |schedule| {
        [tokens, width.div_ceil(REGROUP_THREAD_COLS * schedule.threads), 1]
    })
}

pub fn expert_epilogue(lowering: &mut Lowering, loaded: &LoadedStage, stage: &ExpertEpilogue) -> Result<()> {
    let shape = lowering.plan.shape(stage.out);
    let choices = shape.choices.unwrap_or(1);
    let [bias, up_bias] = loaded.expert_biases;
    let mut args = ExpertEpilogueArgs {
        batch: lowering.batch(),
        x: lowering.address(stage.x.x),
        bias,
        up_bias,
        route: lowering.address_or_null(stage.route),
        out: lowering.address(stage.out),
        width: shape.width,
        count_index: lowering.count_index(stage.out),
        choices,
        ..ExpertEpilogueArgs::default()
    };
    if let Some((up, swiglu)) = &stage.up {
        args.up = lowering.address(up.x);
        args.alpha = swiglu.alpha;
        args.limit = swiglu.limit;
    }
    let rows = lowering.tokens(stage.out) * choices;
    lowering.launch("expert epilogue", Spec::ExpertEpilogue, args, |schedule| {
        [rows, shape.width.div_ceil(EPILOGUE_THREAD_COLS * schedule.threads), 1]
    })
}

/// Samples a token from each row of logits.
pub fn sample(lowering: &mut Lowering, logits: Value) -> Result<()> {
    let model = lowering.model;
    let profile = lowering.profile();
    let rows = lowering.bucket.outputs;
    let vocabulary = model.plan.output_width();
    // Few rows fill the device only if several blocks share each.
    let slices_to_fill = (profile.sample_blocks_per_sm * lowering.target.multiprocessors).div_ceil(rows);
    let slices = vocabulary.div_ceil(profile.sample_slice_cols).min(profile.max_sample_slices).min(slices_to_fill);
    let summary_bytes = if profile.has_grid_fence { SAMPLE_SUMMARY_BYTES * rows } else { 0 };
    let args = SampleArgs {
        batch: lowering.batch(),
        params: lowering.metadata_address(lowering.bucket.metadata_offsets().samples),
        logits: model.address(logits),
        summaries: lowering.scratch(Scratch::Partials, summary_bytes),
        counters: lowering.scratch_numbers(Scratch::Counters, rows),
        sampled: model.sampled_tokens,
        width: vocabulary,
    };
    lowering.launch("sample", Spec::Sample, args, |_| [rows, slices, 1])
}
