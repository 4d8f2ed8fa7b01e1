//! All about a step that its launches depend on. Steps with the same key share a CUDA graph, or a list of dispatches.
//!
//! Without skills the key is little more than a [`Bucket`]. Where skills replace some of a stage's weights, that stage
//! is launched once for each run of spans that use the same weights. Such a run is a [`Slice`] of the step, with batch
//! metadata of its own. LoRA adapters need none of that, since each row finds its own through its span.

use super::bucket::Bucket;
use crate::kernel::Target;
use crate::load::DeviceModel;
use lowbeam_plan::{Capacity, Span, Step, StepOffset};
use std::collections::BTreeSet;
use std::ops::Range;

/// The key under which a back end keeps a step's graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GraphKey {
    /// The first is the whole step.
    pub(crate) slices: Vec<Slice>,
    /// The runs of each stage that some span's skill replaces, in the order of the stages.
    runs: Vec<StageRun>,
    /// Whether the step runs the MTP head, and not the model.
    pub(crate) drafting: bool,
    /// The indices of the stages that the step runs.
    pub(crate) stages: Range<usize>,
    /// Whether some span has LoRA adapters.
    pub(crate) has_lora: bool,
    /// Whether some row is an image's token, in a step of a decoder.
    pub(crate) has_images: bool,
    /// Whether some row may lie so far on that sparse attention does not see all its keys.
    pub(crate) is_sparse: bool,
}

/// Consecutive spans that are launched together.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    /// This is `None` for the whole step.
    pub spans: Option<Range<usize>>,
    /// The step's rows and outputs that come before it.
    pub offset: StepOffset,
    pub bucket: Bucket,
    /// The word at which its batch metadata begins.
    pub first_word: usize,
}

/// One stage, for one slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StageRun {
    stage: usize,
    /// The slot of the skill whose weights it uses, or 0 for the model's.
    pub skill: u32,
    /// An index into the key's slices.
    pub slice: usize,
}

impl From<Bucket> for GraphKey {
    /// The key of a step that runs the whole model, with no skills, at any positions.
    fn from(bucket: Bucket) -> Self {
        let whole = Slice { spans: None, offset: StepOffset::default(), bucket, first_word: 0 };
        Self {
            slices: vec![whole],
            runs: Vec::new(),
            drafting: false,
            stages: 0..Step::END,
            has_lora: false,
            has_images: false,
            is_sparse: true,
        }
    }
}

impl GraphKey {
    /// Whether a back end that has graphs for these keys is to drop those with skills, which mix in endless ways.
    pub fn are_too_many<'a>(keys: impl Iterator<Item = &'a Self>, model: &DeviceModel) -> bool {
        const MAX_GRAPHS: usize = 512;
        const MAX_STEPS_IN_PARTS: usize = 32;
        // A step is cut before and after each layer's offloaded experts.
        let parts_of_a_step = 1 + 2 * model.expert_slots.layers.len();
        keys.filter(|key| key.has_skills()).count() >= MAX_GRAPHS.max(MAX_STEPS_IN_PARTS * parts_of_a_step)
    }

    pub fn of(step: &Step, model: &DeviceModel, target: &Target) -> Self {
        let mut key = Self::from(Bucket::of(step, target));
        key.drafting = step.drafting;
        key.stages = step.stages();
        key.has_images = !step.drafting && !model.is_bidirectional && step.spans.iter().any(Span::has_image_rows);
        // A model with no sparse attention keeps the key that it was lowered with as it loaded.
        let is_dense = step.spans.iter().all(|span| span.end() <= model.first_sparse_position);
        key.is_sparse = !is_dense || model.first_sparse_position == usize::MAX;

        let slots: BTreeSet<u32> = step.spans.iter().map(|span| span.skill).collect();
        let mut replaced_stages = BTreeSet::new();
        for skill in slots.iter().filter_map(|slot| model.skills.get(slot)) {
            key.has_lora |= skill.adapters != 0;
            replaced_stages.extend(skill.stages.keys().copied().filter(|stage| key.stages.contains(stage)));
        }
        for stage in replaced_stages {
            for (skill, spans) in step.runs(|slot| model.skills[&slot].stages.contains_key(&stage)) {
                let slice = key.slice_of(step, spans, target);
                key.runs.push(StageRun { stage, skill, slice });
            }
        }
        key
    }

    /// The keys of the [largest buckets](Bucket::largest), for the model and then for its MTP head. They ask the most
    /// of a device, so a back end lowers them while loading. The first decodes one sequence, if steps have outputs.
    pub fn largest(model: &DeviceModel, capacity: Capacity) -> Vec<Self> {
        let mut keys: Vec<Self> = Bucket::largest(capacity).into_iter().map(Self::from).collect();
        if model.plan.mtp_head().is_some() {
            keys.extend(keys.clone().into_iter().map(|key| Self { drafting: true, ..key }));
        }
        keys
    }

    /// Whether its launches depend on the skills that are loaded.
    pub fn has_skills(&self) -> bool {
        self.has_lora || !self.runs.is_empty()
    }

    /// How a stage runs. Unless a skill replaces it, that is once for the whole step, with the model's weights.
    pub(crate) fn runs_of(&self, stage: usize) -> Vec<StageRun> {
        let start = self.runs.partition_point(|run| run.stage < stage);
        let end = self.runs.partition_point(|run| run.stage <= stage);
        if start == end { vec![StageRun { stage, skill: 0, slice: 0 }] } else { self.runs[start..end].to_vec() }
    }

    /// The words of batch metadata that all its slices take, without the lists that follow them.
    pub(crate) fn fixed_metadata_words(&self) -> usize {
        self.slices.last().map_or(0, |last| last.first_word + last.bucket.metadata_offsets().end)
    }

    /// The index of the slice with these spans, which is added if it is new.
    fn slice_of(&mut self, step: &Step, spans: Range<usize>, target: &Target) -> usize {
        if spans.len() == step.spans.len() {
            return 0;
        }
        if let Some(index) = self.slices.iter().position(|slice| slice.spans.as_ref() == Some(&spans)) {
            return index;
        }
        let (sliced, offset) = step.slice(spans.clone());
        let bucket = Bucket::of(&sliced, target);
        self.slices.push(Slice { spans: Some(spans), offset, bucket, first_word: self.fixed_metadata_words() });
        self.slices.len() - 1
    }
}
