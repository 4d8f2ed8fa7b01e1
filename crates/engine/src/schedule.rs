//! What each running sequence gets of the next step.
//!
//! Every sequence that decodes gets its row. Prompts share the rest by cost, which grows with a token's position.
//! Beside a short request, long prompts get about half of the time, however deep they are.

use crate::{Ending, Engine, Interest, sequence::Sequence, step::Member};
use lowbeam_plan::{CacheKind, PAGE_TOKENS, SAMPLED};

/// While others decode, a step has this fraction of its usual rows, so that prompts delay their tokens less.
const MIXED_STEP_DIVISOR: usize = 4;
/// A prompt is long if it costs more than so many full steps.
const LONG_PROMPT_STEPS: usize = 2;
/// The steps of decoding that earn a long prompt one chunk, at the start of a sequence.
const STEPS_PER_CHUNK: usize = 4;
/// A device that has refused memory is asked again after so many steps.
const STEPS_BETWEEN_ALLOCATION_RETRIES: u64 = 256;

/// What a sequence gets of the step that is being filled. Its guesses come on top.
pub(crate) struct Share {
    at: usize,
    rows: usize,
    outputs: usize,
    /// The slots for the recurrent state before each guess.
    saves: Vec<u32>,
}

/// An amount of a step.
#[derive(Clone, Copy, Default)]
struct Load {
    rows: usize,
    outputs: usize,
    /// In rows at the start of a sequence.
    cost: usize,
}

impl Engine {
    /// Fills the step and its members, which may stay empty.
    pub(crate) fn schedule(&mut self) {
        self.step.clear();
        self.members.clear();
        self.hear_clients();
        if self.totals.steps.is_multiple_of(STEPS_BETWEEN_ALLOCATION_RETRIES) {
            self.cache.forget_refusals();
        }
        let preemptions = self.totals.preemptions;
        self.make_room();
        if self.totals.preemptions == preemptions {
            self.admit();
        }
        let decoding = self.share_among_decoders();
        self.share_among_prompts(decoding);

        let mut shares = std::mem::take(&mut self.shares);
        shares.sort_by_key(|share| self.sequences[share.at].skill_slot);
        shares.drain(..).for_each(|share| self.add_span(share));
        self.shares = shares;
    }

    fn hear_clients(&mut self) {
        for at in (0..self.sequences.len()).rev() {
            match self.sequences[at].client.interest() {
                Interest::Gone => self.end(at, Ok(Ending::Abandoned)),
                interest => self.sequences[at].paused = interest == Interest::Later,
            }
        }
    }

    /// A row for each sequence that decodes, and for as many of its guesses as there is room for.
    fn share_among_decoders(&mut self) -> Load {
        let running = self.sequences.iter().filter(|sequence| sequence.running).count();
        let mut spare = self.capacity.outputs.min(self.capacity.rows) - running;
        if self.cache.layout.recurrent {
            spare = spare.min(self.saves);
        }
        let mut taken = Load::default();
        for at in 0..self.sequences.len() {
            if self.sequences[at].pending(self.capacity.context) != 1 {
                continue;
            }
            let saves = self.reserve_guesses(at, spare);
            let guesses = self.sequences[at].draft.tokens.len();
            let (rows, outputs) = self.sequences[at].next_span(1, 1);
            spare -= guesses;
            taken.rows += rows + guesses;
            taken.outputs += outputs + guesses;
            taken.cost += (rows + guesses) * self.cache.layout.row_cost(self.sequences[at].held.len);
            self.shares.push(Share { at, rows, outputs, saves });
        }
        taken
    }

    /// Keeps those of a sequence's guesses, up to `most`, that it gets the memory for. Returns the slots for them.
    fn reserve_guesses(&mut self, at: usize, most: usize) -> Vec<u32> {
        let Sequence { tokens, held, draft, .. } = &mut self.sequences[at];
        let device = self.executor.as_mut();
        let mut saves = Vec::new();
        let mut kept = 0;
        while kept < draft.tokens.len().min(most) {
            let end = tokens.len() + kept + 1;
            if !self.cache.reserve(held, end, device) || self.cache.reserve_span(held, end, device) < end {
                break;
            }
            if self.cache.layout.recurrent {
                let Some(slot) = self.cache.take(CacheKind::Slot, device) else { break };
                saves.push(slot);
            }
            kept += 1;
        }
        draft.tokens.truncate(kept);
        saves
    }

