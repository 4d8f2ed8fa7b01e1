//! Admission: moves waiting sequences to the running queue in order of rank, preempting those with a weaker claim.

use super::Scheduler;
use crate::{
    Result,
    kv_cache::{KvCacheManager, PrefixMatch, common_prefix_len, page_start},
    resources::Resources,
    sequence::{Rank, Sequence, SequenceId},
};
use lowbeam_plan::PAGE_TOKENS;

/// What became of a waiting sequence.
enum Admission {
    Started,
    /// It has room, but waits for a prefix that an older sequence is computing. A slot is kept for it in this step.
    Deferred,
    Blocked(Shortage),
}

/// What a waiting sequence lacks.
#[derive(Clone, Copy)]
enum Shortage {
    SequenceSlot,
    Memory,
    /// The device has no room for its skill beside those in use.
    SkillSlot,
}

impl Scheduler {
    /// Starts as many waiting sequences as there is room for, each with the pages for all of its tokens.
    pub(super) fn admit_waiting(&mut self, resources: &mut Resources) {
        // A sequence that has just been preempted may still have a token in flight.
        let ready = self.waiting.iter().filter(|sequence| !sequence.is_paused && sequence.output_in_flight.is_none());
        let mut candidates: Vec<Rank> = ready.map(Sequence::rank).collect();
        candidates.sort_unstable();

        let mut deferred = 0;
        let mut fewest_pages_refused = None;
        let mut is_skill_waiting = false;
        for Rank { id, .. } in candidates {
            let sequence = &self.waiting[id];
            let pages = sequence.len().div_ceil(PAGE_TOKENS);
            // One that is no shorter than one that found no memory is not worth a search of the prefix cache.
            if fewest_pages_refused.is_some_and(|refused| pages >= refused) {
                continue;
            }
            // The skills in use must drain, or one that needs their room would never get it.
            if is_skill_waiting && sequence.skill.is_some() {
                continue;
            }
            match self.admit(id, deferred, resources) {
                Ok(Admission::Started) => {}
                Ok(Admission::Deferred) => deferred += 1,
                Ok(Admission::Blocked(Shortage::SequenceSlot)) => return,
                Ok(Admission::Blocked(Shortage::Memory)) => fewest_pages_refused = Some(pages),
                Ok(Admission::Blocked(Shortage::SkillSlot)) => is_skill_waiting = true,
                Err(error) => self.finish(id, Err(error), resources),
            }
        }
    }

    /// Preempts for a waiting sequence until it can start, or nobody else must yield to it. `deferred` is the number of
    /// sequences before it for which a slot is being kept.
    fn admit(&mut self, id: SequenceId, deferred: usize, resources: &mut Resources) -> Result<Admission> {
        loop {
            let admission = self.try_to_start(id, deferred, resources)?;
            if let Admission::Blocked(shortage) = admission
                && let Some(victim) = self.victim_for(&self.waiting[id], shortage, &resources.cache)
            {
                self.preempt(victim, resources);
            } else {
                return Ok(admission);
            }
        }
    }

    /// The running sequence that must yield to a newcomer, if any: a paused one, or else the last in rank.
    fn victim_for(&self, newcomer: &Sequence, shortage: Shortage, cache: &KvCacheManager) -> Option<SequenceId> {
        if let Some(paused) = self.youngest_paused() {
            return Some(paused.id);
        }
        let last = self.running.last_in_rank().filter(|last| last.rank() > newcomer.rank())?;
        let must_yield = match shortage {
            // Only a group with more than its share of the slots loses one.
            Shortage::SequenceSlot => last.index_in_group > newcomer.index_in_group,
            Shortage::Memory => self.fits_beside_earlier_ranks(newcomer, cache),
            Shortage::SkillSlot => false,
        };
        must_yield.then_some(last.id)
    }

