//! The device, and all that a running sequence holds on it.

use crate::{
    Drafting, Error, Result,
    kv_cache::{KvCacheManager, PrefixMatch},
    queue::Queue,
    sequence::Sequence,
    skills::SkillSlots,
};
use lowbeam_plan::{CacheMemory, Executor, Skill};
use std::sync::Arc;

/// What the scheduler shares out, and the model runner runs on. The scheduler decides who gets memory; the methods here
/// take it and give it back, so the scheduler never calls the device.
pub(crate) struct Resources {
    pub device: Box<dyn Executor>,
    pub cache: KvCacheManager,
    pub skills: SkillSlots,
    pub drafting: Drafting,
    /// The bytes of a page and of a state slot, those of a draft model included.
    pub memory: CacheMemory,
}

impl Resources {
    /// Whether a sequence would find its full-attention pages if it ran alone.
    pub fn could_hold_alone(&mut self, sequence: &Sequence) -> bool {
        self.cache.could_hold_alone(sequence.len(), self.device.as_mut())
    }

    /// Gives a sequence that is starting the block tables of a prefix that was just found.
    pub fn adopt_prefix(&mut self, sequence: &mut Sequence, prefix: PrefixMatch) {
        sequence.blocks = self.cache.adopt(prefix, sequence.origin.clone(), self.device.as_mut());
    }

    /// Reserves full-attention pages for all of a sequence's tokens, and the window pages and the state slot for its
    /// shortest next span. Says whether there were enough.
    pub fn reserve_next_token(&mut self, sequence: &mut Sequence) -> bool {
        let len = sequence.len();
        let next_end = sequence.computed_tokens() + sequence.min_span_rows();
        self.cache.reserve_pages(&mut sequence.blocks, len, self.device.as_mut())
            && self.reserve_span(sequence, next_end) == next_end
    }

    /// Reserves the window pages and the state slot for a span up to `end`, and returns the end that they allow.
    pub fn reserve_span(&mut self, sequence: &mut Sequence, end: usize) -> usize {
        self.cache.reserve_span(&mut sequence.blocks, end, self.device.as_mut())
    }

    /// Reserves memory for at most `max_tokens` of a sequence's draft tokens, and drops the others. If the model is
    /// recurrent, it returns a rollback slot for each that is kept.
    pub fn reserve_draft_tokens(&mut self, sequence: &mut Sequence, max_tokens: usize) -> Vec<u32> {
        let device = self.device.as_mut();
        let mut rollback_slots = Vec::new();
        let mut kept = 0;
        while kept < sequence.draft.tokens.len().min(max_tokens) {
            let end = sequence.tokens.len() + kept + 1;
            let has_pages = self.cache.reserve_pages(&mut sequence.blocks, end, device)
                && self.cache.reserve_span(&mut sequence.blocks, end, device) == end;
            if !has_pages {
                break;
            }
            if self.cache.layout().recurrent {
                let Some(slot) = self.cache.take_state_slot(device) else { break };
                rollback_slots.push(slot);
            }
            kept += 1;
        }
        sequence.draft.tokens.truncate(kept);
        rollback_slots
    }

    /// Puts a skill on the device and returns its slot, or `None` if the running sequences' skills leave no room.
    pub fn load_skill(&mut self, skill: &Arc<Skill>, running: &Queue) -> Result<Option<u32>> {
        let busy_slots: Vec<u32> = running.iter().filter_map(|sequence| sequence.skill_slot).collect();
        let skill_error = |error: lowbeam_plan::Error| {
            Error::Skill(error.map_cause(|cause| format!("the skill cannot be loaded: {cause}")))
        };
        self.skills.unload_dropped(self.device.as_mut()).map_err(skill_error)?;
        self.skills.load(skill, &busy_slots, self.device.as_mut()).map_err(skill_error)
    }

    /// Takes back a sequence's memory. Unless the sequence is transient, what it computed stays in the prefix cache.
    pub fn release(&mut self, sequence: &mut Sequence) {
        if sequence.is_transient {
            return self.discard(sequence);
        }
        self.cache.release_to_prefix_cache(std::mem::take(&mut sequence.blocks), &sequence.tokens);
        if let Some(model) = self.drafting.model_mut() {
            model.release_to_prefix_cache(sequence);
        }
        sequence.draft.tokens.clear();
    }

    /// Takes back a sequence's memory, and keeps nothing of what it computed.
    pub fn discard(&mut self, sequence: &mut Sequence) {
        self.cache.discard(std::mem::take(&mut sequence.blocks));
        if let Some(model) = self.drafting.model_mut() {
            model.discard(sequence);
        }
        sequence.draft.tokens.clear();
    }

    /// The error for a sequence that does not fit even when it runs alone.
    pub fn out_of_memory(&self, sequence: &Sequence) -> Error {
        let tokens = sequence.len();
        let pools = self.cache.pools();
        Error::OutOfMemory {
            tokens,
            needed: self.cache.layout().bytes_for(tokens, self.memory),
            available: pools.allocated_bytes(self.memory),
            cause: pools.last_refusal().map(ToString::to_string).unwrap_or_default(),
        }
    }
}
