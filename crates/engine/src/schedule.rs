//! Who runs in the next step. Integers only: no device and no model.
//!
//! Places and pages go to the oldest request first. When pages run out, the youngest gives its own to the prefix cache
//! and waits again. The oldest can always go on, since the cache holds a whole context, so nobody starves.

use crate::{
    Ending, Engine, Error, Interest,
    prefix::{common, page_start},
    sequence::Sequence,
    step::Member,
};
use lowbeam_plan::{PAGE_TOKENS, PICKED};

/// While others decode, a step has this fraction of its usual rows, so that prompts delay their tokens less.
const MIXED_STEP_DIVISOR: usize = 4;

/// What a sequence gets of the step that is being filled. Its guesses come on top.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    at: usize,
    rows: usize,
    outputs: usize,
}

impl Sequence {
    fn is_in_last_page(&self, context: usize) -> bool {
        let end = self.prompt_len.saturating_add(self.max_tokens.saturating_sub(1)).min(context);
        page_start(end - 1) < self.tokens.len()
    }
}

impl Engine {
    /// Fills the step and its members, which may stay empty.
    pub(crate) fn schedule(&mut self) {
        self.step.clear();
        self.members.clear();
        self.hear_clients();
        // A sequence that has just lost its place may still have a token in flight.
        if !self.make_room() {
            while let Err((at, error)) = self.admit() {
                self.end(at, Err(error));
            }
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
        self.vacate(at, true);
        self.totals.preemptions += 1;
    }

    /// Gives places to those who wait, in order, each with the pages for all that it has to read. It stops at one
    /// whose skill fails to load.
    fn admit(&mut self) -> std::result::Result<(), (usize, Error)> {
        let mut taken = self.sequences.iter().filter(|sequence| sequence.running).count();
        for at in 0..self.sequences.len() {
            if self.sequences[at].running || self.sequences[at].paused {
                continue;
            }
            let found = loop {
                if taken < self.places {
                    let grown = self
                        .sequences
                        .iter()
                        .filter(|own| own.running && own.is_in_last_page(self.capacity.context))
                        .count();
                    let found = self.cache.find(self.sequences[at].reusable(), self.sequences[at].variant());
                    // A page is left over for each of the others that may need one, or the newcomer would soon be preempted.
                    let needed =
                        self.cache.cost(found, self.sequences[at].len()) + (taken - grown) * self.cache.pages_for(1);
                    if needed <= self.cache.spare_pages() {
                        let skill = self.sequences[at].skill.clone();
                        let slot = skill.map_or(Ok(Some(0)), |skill| self.place_skill(&skill));
                        if let Some(slot) = slot.map_err(|error| (at, error))? {
                            self.sequences[at].skill_slot = slot;
                            break found;
                        }
                    }
                }
                let Some(idler) = self.idler() else { return Ok(()) };
                self.preempt(idler);
                taken -= 1;
            };
            taken += 1;
            if self.waits_for_prefix(at, found.len) {
                continue;
            }
            let sequence = &mut self.sequences[at];
            (sequence.running, sequence.held) = (true, self.cache.adopt(found, sequence.variant()));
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
        Ok(())
    }

    /// Whether an older sequence is about to compute more of this one's prompt than the cache has.
    fn waits_for_prefix(&mut self, at: usize, cached: usize) -> bool {
        let (older, rest) = self.sequences.split_at_mut(at);
        let readers = older.iter_mut().filter(|other| other.pending(self.capacity.context) > 1 && !other.transient);
        for reader in readers.filter(|other| other.variant() == rest[0].variant()) {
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

    /// A row for each sequence that decodes, and for its guesses. Of the room left, the oldest prompt is sure of half; the
    /// others go shortest first, so that a long prompt holds up neither streams nor short requests.
    fn fill(&mut self) {
        let (capacity, mut readers) = (self.capacity, std::mem::take(&mut self.readers));
        let running = self.sequences.iter().filter(|sequence| sequence.running).count();
        let mut spare = capacity.outputs.min(capacity.rows) - running;
        spare = if self.cache.layout.recurrent { spare.min(self.saves) } else { spare };
        let mut taken = [0; 2];
        for at in 0..self.sequences.len() {
            match self.sequences[at].pending(capacity.context) {
                0 => {}
                1 => {
                    let sequence = &mut self.sequences[at];
                    let (len, guesses) = (sequence.tokens.len(), &mut sequence.draft.tokens);
                    guesses.truncate(spare);
                    while !guesses.is_empty() && !self.cache.reserve(&mut sequence.held, len + guesses.len()) {
                        guesses.pop();
                    }
                    spare -= guesses.len();
                    self.share(at, [capacity.rows, capacity.outputs], &mut taken);
                }
                pending => readers.push((pending, at)),
            }
        }
        if let Some(((pending, oldest), others)) = readers.split_first_mut() {
            let decoding = taken[0];
            let mixed = (capacity.rows / MIXED_STEP_DIVISOR).max(PAGE_TOKENS).max((2 * decoding).next_power_of_two());
            let rows = if decoding > 0 { mixed.min(capacity.rows) } else { capacity.rows };
            let reserved = (rows - decoding).div_ceil(2).min(*pending);
            others.sort_unstable();
            others.iter().for_each(|&(_, at)| self.share(at, [rows - reserved, capacity.outputs - 1], &mut taken));
            self.share(*oldest, [rows, capacity.outputs], &mut taken);
        }
        readers.clear();
        self.readers = readers;

        let mut shares = std::mem::take(&mut self.shares);
        shares.sort_by_key(|share| self.sequences[share.at].skill_slot);
        shares.drain(..).for_each(|share| self.add_span(share));
        self.shares = shares;
    }

    /// Gives a sequence as much as keeps what is `taken` within so many rows and outputs.
    fn share(&mut self, at: usize, [rows, outputs]: [usize; 2], taken: &mut [usize; 2]) {
        let (own, guesses) = (&self.sequences[at], self.sequences[at].draft.tokens.len());
        let (rows, outputs) = own.next_span(rows - taken[0], outputs - taken[1]);
        if rows > 0 {
            self.shares.push(Share { at, rows, outputs });
            *taken = [taken[0] + rows + guesses, taken[1] + outputs + guesses];
        }
    }

    fn add_span(&mut self, Share { at, rows, outputs }: Share) {
        let Sequence { id, tokens, held, output, draft, skill_slot, .. } = &mut self.sequences[at];
        let (start, first, guesses) = (held.len, self.step.outputs.len(), draft.tokens.len());
        let saved = if self.cache.layout.recurrent { guesses } else { 0 };
        let saves: Vec<u32> = (0..saved).map(|_| self.cache.take(|cache| &mut cache.slots)).collect();
        let (first_row, known) = (self.step.tokens.len(), tokens.len());
        tokens.extend(output.map(|output| PICKED | output).iter().chain(&draft.tokens));
        self.cache.add_span(held, &tokens[start..start + rows + guesses], outputs + guesses, &mut self.step).skill =
            *skill_slot;
        tokens.truncate(known);
        self.step.save_states(&saves);
        let (outputs, end) = (first..first + outputs, start + rows);
        self.members.push(Member { id: *id, first_row, outputs, start, end, guesses, saves, picked: false });
    }
}
