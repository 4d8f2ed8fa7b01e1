//! A stage that is ready to run, and the call of its kernel.

use super::cache::CacheStore;
use crate::ops::{AttentionWorkspace, DeltaMode, PackedConv, ProjectionWorkspace, StageContext};
use crate::simd::Simd;
use crate::weights::ExpertCache;
use lowbeam_plan::{Value, stage::Stage};

pub struct CompiledStage {
    pub stage: Stage,
    /// Its place among the plan's stages. A skill's version of a stage has the same, and so the same cache.
    index: usize,
    /// One of its outputs, all of which have the same rows.
    pub out: Value,
    /// The repacked kernel, if it is a convolution.
    conv: Option<PackedConv>,
}

/// The memory that stages reuse from layer to layer and from step to step.
pub struct Workspaces {
    projections: ProjectionWorkspace,
    attention: AttentionWorkspace,
}

impl Workspaces {
    pub fn new(expert_cache: ExpertCache) -> Self {
        Self { projections: ProjectionWorkspace::new(expert_cache), attention: AttentionWorkspace::default() }
    }
}

impl CompiledStage {
    pub fn new(index: usize, stage: Stage) -> Self {
        let conv = if let Stage::Conv { conv, .. } = &stage { Some(PackedConv::new(conv)) } else { None };
        Self { out: stage.outputs()[0], stage, index, conv }
    }

    pub fn run<S: Simd>(
        &self,
        context: &mut StageContext<S>,
        cache: &CacheStore,
        workspaces: &mut Workspaces,
        delta_mode: DeltaMode,
    ) {
        match &self.stage {
            Stage::Input { .. } | Stage::NgramEmbed { .. } => {}
            Stage::Spread(stage) => context.spread(stage),
            Stage::Mix { x, gates, scales, out } => context.mix(*x, *gates, scales, *out),
            Stage::StreamNorm { x, norm, out } => context.stream_norm(*x, norm, *out),
            &Stage::StreamGate { a, b, out } => context.stream_gate(a, b, out),
            &Stage::SelectBlocks { q, k, ref indexer, out } => {
                context.select_blocks([q, k, out], indexer, cache.layer(self.index), &mut workspaces.attention);
            }
            &Stage::Embed { table, index, scale, out } => context.embed(table, index, scale, out),
            &Stage::ImageFeatures { start, out, .. } => context.image_features(start, out),
            Stage::Rope { x, rope, out } => context.rope(*x, rope, *out),
            Stage::Elementwise(stage) => context.elementwise(stage),
            Stage::Projections(stage) => context.projections(stage, &mut workspaces.projections),
            Stage::Attention(stage) => context.attention(stage, cache.layer(self.index), &mut workspaces.attention),
            &Stage::Conv { x, activation, out, .. } => {
                let conv = self.conv.as_ref().expect("a convolution is packed with its stage");
                context.conv(x, conv, activation, out, cache.layer(self.index));
            }
            Stage::Delta(stage) => context.delta_rule(stage, cache.layer(self.index), delta_mode),
            &Stage::Slice { x, start, out } => context.slice(x, start, out),
            &Stage::Regroup { x, tail, regroup, out } => context.regroup(x, tail, regroup, out),
            &Stage::HeadRoute { out } => context.head_route(out),
            Stage::Route { scores, route, out } => context.route(*scores, route, *out),
            Stage::ExpertEpilogue(stage) => context.expert_epilogue(stage),
            &Stage::Combine { x, route, plus, out } => context.combine(x, route, plus, out),
            &Stage::Gather { x, out } => context.gather(x, out),
            &Stage::MtpHidden { x, out } => context.mtp_hidden(x, out),
        }
    }
}
