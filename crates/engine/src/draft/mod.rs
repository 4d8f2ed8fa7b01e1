//! Speculation: who guesses a sequence's next tokens, and how many.
//!
//! A step runs the guesses as further rows and picks after each, just as single steps would, with the same draws. The
//! picks count up to the first that differs from its guess. So guesses change how many steps an answer takes, and
//! nothing of the answer.

mod head;
mod lookup;
mod model;

pub use model::DraftModel;

use crate::{Engine, Sampler, Sampling, engine::position, row, sequence::Sequence};
use lookup::Lookup;
use lowbeam_plan::{Executor, MAX_DRAFT, Result, Step};

/// The gain that drafting must promise, since the estimates are rough.
const MARGIN: f32 = 1.04;
const FIRST_CHANCE: f32 = 0.7;
const LEARNING_RATE: f32 = 0.08;
/// What a drafter's chance regains for each step that it sits out, so that it is tried again now and then.
const RECOVERY: f32 = 0.004;

/// The costs are estimates and not timings, so that a request takes the same steps on every run.
#[derive(Default)]
pub struct Drafting {
    pub lookup: bool,
    pub drafter: Option<Drafter>,
    /// As shares of a step of one row: what more rows cost once and each, and what the drafter's steps cost.
    pub row_costs: lowbeam_plan::RowCosts,
    pub drafter_cost: f32,
}

pub enum Drafter {
    /// The plan's own.
    Head,
    Model(Box<DraftModel>),
}

/// Guesses that come with a request, for tests and benchmarks: each step verifies the next `length` of them.
#[derive(Clone, Debug)]
pub struct Guesses {
    pub answer: Vec<u32>,
    pub length: usize,
}

/// A sequence's part in all this.
pub(crate) struct Draft {
    /// What its next step is to verify.
    pub tokens: Vec<u32>,
    /// Whether it would guess if the host knew its last token.
    pub eager: bool,
    given: Option<Guesses>,
    lookup: Lookup,
    /// That one more of the drafter's tokens is right.
    chance: f32,
    by_drafter: bool,
}

impl Draft {
    pub fn new(given: Option<Guesses>) -> Self {
        Self { tokens: Vec::new(), eager: false, given, lookup: Lookup::new(), chance: FIRST_CHANCE, by_drafter: false }
    }

    /// Of its tokens, so many were right.
    pub fn settle(&mut self, right: usize) {
        for at in (0..self.tokens.len().min(right + 1)).filter(|_| self.by_drafter) {
            self.chance += LEARNING_RATE * (f32::from(at < right) - self.chance);
        }
        self.tokens.clear();
    }
}

impl Drafting {
    /// The length that makes most tokens for the time if all of a batch do alike, and the speed that it promises.
    fn length(&self, chances: impl Iterator<Item = f32>, each: f32, batch: usize, most: usize) -> (usize, f32) {
        let lowbeam_plan::RowCosts { fixed: once, per_row: further } = self.row_costs;
        let cost = |rows: usize| if rows > 1 { 1.0 + once + further * (rows - 1) as f32 } else { 1.0 };
        let (mut best, mut reached, mut tokens) = ((0, MARGIN), 1.0, 1.0);
        for (length, chance) in (1..=most).zip(chances) {
            reached *= chance;
            tokens += reached;
            let speed = tokens / (cost(batch * (length + 1)) / cost(batch) + each * length as f32);
            best = if speed > best.1 { (length, speed) } else { best };
        }
        best
    }

    /// Guesses for a sequence that has just picked, or returns the number of tokens that it wants of the drafter.
    fn propose(&self, sequence: &mut Sequence, batch: usize, context: usize) -> usize {
        let Sequence { tokens, prompt_len, max_tokens, draft, held, .. } = sequence;
        let answered = tokens.len() - *prompt_len;
        let most = MAX_DRAFT.min(max_tokens.saturating_sub(answered + 1)).min(context.saturating_sub(tokens.len()));
        if self.lookup {
            draft.lookup.read(tokens, *prompt_len);
        }
        let looked_up = self.length(draft.lookup.chances(), 0.0, batch, most);
        let chances = std::iter::repeat(draft.chance).take_while(|_| self.drafter.is_some());
        let drafted = self.length(chances, self.drafter_cost, batch, most);
        draft.eager = draft.given.is_some() || looked_up.0 + drafted.0 > 0;
        if drafted.0 == 0 {
            draft.chance = (draft.chance + RECOVERY).min(FIRST_CHANCE.max(draft.chance));
        }
        // A step on its last token is under way already.
        if held.len == tokens.len() {
            return 0;
        }
        draft.by_drafter = draft.given.is_none() && drafted.1 > looked_up.1;
        draft.tokens = match &draft.given {
            Some(Guesses { answer, length }) => answer.iter().skip(answered).take(most.min(*length)).copied().collect(),
            None if draft.by_drafter => Vec::new(),
            None => draft.lookup.guess(tokens, looked_up.0),
        };
        if draft.by_drafter { drafted.0 } else { 0 }
    }
}

impl Engine {
    /// After a step has landed, and before the sequences in `ending` end.
    pub(crate) fn draft(&mut self, ending: &[u64]) -> Result<()> {
        let (batch, context) = (self.in_flight.iter().filter(|member| member.picked).count(), self.capacity.context);
        let mut wanted = Vec::new();
        for member in &self.in_flight {
            let at = position(&self.sequences, member.id).filter(|_| member.picked && !ending.contains(&member.id));
            let sequence =
                at.map(|at| &mut self.sequences[at]).filter(|own| own.running && own.logits_from == usize::MAX);
            wanted.push(sequence.map_or(0, |sequence| self.drafting.propose(sequence, batch, context)));
        }
        match &mut self.drafting.drafter {
            Some(Drafter::Head) => self.run_head(&wanted),
            Some(Drafter::Model(model)) => {
                let asked = self.in_flight.iter().zip(wanted).filter(|&(_, count)| count > 0);
                let asked = asked.filter_map(|(member, count)| Some((position(&self.sequences, member.id)?, count)));
                let asked = asked.collect();
                model.run(&mut self.sequences, asked, self.cache.layout.vocabulary)
            }
            None => Ok(()),
        }
    }
}

/// Runs a step, and gives the likeliest token of each output. A device may give `NO_SAMPLE`.
fn run_greedily(executor: &mut dyn Executor, step: &mut Step, width: usize) -> Result<Vec<u32>> {
    if executor.samples_tokens() {
        let pick = Sampler::default().describe(&Sampling::default(), (&[], &[]), 0, width, &mut step.penalized_tokens);
        step.samples = vec![pick; step.outputs.len()];
    }
    let ticket = executor.submit(step)?;
    Ok(match step.outputs.len() {
        0 => Vec::new(),
        _ if executor.samples_tokens() => executor.wait_for_samples(ticket)?.to_vec(),
        _ => executor.wait(ticket)?.chunks(width).map(|logits| row::argmax(logits) as u32).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_grow_with_their_chance_and_vanish_where_they_lose() {
        let drafting =
            Drafting { row_costs: lowbeam_plan::RowCosts { fixed: 0.0, per_row: 0.2 }, ..Drafting::default() };
        let length = |chance, each, batch| drafting.length(std::iter::repeat(chance), each, batch, MAX_DRAFT).0;
        assert_eq!([0.1, 0.5, 0.8, 0.95].map(|chance| length(chance, 0.0, 1)), [0, 1, 4, 7]);
        assert_eq!([length(0.8, 0.7, 1), length(0.8, 0.0, 32)], [0, 0]);
    }
}
