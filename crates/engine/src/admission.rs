//! Which sequences run, and which wait. Integers only: no model.
//!
//! Places and memory go by [rank](Sequence::rank): the first sequence of every request comes before the second of any,
//! and the older request before the younger. One that has no room yet is passed by those that have, and takes the room
//! back from them as soon as that would let it run. The first in rank always runs, or fails if it cannot fit alone.
//! So nobody starves.

use crate::{
    Engine, Error, Result,
    prefix::{Found, common, page_start},
    sequence::{Rank, Sequence},
};
use lowbeam_plan::PAGE_TOKENS;

/// What became of a waiting sequence.
enum Outcome {
    Started,
    /// It has a place, and waits for a prefix that another is computing.
    Promised,
    NoPlace,
    NoMemory,
    /// Its skill must wait for room on the device.
    NoSkill,
}

impl Sequence {
    fn is_in_last_page(&self, context: usize) -> bool {
        let end = self.prompt_len.saturating_add(self.max_tokens.saturating_sub(1)).min(context);
        page_start(end - 1) < self.tokens.len()
    }
}

impl Engine {
    /// Finds the memory for each running sequence's next token, at the cost of the last in rank.
    pub(crate) fn make_room(&mut self) {
        for at in (0..self.sequences.len()).rev() {
            while self.sequences[at].pending(self.capacity.context) > 0 && !self.reserve_next(at) {
                if self.running().count() > 1 {
                    self.preempt(self.idler().or(self.last_running()).unwrap_or(at));
                    continue;
                }
                self.cache.forget_refusals();
                if !self.reserve_next(at) {
                    return self.end(at, Err(self.out_of_memory(at)));
                }
            }
        }
    }

    /// Gives places to those who wait, each with the pages for all that it has to read.
    pub(crate) fn admit(&mut self) {
        // A sequence that has just lost its place may still have a token in flight.
        let waits = |own: &&Sequence| !own.running && !own.paused && own.output.is_none();
        let mut waiting: Vec<Rank> = self.sequences.iter().filter(waits).map(Sequence::rank).collect();
        waiting.sort_unstable();
        let mut promised = 0;
        // Those that are no shorter than one that found no memory are not worth a search of the prefix cache.
        let mut too_long = usize::MAX;
        let mut waits_for_skill = false;
        for Rank { id, .. } in waiting {
            let Some(at) = crate::engine::position(&self.sequences, id) else { continue };
            let sequence = &self.sequences[at];
            let pages = sequence.len().div_ceil(PAGE_TOKENS);
            // The skills in use must be let to finish, or one that needs their room would never get it.
            if pages >= too_long || (waits_for_skill && sequence.skill.is_some()) {
                continue;
            }
            match self.try_to_start(at, promised) {
                Ok(Outcome::Started) => {}
                Ok(Outcome::Promised) => promised += 1,
                Ok(Outcome::NoPlace) => return,
                Ok(Outcome::NoMemory) => too_long = pages,
                Ok(Outcome::NoSkill) => waits_for_skill = true,
                Err(error) => self.end(at, Err(error)),
            }
        }
    }

    fn try_to_start(&mut self, at: usize, promised: usize) -> Result<Outcome> {
        let rank = self.sequences[at].rank();
        loop {
            let taken = self.running().count() + promised;
            let last = self.last_running().filter(|&last| self.sequences[last].rank() > rank);
            if taken >= self.places {
                // Only a request with more than its share of the places loses one.
                let greedy = last.filter(|&last| self.sequences[last].turn > rank.turn);
                let Some(victim) = self.idler().or(greedy) else { return Ok(Outcome::NoPlace) };
                self.preempt(victim);
                continue;
            }
            if !self.cache.can_hold(self.sequences[at].len(), self.executor.as_mut()) {
                return Err(self.out_of_memory(at));
            }
            let sequence = &self.sequences[at];
            let found = self.cache.find(sequence.reusable(), &sequence.origin);
            // A page is left over for each of the others that may need one, or the newcomer would soon be preempted.
            let growing = self.running().filter(|own| !own.is_in_last_page(self.capacity.context)).count() + promised;
            let needed = self.cache.cost(found, sequence.len()) + growing * self.cache.pages_for(1);
            if needed <= self.cache.spare_pages() {
                let skill = sequence.skill.clone();
                let Some(slot) = skill.map_or(Ok(Some(0)), |skill| self.place_skill(&skill))? else {
                    let Some(idler) = self.idler() else { return Ok(Outcome::NoSkill) };
                    self.preempt(idler);
                    continue;
                };
                self.sequences[at].skill_slot = slot;
                if self.waits_for_prefix(at, found.len) {
                    return Ok(Outcome::Promised);
                }
                if taken == 0 {
                    self.cache.forget_refusals();
                }
                if self.start(at, found) {
                    return Ok(Outcome::Started);
                }
                if taken == 0 {
                    return Err(self.out_of_memory(at));
                }
            }
            let Some(victim) = self.idler().or(last.filter(|_| self.fits_beside_its_betters(at))) else {
                return Ok(Outcome::NoMemory);
            };
            self.preempt(victim);
        }
    }

