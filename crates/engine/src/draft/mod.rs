//! Speculative decoding: who proposes a sequence's draft tokens, and how many.
//!
//! A step runs the draft tokens as further rows and samples after each, just as single steps would, with the same
//! random numbers. The samples count up to the first that differs from its draft token. So drafting changes how many
//! steps an answer takes, and nothing of the answer.

mod greedy;
mod model;
mod mtp_head;

pub use model::DraftModel;

use crate::{kv_cache::KvCacheManager, queue::Queue, sequence::Sequence, span::SubmittedSpan};
use lowbeam_plan::{Executor, MAX_DRAFT, Result, RowCosts};

/// The speed-up that drafting must promise, since the estimates are rough.
const MIN_SPEEDUP: f32 = 1.04;

/// The sources of draft tokens, and what they cost. The default proposes none.
///
/// The costs are estimates and not timings, so that a request takes the same steps on every run.
#[derive(Default)]
pub struct Drafting {
    /// Whether to draft by prompt lookup, which copies from the sequence's own earlier tokens.
    pub lookup: bool,
    pub drafter: Option<Drafter>,
    /// What the rows of draft tokens add to a step of the model.
    pub row_costs: RowCosts,
    /// What a step of the drafter costs, as a share of a one-row step of the model.
    pub drafter_cost: f32,
}

/// A network that proposes draft tokens.
pub enum Drafter {
    /// The plan's own multi-token prediction (MTP) head.
    Head,
    /// A smaller model with the same tokens.
    Model(Box<DraftModel>),
}

/// The number of draft tokens that a sequence wants from the drafter.
#[derive(Clone, Copy)]
struct DraftRequest {
    /// The sequence's index in the running queue.
    index: usize,
    /// This is at least 1.
    length: usize,
}

/// A number of draft tokens, and how much faster it promises to be than plain decoding.
struct DraftEstimate {
    length: usize,
    speedup: f32,
}

impl Drafting {
    pub(crate) fn model_mut(&mut self) -> Option<&mut DraftModel> {
        match &mut self.drafter {
            Some(Drafter::Model(model)) => Some(model),
            _ => None,
        }
    }

    /// Whether each step must be collected before the next is built, because drafting starts from its tokens.
    pub(crate) fn needs_latest_tokens(&self, running: &Queue) -> bool {
        matches!(self.drafter, Some(Drafter::Head)) || running.iter().any(|sequence| sequence.draft.wants_to_draft)
    }

    /// Proposes draft tokens for the sequences of a step that has just been collected. `cache` and `device` are the
    /// model's.
    pub(crate) fn propose(
        &mut self,
        spans: &[SubmittedSpan],
        running: &mut Queue,
        cache: &mut KvCacheManager,
        device: &mut dyn Executor,
    ) -> Result<()> {
        let batch_size = spans.iter().filter(|span| span.has_next_token).count();
        let mut requests = Vec::new();
        for span in spans.iter().filter(|span| span.has_next_token && span.outcome.is_none()) {
            let Some(index) = running.index_of(span.id) else { continue };
            let sequence = &mut running.as_mut_slice()[index];
            if sequence.logits_from.is_none()
                && let Some(length) = self.choose_source(sequence, batch_size)
            {
                requests.push(DraftRequest { index, length });
            }
        }
        match &mut self.drafter {
            Some(Drafter::Head) => mtp_head::draft(spans, &requests, running, cache, device),
            Some(Drafter::Model(model)) => model.draft(requests, running.as_mut_slice(), cache.layout().vocabulary),
            None => Ok(()),
        }
    }

    /// Chooses the source of draft tokens for a sequence that has just got a token. Those of its request or of prompt
    /// lookup are set at once. If the drafter promises more, this returns the number of tokens to ask of it.
    fn choose_source(&self, sequence: &mut Sequence, batch_size: usize) -> Option<usize> {
        let is_next_step_submitted = sequence.computed_tokens() == sequence.tokens.len();
        let answer_len = sequence.tokens.len() - sequence.prompt_len;
        // A step makes one token more than it accepts draft tokens.
        let room_in_answer = sequence.max_tokens.saturating_sub(answer_len + 1);
        let room_in_context = sequence.context.saturating_sub(sequence.tokens.len());
        let max_length = MAX_DRAFT.min(room_in_answer).min(room_in_context);

        let draft = &mut sequence.draft;
        if self.lookup {
            draft.lookup.update(&sequence.tokens, sequence.prompt_len);
        }
        let by_lookup = self.best_length(draft.lookup.acceptance_rates().take(max_length), 0.0, batch_size);
        let max_drafter_length = if self.drafter.is_some() { max_length } else { 0 };
        let drafter_rates = std::iter::repeat_n(draft.drafter_acceptance(), max_drafter_length);
        let by_drafter = self.best_length(drafter_rates, self.drafter_cost, batch_size);

        draft.wants_to_draft = draft.fixed.is_some() || by_lookup.length > 0 || by_drafter.length > 0;
        if by_drafter.length == 0 {
            draft.record_idle_drafter();
        }
        if is_next_step_submitted {
            return None;
        }

        draft.is_from_drafter = draft.fixed.is_none() && by_drafter.speedup > by_lookup.speedup;
        if draft.is_from_drafter {
            draft.tokens.clear();
            return Some(by_drafter.length);
        }
        draft.tokens = match &draft.fixed {
            Some(fixed) => fixed.answer.iter().skip(answer_len).take(max_length.min(fixed.length)).copied().collect(),
            None => draft.lookup.propose(&sequence.tokens, by_lookup.length),
        };
        None
    }

    /// The number of draft tokens that makes the most tokens for the time, if all sequences of a batch do alike.
    ///
    /// `acceptance_rates` has, for each draft token that may be proposed, the chance that it is accepted if those
    /// before it are. `token_cost` is what proposing one costs, as a share of a step.
    fn best_length(
        &self,
        acceptance_rates: impl Iterator<Item = f32>,
        token_cost: f32,
        batch_size: usize,
    ) -> DraftEstimate {
        let mut best = DraftEstimate { length: 0, speedup: MIN_SPEEDUP };
        let mut chance_of_all = 1.0;
        let mut expected_tokens = 1.0;
        for (length, rate) in (1..).zip(acceptance_rates) {
            chance_of_all *= rate;
            expected_tokens += chance_of_all;
            let verification_cost = self.step_cost(batch_size * (length + 1)) / self.step_cost(batch_size);
            let speedup = expected_tokens / (verification_cost + token_cost * length as f32);
            if speedup > best.speedup {
                best = DraftEstimate { length, speedup };
            }
        }
        best
    }

    /// What a step of the model costs, where a step of one row costs 1.
    fn step_cost(&self, rows: usize) -> f32 {
        if rows > 1 { 1.0 + self.row_costs.fixed + self.row_costs.per_row * (rows - 1) as f32 } else { 1.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_grow_with_their_acceptance_rate_and_vanish_where_they_lose() {
        let drafting = Drafting { row_costs: RowCosts { fixed: 0.0, per_row: 0.2 }, ..Drafting::default() };
        let length = |rate, token_cost, batch_size| {
            drafting.best_length(std::iter::repeat_n(rate, MAX_DRAFT), token_cost, batch_size).length
        };
        assert_eq!([0.1, 0.5, 0.8, 0.95].map(|rate| length(rate, 0.0, 1)), [0, 1, 4, 7]);
        assert_eq!(length(0.8, 0.7, 1), 0, "the drafter is too slow");
        assert_eq!(length(0.8, 0.0, 32), 0, "the batch is too large");
    }
}