    /// The first prompt in rank is sure of half of the room that is left. The others go cheapest first, so that a long
    /// prompt holds up neither streams nor short requests.
    fn share_among_prompts(&mut self, decoding: Load) {
        let capacity = self.capacity;
        let mut readers = self.readers_whose_turn_it_is(decoding);
        let Some(first) = readers.iter().copied().min_by_key(|&at| self.sequences[at].rank()) else { return };
        readers.retain(|&at| at != first);
        readers.sort_by_key(|&at| self.remaining_cost(at));

        let mixed = (capacity.rows / MIXED_STEP_DIVISOR).max(PAGE_TOKENS).max((2 * decoding.rows).next_power_of_two());
        let rows = if decoding.rows > 0 { mixed.min(capacity.rows) } else { capacity.rows };
        let room = Load { rows, outputs: capacity.outputs, cost: rows - decoding.rows };
        let reserved = room.cost.div_ceil(2).min(self.remaining_cost(first));
        let left_to_others = Load { rows: rows - reserved, outputs: room.outputs - 1, cost: room.cost - reserved };
        let least_rows = match (self.places, decoding.rows) {
            // Nobody else can come.
            (1, _) => rows,
            (_, 0) => MIXED_STEP_DIVISOR * self.least_chunk(),
            _ => self.least_chunk(),
        };

        let mut taken = Load { cost: 0, ..decoding };
        for at in readers.into_iter().chain([first]) {
            let limit = if at == first { room } else { left_to_others };
            let credit = self.long_prompt_credit.filter(|_| self.is_long(at));
            // A step that will be full whatever its rows cost is shared out by rows.
            let is_by_cost = least_rows < rows || credit.is_some();
            let row_cost = if is_by_cost { self.cache.layout.row_cost(self.sequences[at].held.len) } else { 1 };
            let mut cost = limit.cost.saturating_sub(taken.cost);
            if let Some(credit) = credit {
                cost = cost.min(credit.max(0) as usize);
            }
            let wanted = (cost / row_cost).max(if at == first { least_rows } else { 0 });
            let wanted = wanted.min(limit.rows.saturating_sub(taken.rows));
            let (rows, outputs) = self.share(at, wanted, limit.outputs.saturating_sub(taken.outputs));
            taken.rows += rows;
            taken.outputs += outputs;
            taken.cost += rows * row_cost;
            if let Some(credit) = credit {
                self.long_prompt_credit = Some(credit - (rows * row_cost) as isize);
            }
        }
    }

    /// The sequences that have a prompt to read. While a short request runs, long prompts earn about as much work in each
    /// step as decoding takes, and sit out until that pays for a chunk that is efficient.
    fn readers_whose_turn_it_is(&mut self, decoding: Load) -> Vec<usize> {
        let pending = |at: usize| self.sequences[at].pending(self.capacity.context);
        let mut readers: Vec<usize> = (0..self.sequences.len()).filter(|&at| pending(at) > 1).collect();
        let has_short = (0..self.sequences.len()).any(|at| pending(at) > 0 && !self.is_long(at));
        let long_depths = readers.iter().filter(|&&at| self.is_long(at)).map(|&at| self.sequences[at].held.len);
        let Some(depth) = long_depths.max().filter(|_| has_short) else {
            self.long_prompt_credit = None;
            return readers;
        };
        let price = (self.least_chunk() * self.cache.layout.row_cost(depth)) as isize;
        let earned = (self.interleaved_rows + decoding.cost) as isize;
        let credit = self.long_prompt_credit.unwrap_or(0).min(price) + earned;
        self.long_prompt_credit = Some(credit);
        readers.retain(|&at| credit >= price || !self.is_long(at));
        readers
    }

    /// The fewest rows of a prompt that are worth a step.
    fn least_chunk(&self) -> usize {
        (STEPS_PER_CHUNK * self.interleaved_rows).min(self.capacity.rows)
    }

    /// Whether the part of its prompt that was not cached is so much work that a wait for others adds little to it.
    fn is_long(&self, at: usize) -> bool {
        let Sequence { prompt_len, cached, .. } = self.sequences[at];
        let cached = cached.unwrap_or(0);
        (prompt_len - cached) * self.cache.layout.row_cost(cached.midpoint(prompt_len))
            > LONG_PROMPT_STEPS * self.capacity.rows
    }

    /// About what the rest of a prompt costs.
    fn remaining_cost(&self, at: usize) -> usize {
        let sequence = &self.sequences[at];
        let pending = sequence.pending(self.capacity.context);
        pending * self.cache.layout.row_cost(sequence.held.len + pending / 2)
    }

    /// Gives a prompt at most so many rows and outputs, and returns what it got.
    fn share(&mut self, at: usize, rows: usize, outputs: usize) -> (usize, usize) {
        let sequence = &mut self.sequences[at];
        let start = sequence.held.len;
        let end = start + sequence.next_span(rows, outputs).0;
        let end = self.cache.reserve_span(&mut sequence.held, end, self.executor.as_mut());
        let (rows, outputs) = sequence.next_span(end - start, outputs);
        if rows > 0 {
            self.shares.push(Share { at, rows, outputs, saves: Vec::new() });
        }
        (rows, outputs)
    }

    fn add_span(&mut self, Share { at, rows, outputs, saves }: Share) {
        let Sequence { id, tokens, held, output, draft, skill_slot, .. } = &mut self.sequences[at];
        let (start, first, guesses) = (held.len, self.step.outputs.len(), draft.tokens.len());
        let (first_row, known) = (self.step.tokens.len(), tokens.len());
        tokens.extend(output.map(|output| SAMPLED | output).iter().chain(&draft.tokens));
        self.cache.add_span(held, &tokens[start..start + rows + guesses], outputs + guesses, &mut self.step).skill =
            *skill_slot;
        tokens.truncate(known);
        self.step.save_states(&saves);
        let (outputs, end) = (first..first + outputs, start + rows);
        self.members.push(Member { id: *id, first_row, outputs, start, end, guesses, saves, picked: false });
    }
}
