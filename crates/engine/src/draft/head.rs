//! Drafting with the plan's own head. Its keys and values lie in the sequence's pages, so it reads every row that the
//! model has run, whether or not a draft is wanted.

use super::run_greedily;
use crate::{Engine, engine::position};
use lowbeam_plan::{Result, Step};

impl Engine {
    /// `wanted` has the tokens to guess for each member of the step that has just landed.
    pub(super) fn run_head(&mut self, wanted: &[usize]) -> Result<()> {
        let (mut step, mut going) = (Step { drafting: true, ..Step::default() }, Vec::new());
        for (member, &count) in self.in_flight.iter().zip(wanted) {
            let Some(at) = position(&self.sequences, member.id) else { continue };
            let sequence = &self.sequences[at];
            // Each row goes with the token after it.
            let next = &sequence.tokens[member.start + 1..sequence.tokens.len().min(sequence.held.len + 1)];
            if !next.is_empty() && sequence.logits_from == usize::MAX {
                let (tables, slot) = self.cache.tables(&sequence.held, sequence.held.len);
                step.push(next, member.start, tables, slot, count.min(1)).mtp_hidden_row = member.first_row;
                going.extend((count > 0).then_some((at, count)));
            }
        }
        while !step.tokens.is_empty() {
            let tokens = run_greedily(self.executor.as_mut(), &mut step, self.cache.layout.logits)?;
            step = Step { drafting: true, ..Step::default() };
            for (output, ((at, count), token)) in std::mem::take(&mut going).into_iter().zip(tokens).enumerate() {
                let sequence = &mut self.sequences[at];
                if token as usize >= self.cache.layout.vocabulary {
                    continue;
                }
                sequence.draft.tokens.push(token);
                let end = sequence.held.len + sequence.draft.tokens.len();
                if sequence.draft.tokens.len() < count
                    && self.cache.reserve(&mut sequence.held, end, self.executor.as_mut())
                {
                    let (tables, slot) = self.cache.tables(&sequence.held, end);
                    step.push(&[token], end - 1, tables, slot, 1).mtp_hidden_row = output;
                    going.push((at, count));
                }
            }
        }
        Ok(())
    }
}
