//! The pieces in which a model is given to devices: the embedding, each layer, and the head with any MTP head.
//!
//! These *sections* are numbered in that order, so layer `n` is section `n + 1`. The routed experts of a layer may lie
//! on another device than the rest of it.

use crate::memory::{cache_bytes, weight_bytes};
use lowbeam_plan::{Backend, Plan, Section, stage::Stage};

pub const EMBEDDING: usize = 0;

/// What a stage belongs to.
#[derive(Clone, Copy)]
pub struct StageSection {
    pub section: usize,
    /// Whether the stage belongs to its layer's routed experts.
    pub is_experts: bool,
}

/// The memory that a section needs on a device, for its weights and its cache.
#[derive(Clone, Copy, Default)]
pub struct SectionBytes {
    /// All but the routed experts.
    pub dense: usize,
    pub experts: usize,
}

/// The section of each stage of a plan.
pub struct Sections {
    pub layer_count: usize,
    pub by_stage: Vec<StageSection>,
}

impl Sections {
    pub fn new(plan: &Plan, stages: &[Stage]) -> Self {
        let layer_count = plan.layer_count();
        let chooses_experts = |route| !plan.is_head_route(route);
        let section_of = |stage: &Stage| {
            let is_routed = matches!(stage, Stage::ExpertEpilogue(_) | Stage::Combine { .. })
                || matches!(stage, Stage::Projections(projections) if projections.route.is_some_and(chooses_experts));
            match plan.section(stage.outputs()[0]) {
                Section::Embedding => StageSection { section: EMBEDDING, is_experts: false },
                Section::Layer(layer) => StageSection { section: layer + 1, is_experts: is_routed },
                Section::LmHead | Section::MtpHead => StageSection { section: layer_count + 1, is_experts: false },
            }
        };
        Self { layer_count, by_stage: stages.iter().map(section_of).collect() }
    }

    /// The number of sections, with the embedding and the head.
    pub fn count(&self) -> usize {
        self.layer_count + 2
    }

    pub fn has_experts(&self) -> bool {
        self.by_stage.iter().any(|stage| stage.is_experts)
    }

    /// About what each section needs on a device, with a cache for so many tokens.
    pub fn bytes(&self, plan: &Plan, stages: &[Stage], device: &dyn Backend, cache_tokens: usize) -> Vec<SectionBytes> {
        let mut sections = vec![SectionBytes::default(); self.count()];
        for (stage, &StageSection { section, is_experts }) in stages.iter().zip(&self.by_stage) {
            let bytes =
                weight_bytes(plan, std::slice::from_ref(stage), device) + cache_bytes(plan, stage, cache_tokens);
            if is_experts {
                sections[section].experts += bytes;
            } else {
                sections[section].dense += bytes;
            }
        }
        sections
    }

    /// Says in words what one member holds, as in "the embedding, layers 0 to 17".
    pub fn describe(&self, stage_owners: &[usize], member: usize) -> String {
        let mut has_embedding = false;
        let mut has_head = false;
        let mut layers = Vec::new();
        let mut expert_layers = Vec::new();
        for (stage, &owner) in self.by_stage.iter().zip(stage_owners) {
            if owner != member {
                continue;
            }
            match stage.section {
                EMBEDDING => has_embedding = true,
                section if section > self.layer_count => has_head = true,
                section if stage.is_experts => expert_layers.push(section - 1),
                section => layers.push(section - 1),
            }
        }
        expert_layers.retain(|layer| !layers.contains(layer));

        let phrases = [
            has_embedding.then(|| "the embedding".into()),
            describe_layers(&layers),
            describe_layers(&expert_layers).map(|layers| format!("the experts of {layers}")),
            has_head.then(|| "the head".into()),
        ];
        phrases.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

/// Names the range that some layers cover, if there are any. They are in order, and may repeat.
pub fn describe_layers(layers: &[usize]) -> Option<String> {
    let first = layers.first()?;
    let last = layers.last()?;
    Some(if first < last { format!("layers {first} to {last}") } else { format!("layer {first}") })
}
