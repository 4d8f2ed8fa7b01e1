//! A sequence's part of a step: as the scheduler plans it, and as the model runner has submitted it.

use crate::{Ending, Result, sequence::SequenceId};
use std::ops::Range;

/// The size of a span, without its draft tokens.
#[derive(Clone, Copy)]
pub(crate) struct SpanSize {
    /// The tokens that it runs.
    pub rows: usize,
    /// How many of its last tokens need logits.
    pub outputs: usize,
}

/// What the scheduler gives a sequence in the next step. The sequence's draft tokens come on top of `size`.
pub(crate) struct ScheduledSpan {
    /// The sequence's index in the running queue.
    pub index: usize,
    pub size: SpanSize,
    /// For a recurrent model, the state slots that get the state before each draft token.
    pub rollback_slots: Vec<u32>,
}

/// The record of a span whose step has been submitted. It names its sequence by id, since that may be preempted or end
/// before the step's outputs are collected.
pub(crate) struct SubmittedSpan {
    pub id: SequenceId,
    /// The row of the step at which it starts.
    pub first_row: usize,
    /// The positions in the sequence that it computes, without its draft tokens.
    pub positions: Range<usize>,
    /// Its outputs among the step's, without those of its draft tokens, which follow them.
    pub outputs: Range<usize>,
    /// The number of draft tokens that it verifies.
    pub draft_tokens: usize,
    /// For a recurrent model, the state slots that get the state before each draft token.
    pub rollback_slots: Vec<u32>,
    /// Set when the step is collected: whether the span had outputs, and the token that follows it is known.
    pub has_next_token: bool,
    /// Set when the step is collected, if the request ends with it.
    pub outcome: Option<Result<Ending>>,
}
