//! Who runs in the next step. Integers only: no device and no model.
//!
//! Places and pages go to the oldest request first. When pages run out, the youngest gives its own to the prefix cache
//! and waits again. The oldest can always go on, since the cache holds a whole context, so nobody starves.

use crate::{
    Ending, Engine, Interest,
    prefix::{common, page_start},
    step::Member,
};
use lowbeam_plan::{PAGE_TOKENS, PICKED};

/// While others decode, a step has this fraction of its usual rows, so that prompts delay their tokens less.
const MIXED_STEP_DIVISOR: usize = 4;

impl Engine {
    /// Fills the step and its members, which may stay empty.
    pub(crate) fn schedule(&mut self) {
        self.step.clear();
        self.members.clear();
        self.hear_clients();
        // A sequence that has just lost its place may still have a token in flight.
        if !self.make_room() {
            self.admit();
        }
        self.fill();
    }

    fn hear_clients(&mut self) {
        for at in (0..self.sequences.len()).rev() {
            match self.sequences[at].client.interest() {
                Interest::Gone => self.end(at, Ok(Ending::Abandoned)),
                interest => self.sequences[at].paused = interest == Interest::Later,
            }
        }
    }

    /// Finds a page for each token that starts one, and says whether anybody was preempted for it.
    fn make_room(&mut self) -> bool {
        let before = self.totals.preemptions;
        for at in 0..self.sequences.len() {
            let len = self.sequences[at].len();
            while self.sequences[at].pending(self.capacity.context) > 0
                && !self.cache.reserve(&mut self.sequences[at].held, len)
            {
                let youngest = self.sequences.iter().rposition(|sequence| sequence.running);
                self.preempt(self.idler().or(youngest).unwrap_or(at));
            }
        }
        self.totals.preemptions > before
    }

    /// A sequence that has a place and makes no use of it.
    fn idler(&self) -> Option<usize> {
        self.sequences.iter().rposition(|sequence| sequence.running && sequence.paused)
    }

    fn preempt(&mut self, at: usize) {
        let sequence = &mut self.sequences[at];
        sequence.running = false;
        self.cache.give_back(std::mem::take(&mut sequence.held), (!sequence.transient).then_some(&sequence.tokens));
        self.totals.preemptions += 1;
    }

    /// Gives places to those who wait, in order, each with the pages for all that it has to read.
    fn admit(&mut self) {
        let mut taken = self.sequences.iter().filter(|sequence| sequence.running).count();
        for at in 0..self.sequences.len() {
            if self.sequences[at].running || self.sequences[at].paused {
                continue;
            }
            let found = loop {
                if taken < self.places {
                    let found = self.cache.find(self.sequences[at].reusable());
                    // A page is left over for each of the others, or the newcomer would soon be preempted.
                    let needed = self.cache.cost(found, self.sequences[at].len()) + taken * self.cache.pages_for(1);
                    if needed <= self.cache.spare_pages() {
                        break found;
                    }
                }
                let Some(idler) = self.idler() else { return };
                self.preempt(idler);
                taken -= 1;
            };
            taken += 1;
            if self.waits_for_prefix(at, found.len) {
                continue;
            }
            let sequence = &mut self.sequences[at];
            (sequence.running, sequence.held) = (true, self.cache.adopt(found));
            self.cache.reserve(&mut sequence.held, sequence.tokens.len());
            if self.cache.layout.forgets() && !sequence.transient {
                // Two prompts have parted here, so a third is likely to.
                sequence.marks.push(page_start(found.shared));
            }
            if !std::mem::replace(&mut sequence.started, true) {
                self.totals.prompt_tokens += sequence.prompt_len as u64;
                self.totals.cached_tokens += found.len as u64;
                sequence.client.started(found.len);
            }
        }
    }

    /// Whether an older sequence is about to compute more of this one's prompt than the cache has.
    fn waits_for_prefix(&mut self, at: usize, cached: usize) -> bool {
        let (older, rest) = self.sequences.split_at_mut(at);
        for reader in older.iter_mut().filter(|other| other.pending(self.capacity.context) > 1 && !other.transient) {
            let shared = page_start(common(&reader.tokens, rest[0].reusable()));
            if shared > cached.max(reader.held.len) {
                if self.cache.layout.forgets() && !reader.marks.contains(&shared) {
                    reader.marks.push(shared);
                }
                return true;
            }
        }
        false
    }

    /// A row for each sequence that decodes. Of the room left, the oldest prompt is sure of half; the others go
    /// shortest first, so that a long prompt holds up neither streams nor short requests.
    fn fill(&mut self) {
        let (capacity, mut readers) = (self.capacity, std::mem::take(&mut self.readers));
        for at in 0..self.sequences.len() {
            match self.sequences[at].pending(capacity.context) {
                0 => {}
                1 => self.add_span(at, capacity.rows, capacity.outputs),
                pending => readers.push((pending, at)),
            }
        }
        if let Some(((pending, oldest), others)) = readers.split_first_mut() {
            let decoding = self.step.tokens.len();
            let mixed = (capacity.rows / MIXED_STEP_DIVISOR).max(PAGE_TOKENS).max((2 * decoding).next_power_of_two());
            let rows = if decoding > 0 { mixed.min(capacity.rows) } else { capacity.rows };
            let reserved = (rows - decoding).div_ceil(2).min(*pending);
            others.sort_unstable();
            others.iter().for_each(|&(_, at)| self.add_span(at, rows - reserved, capacity.outputs - 1));
            self.add_span(*oldest, rows, capacity.outputs);
        }
        readers.clear();
        self.readers = readers;
    }

    /// Adds as much of a sequence as leaves the step within so many rows and outputs.
    fn add_span(&mut self, at: usize, rows: usize, outputs: usize) {
        let sequence = &mut self.sequences[at];
        let (rows, outputs) = sequence.next_span(rows - self.step.tokens.len(), outputs - self.step.outputs.len());
        if rows == 0 {
            return;
        }
        let (start, first) = (sequence.held.len, self.step.outputs.len());
        self.members.push(Member { id: sequence.id, outputs: first..first + outputs, end: start + rows });
        let tokens = match sequence.output {
            Some(output) => &[PICKED | output],
            None => &sequence.tokens[start..start + rows],
        };
        self.cache.add_span(&mut sequence.held, tokens, outputs, &mut self.step);
    }
}
