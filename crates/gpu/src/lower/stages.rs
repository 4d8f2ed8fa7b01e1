//! Walks a model's stages, and lowers each.

use super::context::Lowering;
use super::launch::{Lowered, StepAddresses};
use super::{attention, indexer, matmul, moe, recurrent, rows, streams};
use crate::kernel::args::{Gather, TimestampArgs};
use crate::kernel::{Source, Spec, Target, generate};
use crate::load::{DeviceModel, LoadedStage, NullMemory};
use crate::schedules::Schedules;
use crate::step::{Bucket, GraphKey};
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{Capacity, Plan, Result};

/// The launches of the steps that have this key. If `deterministic`, a row's bits will not depend on its batch.
pub fn lower(
    model: &DeviceModel,
    schedules: &Schedules,
    deterministic: bool,
    key: &GraphKey,
    addresses: StepAddresses,
) -> Result<Lowered> {
    let is_profiled = addresses.timestamps.is_some();
    let mut lowering = Lowering::new(model, schedules, deterministic, key, addresses);
    attention::rope_tables(&mut lowering)?;

    for index in key.stages.start..key.stages.end.min(model.stages.len()) {
        let out = model.stages[index].stage.outputs()[0];
        for run in key.runs_of(index) {
            let (plan, loaded) = match model.skills.get(&run.skill) {
                Some(skill) => (&skill.plan, &skill.stages[&index]),
                None => (&model.plan, &model.stages[index]),
            };
            lowering.enter(plan, &key.slices[run.slice]);
            if plan.runs(out, key.drafting) && plan.holds(out) && lowering.tokens(out) > 0 {
                lower_stage(&mut lowering, loaded)?;
            }
        }
    }

    lowering.enter(&model.plan, &key.slices[0]);
    if lowering.bucket.samples {
        rows::sample(&mut lowering, model.plan.logits(key.drafting))?;
    }
    if is_profiled {
        // Each kernel notes when it begins, so it takes one more to close the last interval.
        let args = TimestampArgs { batch: lowering.batch() };
        lowering.launch("end", Spec::Timestamp, args, |_| [1; 3])?;
    }
    Ok(lowering.finish())
}

fn lower_stage(lowering: &mut Lowering, loaded: &LoadedStage) -> Result<()> {
    lowering.banks = [0; 2];
    lowering.cache_region = loaded.cache_region;
    match &loaded.stage {
        Stage::Input { .. } | Stage::NgramEmbed { .. } => Ok(()),
        Stage::Spread(fused) => streams::spread(lowering, loaded, fused),
        Stage::StreamNorm { x, norm, out } => streams::norm(lowering, loaded, *x, norm, *out),
        Stage::Mix { x, gates, out, .. } => streams::mix(lowering, loaded, *x, *gates, *out),
        Stage::StreamGate { a, b, out } => streams::gate(lowering, *a, *b, *out),
        Stage::SelectBlocks { q, k, indexer, out } => indexer::select_blocks(lowering, loaded, [*q, *k, *out], indexer),
        Stage::Embed { table, index, scale, out } => rows::embed(lowering, loaded, *table, *index, *scale, *out),
        Stage::ImageFeatures { start, out, .. } => rows::image_features(lowering, *start, *out),
        Stage::Elementwise(stage) => rows::elementwise(lowering, stage, loaded.norm),
        Stage::Gather { x, out } => rows::gather(lowering, *x, Gather::Outputs, *out),
        Stage::Slice { x, start, out } => rows::slice(lowering, *x, *start, *out),
        Stage::Regroup { out, .. } if lowering.views.get(*out).is_some() => Ok(()),
        Stage::Regroup { x, tail, regroup, out } => rows::regroup(lowering, *x, *tail, *regroup, *out),
        Stage::HeadRoute { out } => rows::head_route(lowering, *out),
        Stage::MtpHidden { x, out } => rows::gather(lowering, *x, Gather::MtpHidden, *out),
        Stage::Projections(fused) => matmul::projections(lowering, loaded, fused),
        Stage::Rope { x, rope, out } => attention::rope(lowering, *x, rope, *out),
        Stage::Attention(fused) => attention::attention(lowering, loaded, fused),
        Stage::Conv { x, conv, activation, out } => recurrent::conv(lowering, loaded, *x, conv, *activation, *out),
        Stage::Delta(fused) => recurrent::delta_rule(lowering, loaded, fused),
        Stage::Route { scores, route, out } => moe::route(lowering, loaded, *scores, route, *out),
        Stage::ExpertEpilogue(stage) => rows::expert_epilogue(lowering, loaded, stage),
        Stage::Combine { x, route, plus, out } => moe::combine(lowering, *x, *route, *plus, *out),
    }
}

/// The source of each kernel that a plan launches in steps of these sizes, with any images. It needs no GPU.
pub fn sources(plan: &Plan, target: &Target, deterministic: bool, buckets: &[Bucket]) -> Result<Vec<Source>> {
    let rows = buckets.iter().map(|bucket| bucket.rows).max().unwrap_or(1);
    let capacity = Capacity { rows, outputs: rows, context: 4096, pages: 1, window_pages: 1, slots: 1 };
    let model = DeviceModel::load(plan, capacity, target, &mut NullMemory)?;
    let schedules = Schedules::new(*target);
    let mut sources = Vec::new();
    for &bucket in buckets {
        let mut key = GraphKey::from(bucket);
        key.has_images = plan.image_width() > 0;
        let lowered = lower(&model, &schedules, deterministic, &key, StepAddresses::default())?;
        sources.extend(lowered.launches.iter().map(|launch| generate(&launch.spec, &launch.schedule, target)));
    }
    Ok(sources)
}
