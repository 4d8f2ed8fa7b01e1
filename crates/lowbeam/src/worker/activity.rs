//! The engine's counters, as the public sees them.

use lowbeam_engine::Engine;
use lowbeam_plan::PAGE_TOKENS;

/// What a model is doing, and has done since it was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Activity {
    /// The generations that have a sequence slot.
    pub running: usize,
    /// Those that wait for one.
    pub waiting: usize,
    /// The sequence slots: how many generations can run at once.
    pub slots: usize,
    /// The pages of the KV cache.
    pub pages: usize,
    /// The pages that running generations hold. The others are free, or keep prefixes until they are needed.
    pub used_pages: usize,
    /// The positions in a page.
    pub page_tokens: usize,
    /// The tokens in the prompts of all generations that have started.
    pub prompt_tokens: u64,
    /// Those of them that were found in the prefix cache.
    pub cached_tokens: u64,
    /// The tokens in all answers.
    pub generated_tokens: u64,
    /// How often a generation has been preempted, and had to wait for a slot again.
    pub preemptions: u64,
    /// The steps that the device has run.
    pub steps: u64,
    /// The draft tokens that [speculative decoding](crate::Draft) has proposed.
    pub drafted_tokens: u64,
    /// Those of them that were accepted.
    pub accepted_tokens: u64,
    /// The skills (LoRA adapters or changed tensors) on the device.
    pub resident_skills: usize,
    /// How often a skill has been put there.
    pub skill_loads: u64,
}

impl Activity {
    pub(super) fn of(engine: &Engine) -> Self {
        let usage = engine.usage();
        let capacity = engine.capacity();
        // A model whose layers all have a sliding window has only the pages of that window.
        let has_full_attention = capacity.pages > 0;
        Self {
            running: usage.running,
            waiting: usage.waiting,
            slots: engine.sequence_slots(),
            pages: if has_full_attention { capacity.pages } else { capacity.window_pages },
            used_pages: if has_full_attention { usage.pinned_pages } else { usage.pinned_window_pages },
            page_tokens: PAGE_TOKENS,
            prompt_tokens: usage.totals.prompt_tokens,
            cached_tokens: usage.totals.cached_tokens,
            generated_tokens: usage.totals.generated_tokens,
            preemptions: usage.totals.preemptions,
            steps: usage.totals.steps,
            drafted_tokens: usage.totals.drafted_tokens,
            accepted_tokens: usage.totals.accepted_tokens,
            resident_skills: usage.skills,
            skill_loads: usage.skill_loads,
        }
    }
}
