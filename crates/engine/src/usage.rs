//! The engine's gauges and counters, for metrics and tests.

/// What the engine holds now, and what it has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The sequences that have a sequence slot.
    pub running: usize,
    /// The sequences that are new or preempted.
    pub waiting: usize,
    /// The distinct full-attention pages of running sequences.
    pub pinned_pages: usize,
    /// The full-attention pages in use, those of the prefix cache included.
    pub pages: usize,
    /// The sliding-window pages in use, those of the prefix cache included.
    pub window_pages: usize,
    /// The slots of recurrent state in use, those of the prefix cache included.
    pub slots: usize,
    /// The sliding-window pages of running sequences. A shared page counts once for each sequence.
    pub pinned_window_pages: usize,
    /// The skills that are on the device.
    pub skills: usize,
    /// How often a skill has been put on the device.
    pub skill_loads: u64,
    pub totals: Totals,
}

/// Counts since the engine was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The steps of the model. Those of a drafter do not count.
    pub steps: u64,
    /// The tokens that those steps ran, draft tokens and recomputed ones included.
    pub rows: u64,
    /// The prompt tokens of the requests that have started.
    pub prompt_tokens: u64,
    /// Those of the prompt tokens that were found in the prefix cache.
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub preemptions: u64,
    /// The draft tokens that steps have verified.
    pub drafted_tokens: u64,
    /// Those of the draft tokens that proved right.
    pub accepted_tokens: u64,
}