    /// Whether a newcomer would have its pages if all that come after it in rank gave up theirs.
    fn fits_beside_earlier_ranks(&self, newcomer: &Sequence, cache: &KvCacheManager) -> bool {
        let mut pages = self.layout.pages_for(newcomer.len());
        for earlier in self.running.iter().filter(|other| other.rank() < newcomer.rank()) {
            // Shared pages count more than once, which only makes the newcomer wait for more sequences to end.
            pages += earlier.blocks.full.live_pages().len();
            // Each is left a page to grow into.
            pages += self.layout.pages_for(1);
        }
        pages <= cache.pools().pages.limit()
    }

    /// Starts a waiting sequence if there is room as things stand. It is an error if there never will be.
    fn try_to_start(&mut self, id: SequenceId, deferred: usize, resources: &mut Resources) -> Result<Admission> {
        let taken_slots = self.running.len() + deferred;
        if taken_slots >= self.sequence_slots {
            return Ok(Admission::Blocked(Shortage::SequenceSlot));
        }

        let sequence = &mut self.waiting[id];
        if !resources.could_hold_alone(sequence) {
            return Err(resources.out_of_memory(sequence));
        }
        let cache = &resources.cache;
        let prefix = cache.find_prefix(sequence.reusable_tokens(), &sequence.origin);
        // A page is left over for each of the others that may need one, or the newcomer would soon be preempted.
        let growing = self.running.iter().filter(|other| other.may_need_another_page()).count() + deferred;
        let headroom = growing * self.layout.pages_for(1);
        if cache.pages_to_pin(prefix, sequence.len()) + headroom > cache.unpinned_pages() {
            return Ok(Admission::Blocked(Shortage::Memory));
        }

        if let Some(skill) = &sequence.skill {
            sequence.skill_slot = resources.load_skill(skill, &self.running)?;
            if sequence.skill_slot.is_none() {
                return Ok(Admission::Blocked(Shortage::SkillSlot));
            }
        }
        if self.defer_for_shared_prefix(id, prefix.len) {
            return Ok(Admission::Deferred);
        }

        let is_alone = taken_slots == 0;
        if is_alone {
            resources.cache.retry_allocations();
        }
        let sequence = &mut self.waiting[id];
        resources.adopt_prefix(sequence, prefix);
        if resources.reserve_next_token(sequence) {
            self.start(id, prefix);
            return Ok(Admission::Started);
        }
        resources.release(sequence);
        if is_alone { Err(resources.out_of_memory(sequence)) } else { Ok(Admission::Blocked(Shortage::Memory)) }
    }

    /// Says whether an older sequence is about to compute more of this one's prompt than the `cached_tokens` that the
    /// prefix cache has. If so, and the model needs checkpoints, that sequence will leave one where the two part.
    fn defer_for_shared_prefix(&mut self, id: SequenceId, cached_tokens: usize) -> bool {
        let newcomer = &self.waiting[id];
        for older in self.running.iter_mut().take_while(|other| other.id < id) {
            if !older.is_prefilling() || older.is_transient {
                continue;
            }
            let limit = older.origin.sharing_limit(&newcomer.origin);
            let shared = page_start(common_prefix_len(&older.tokens, newcomer.reusable_tokens(), limit));
            if shared > cached_tokens.max(older.computed_tokens()) {
                if self.layout.needs_checkpoints() && !older.checkpoint_positions.contains(&shared) {
                    older.checkpoint_positions.push(shared);
                }
                return true;
            }
        }
        false
    }

    /// Moves a sequence that has got its memory to the running queue.
    fn start(&mut self, id: SequenceId, prefix: PrefixMatch) {
        let mut sequence = self.waiting.remove(id).expect("only a waiting sequence starts");
        if self.layout.needs_checkpoints() && !sequence.is_transient {
            // Two prompts have parted here, so a third is likely to.
            sequence.checkpoint_positions.push(page_start(prefix.longest_common));
        }
        let is_first_start = sequence.cached_tokens.is_none();
        if is_first_start {
            sequence.cached_tokens = Some(prefix.len);
            self.counters.prompt_tokens += sequence.prompt_len as u64;
            self.counters.cached_tokens += prefix.len as u64;
            sequence.client.started(prefix.len);
        }
        self.running.insert(sequence);
    }
}
