//! What each sequence keeps for speculative decoding.

use crate::{FixedDraft, prompt_lookup::PromptLookup};

/// The acceptance rate that a drafter is first assumed to have.
const INITIAL_ACCEPTANCE: f32 = 0.7;
const LEARNING_RATE: f32 = 0.08;
/// What a drafter's acceptance rate regains for each step that it sits out, so that it is tried again now and then.
const RECOVERY_PER_STEP: f32 = 0.004;

/// A sequence's draft tokens, and how well drafting has gone for it. The *drafter* is the MTP head or the draft model.
pub(crate) struct DraftState {
    /// The draft tokens that its next step is to verify.
    pub tokens: Vec<u32>,
    /// Whether those came from the drafter, and not from prompt lookup or the request.
    pub is_from_drafter: bool,
    /// Whether drafting would pay for it. The host must then see each of its tokens before the next step.
    pub wants_to_draft: bool,
    /// The draft tokens that came with the request.
    pub fixed: Option<FixedDraft>,
    pub lookup: PromptLookup,
    /// A moving average of the chance that one more of the drafter's tokens is accepted.
    drafter_acceptance: f32,
}

impl DraftState {
    pub fn new(fixed: Option<FixedDraft>) -> Self {
        Self {
            tokens: Vec::new(),
            is_from_drafter: false,
            wants_to_draft: false,
            fixed,
            lookup: PromptLookup::new(),
            drafter_acceptance: INITIAL_ACCEPTANCE,
        }
    }

    pub fn drafter_acceptance(&self) -> f32 {
        self.drafter_acceptance
    }

    /// Learns from a step that accepted the first `accepted` of the draft tokens, and clears them.
    pub fn record_verification(&mut self, accepted: usize) {
        if self.is_from_drafter {
            // The tokens after the first rejected one tell nothing.
            for index in 0..self.tokens.len().min(accepted + 1) {
                let observed = if index < accepted { 1.0 } else { 0.0 };
                self.drafter_acceptance += LEARNING_RATE * (observed - self.drafter_acceptance);
            }
        }
        self.tokens.clear();
    }

    /// Notes a step in which the drafter would not pay. A low acceptance rate then creeps back up to the initial one.
    pub fn record_idle_drafter(&mut self) {
        if self.drafter_acceptance < INITIAL_ACCEPTANCE {
            self.drafter_acceptance = (self.drafter_acceptance + RECOVERY_PER_STEP).min(INITIAL_ACCEPTANCE);
        }
    }
}