    /// Gives a sequence a place and its memory, unless the device has none.
    fn start(&mut self, at: usize, found: Found) -> bool {
        let sequence = &mut self.sequences[at];
        sequence.held = self.cache.adopt(found, sequence.origin.clone(), self.executor.as_mut());
        sequence.running = true;
        if !self.reserve_next(at) {
            self.vacate(at, true);
            return false;
        }
        let sequence = &mut self.sequences[at];
        if self.cache.layout.forgets() && !sequence.transient {
            // Two prompts have parted here, so a third is likely to.
            sequence.marks.push(page_start(found.shared));
        }
        if sequence.cached.is_none() {
            sequence.cached = Some(found.len);
            self.totals.prompt_tokens += sequence.prompt_len as u64;
            self.totals.cached_tokens += found.len as u64;
            sequence.client.started(found.len);
        }
        true
    }

    /// Takes the full pages for all that a sequence has, and what else its next token needs.
    fn reserve_next(&mut self, at: usize) -> bool {
        let len = self.sequences[at].len();
        let held = &mut self.sequences[at].held;
        let next = held.len + 1;
        self.cache.reserve(held, len, self.executor.as_mut())
            && self.cache.reserve_span(held, next, self.executor.as_mut()) == next
    }

    /// Whether it would have the pages if all that come after it in rank gave up theirs.
    fn fits_beside_its_betters(&self, at: usize) -> bool {
        let rank = self.sequences[at].rank();
        let betters = || self.running().filter(|own| own.rank() < rank);
        // Pages that they share count more than once, which only makes it wait for more of them to end.
        let held: usize = betters().map(|own| own.held.pages.held().len()).sum();
        let growth = betters().count() * self.cache.pages_for(1);
        held + growth + self.cache.pages_for(self.sequences[at].len()) <= self.cache.pages.limit()
    }

    /// Whether an older sequence is about to compute more of this one's prompt than the cache has.
    fn waits_for_prefix(&mut self, at: usize, cached: usize) -> bool {
        let (older, rest) = self.sequences.split_at_mut(at);
        let waiter = &rest[0];
        let readers = older.iter_mut().filter(|other| other.pending(self.capacity.context) > 1 && !other.transient);
        for reader in readers {
            let shareable = reader.origin.shareable(&waiter.origin);
            let shared = page_start(common(&reader.tokens, waiter.reusable(), shareable));
            if shared > cached.max(reader.held.len) {
                if self.cache.layout.forgets() && !reader.marks.contains(&shared) {
                    reader.marks.push(shared);
                }
                return true;
            }
        }
        false
    }

    fn running(&self) -> impl Iterator<Item = &Sequence> {
        self.sequences.iter().filter(|sequence| sequence.running)
    }

    fn last_running(&self) -> Option<usize> {
        (0..self.sequences.len()).filter(|&at| self.sequences[at].running).max_by_key(|&at| self.sequences[at].rank())
    }

    /// A sequence that has a place and makes no use of it.
    fn idler(&self) -> Option<usize> {
        self.sequences.iter().rposition(|sequence| sequence.running && sequence.paused)
    }

    fn preempt(&mut self, at: usize) {
        self.vacate(at, true);
        self.totals.preemptions += 1;
    }

    fn out_of_memory(&self, at: usize) -> Error {
        let tokens = self.sequences[at].len();
        let Self { cache, memory, .. } = self;
        let window_pages = cache.layout.window.map_or(0, |window| window.min(tokens).div_ceil(PAGE_TOKENS) + 1);
        Error::OutOfMemory {
            tokens,
            needed: cache.pages_for(tokens) * memory.page + window_pages * memory.window_page + memory.slot,
            available: cache.pages.allocated() * memory.page
                + cache.window_pages.allocated() * memory.window_page
                + cache.slots.allocated() * memory.slot,
            cause: cache.refusal.as_ref().map_or_else(String::new, |refusal| refusal.to_string()),
        }
    }
}
