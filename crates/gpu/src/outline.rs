//! All about a step that its launches depend on. Steps with one outline share a program.
//!
//! Where skills replace some of a stage's weights, that stage is launched once for each run of spans, with a frame of
//! its own. LoRAs need none of that: each row finds its own through its span.

use crate::kernel::Target;
use crate::{Bucket, DeviceModel};
use lowbeam_plan::{Step, StepOffset};
use std::collections::BTreeSet;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GraphKey {
    /// The whole step comes first.
    pub(crate) slices: Vec<Slice>,
    /// Each run of the stages that some span has its own of: the stage, the skill's slot or 0, and the slice.
    pub(crate) runs: Vec<(usize, u32, usize)>,
    pub(crate) drafting: bool,
    pub(crate) stages: Range<usize>,
    /// Whether some span has a LoRA.
    pub(crate) adapted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slice {
    /// Unless it is the whole step.
    pub spans: Option<Range<usize>>,
    /// The rows and the outputs that come before it.
    pub before: StepOffset,
    pub bucket: Bucket,
    /// The word at which its frame begins.
    pub start: usize,
}

impl From<Bucket> for GraphKey {
    fn from(bucket: Bucket) -> Self {
        let slices = vec![Slice { spans: None, before: StepOffset::default(), bucket, start: 0 }];
        Self { slices, runs: Vec::new(), drafting: false, stages: 0..usize::MAX, adapted: false }
    }
}

impl GraphKey {
    /// Skills mix in endless ways, so a back end that has this many programs drops those with skills.
    pub const MAX_CACHED_GRAPHS: usize = 512;

    pub fn of(step: &Step, model: &DeviceModel, target: &Target) -> Self {
        let slots: BTreeSet<u32> = step.spans.iter().map(|span| span.skill).collect();
        let skills = slots.iter().filter_map(|slot| model.skills.get(slot));
        let adapted = skills.clone().any(|skill| skill.adapters != 0);
        let mut outline =
            Self { drafting: step.drafting, stages: step.stages(), adapted, ..Bucket::of(step, target).into() };
        for &stage in skills
            .flat_map(|skill| skill.stages.keys())
            .filter(|at| step.stages().contains(at))
            .collect::<BTreeSet<_>>()
        {
            for (slot, spans) in step.runs(|slot| model.skills[&slot].stages.contains_key(&stage)) {
                let spans = Some(spans).filter(|spans| spans.len() < step.spans.len());
                let known = outline.slices.iter().position(|slice| slice.spans == spans);
                outline.runs.push((stage, slot, known.unwrap_or(outline.slices.len())));
                if let (None, Some(own)) = (known, spans.clone()) {
                    let (slice, before) = step.slice(own);
                    outline.slices.push(Slice {
                        spans,
                        before,
                        bucket: Bucket::of(&slice, target),
                        start: outline.words(),
                    });
                }
            }
        }
        outline
    }

    /// Whether its launches depend on the skills that are loaded.
    pub fn has_skills(&self) -> bool {
        self.adapted || !self.runs.is_empty()
    }

    /// Of all its frames, less their lists.
    pub(crate) fn words(&self) -> usize {
        self.slices.last().map_or(0, |last| last.start + last.bucket.starts()[3])
    }
}
