//! The one place where steps are made and submitted, and tokens picked.
//!
//! A step enters the cache's books when it is submitted, since later ones run after it. Each token that it picks waits
//! in its sequence until the caller steps that sequence. So a step can be submitted a call early, on tokens that only
//! the device knows, and still be nothing but the next step, whatever the caller does in between.

use crate::{Engine, Error, Result, SequenceId, Status, row, sequence::Sequence};
use lowbeam_plan::{Capacity, NO_PICK, PICKED, Ticket};

/// What a step found out about a sequence.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// The logits, all finite, of the next position that the request asked for.
    Logits(&'a [f32]),
    /// The token picked, which the sequence's next step will run.
    Token(u32),
}

/// A sequence's part in a step.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    id: SequenceId,
    /// Its place in the engine's sequences, during the call that submits the step.
    at: usize,
    outputs: usize,
    /// The position after its span.
    end: usize,
}

impl Engine {
    /// Runs one step for those of `ids` that are running: a row for each that decodes, and in the room left, chunks
    /// of the others' prompts in the order given. Returns the rows run, which are 0 only if none was running.
    ///
    /// Logits that are not finite fail their own sequence alone; any other error fails all that were in the step.
    ///
    /// A device that picks tokens may be left running the step after this one. If the caller ends a sequence instead,
    /// its cache has one position more than it would have had: that of the last token reported.
    pub fn step(&mut self, ids: &[SequenceId], mut report: impl FnMut(SequenceId, Event)) -> Result<usize> {
        if !self.all_in_flight(ids) {
            self.land();
        }
        let mut rows = self.running(ids).filter(|sequence| sequence.is_ahead()).count();
        if self.flight.is_none() {
            rows += self.launch(ids, &mut report).inspect_err(|_| self.fail_members())?;
        }
        let ahead = self.run_ahead(ids);
        self.land();
        if let Some(ticket) = ahead {
            self.take_off(ticket);
        }
        self.deliver(ids, &mut report).map(|()| rows)
    }

    /// Waits for the step in flight, if any, and leaves each of its sequences its token or its failure.
    pub(crate) fn land(&mut self) {
        let Some(ticket) = self.flight.take() else { return };
        let picks = self.executor.wait_for_picks(ticket);
        let mut outputs = 0..;
        for &Member { id, outputs: count, end, .. } in &self.in_flight {
            let output = outputs.by_ref().take(count).last();
            let Some(at) = id.find_in(&self.sequences) else { continue };
            let sequence = &mut self.sequences[at];
            sequence.output = None;
            sequence.picked = match &picks {
                Ok(picks) => output.map(|output| match picks[output] {
                    NO_PICK => Err(Error::NotFinite { sequence: id, position: end - 1 }),
                    token => Ok(token),
                }),
                Err(error) => {
                    self.cache.clear(&mut sequence.held);
                    Some(Err(lowbeam_plan::Error(error.0.clone()).into()))
                }
            };
        }
    }

    fn running(&self, ids: &[SequenceId]) -> impl Iterator<Item = &Sequence> {
        let sequences = ids.iter().filter_map(|&id| Some(&self.sequences[self.find(id)?]));
        sequences.filter(|sequence| sequence.status == Status::Running)
    }

    /// Whether the step in flight picks the next token of each that is running.
    fn all_in_flight(&self, ids: &[SequenceId]) -> bool {
        self.running(ids).all(|sequence| sequence.output.is_some())
    }

    /// Submits a step of the sequences that have no token waiting, and returns its rows.
    fn launch(&mut self, ids: &[SequenceId], report: &mut impl FnMut(SequenceId, Event)) -> Result<usize> {
        self.fill(ids)?;
        if self.members.is_empty() {
            return Ok(0);
        }
        let wants_logits = |member: &Member| self.sequences[member.at].logits_from < member.end;
        if self.executor.picks_tokens() && !self.members.iter().any(wants_logits) {
            let ticket = self.submit_with_picks()?;
            self.take_off(ticket);
        } else {
            let ticket = self.submit()?;
            self.pick_on_host(ticket, report)?;
        }
        Ok(self.step.tokens.len())
    }

    fn fill(&mut self, ids: &[SequenceId]) -> Result<()> {
        self.step.clear();
        self.members.clear();
        for decoding in [true, false] {
            for &id in ids {
                let Some(at) = self.find(id) else { continue };
                let sequence = &mut self.sequences[at];
                if sequence.status != Status::Running || sequence.is_ahead() || (sequence.pending() == 1) != decoding {
                    continue;
                }
                let Capacity { rows, outputs, .. } = self.capacity;
                let (rows, outputs) =
                    sequence.next_span(rows - self.step.tokens.len(), outputs - self.step.outputs.len());
                if rows > 0 {
                    self.members.push(Member { id, at, outputs, end: sequence.held.len() + rows });
                    let tokens = &sequence.tokens[sequence.held.len()..][..rows];
                    self.cache.add_span(&mut sequence.held, tokens, outputs, &mut self.step)?;
                }
            }
        }
        Ok(())
    }

    /// Submits the step after the one in flight, if none of it depends on what the host has yet to see.
    fn run_ahead(&mut self, ids: &[SequenceId]) -> Option<Ticket> {
        if !self.all_in_flight(ids) || self.running(ids).any(Sequence::needs_the_host) {
            return None;
        }
        let submitted = self.fill_ahead(ids).and_then(|()| match self.members.is_empty() {
            true => Ok(None),
            false => self.submit_with_picks().map(Some),
        });
        // The caller may never ask for this step. If it does, the step is made again and fails in its turn.
        submitted.unwrap_or_else(|_| {
            self.members.iter().for_each(|member| self.cache.withdraw(&mut self.sequences[member.at].held));
            None
        })
    }

    fn fill_ahead(&mut self, ids: &[SequenceId]) -> Result<()> {
        self.step.clear();
        self.members.clear();
        for &id in ids {
            let Some(at) = self.find(id) else { continue };
            let sequence = &mut self.sequences[at];
            let len = sequence.tokens.len() + 1;
            if let (Status::Running, Some(output)) = (sequence.status, sequence.output)
                && sequence.status_at(len, self.capacity.context) == Status::Running
            {
                self.members.push(Member { id, at, outputs: 1, end: len });
                self.cache.add_span(&mut sequence.held, &[PICKED | output], 1, &mut self.step)?;
            }
        }
        Ok(())
    }

    fn submit_with_picks(&mut self) -> Result<Ticket> {
        for member in self.members.iter().filter(|member| member.outputs > 0) {
            let Sequence { tokens, prompt_len, sampling, .. } = &self.sequences[member.at];
            let (width, drawn) = (self.cache.layout.logits, member.end - prompt_len);
            let pick = self.sampler.describe(sampling, tokens.split_at(*prompt_len), drawn, width, &mut self.step.seen);
            self.step.picks.push(pick);
        }
        self.submit()
    }

    fn submit(&mut self) -> Result<Ticket> {
        let ticket = self.executor.submit(&self.step)?;
        for &Member { at, end, .. } in &self.members {
            let sequence = &mut self.sequences[at];
            self.cache.commit(&mut sequence.held, end);
            if sequence.boundary == Some(end) {
                self.cache.snapshot(&mut sequence.held)?;
            }
        }
        Ok(ticket)
    }

    /// Makes the step last submitted the one in flight.
    fn take_off(&mut self, ticket: Ticket) {
        for (output, member) in (0..).zip(self.members.iter().filter(|member| member.outputs > 0)) {
            self.sequences[member.at].output = Some(output);
        }
        self.in_flight.clone_from(&self.members);
        self.flight = Some(ticket);
    }

    fn pick_on_host(&mut self, ticket: Ticket, report: &mut impl FnMut(SequenceId, Event)) -> Result<()> {
        let width = self.cache.layout.logits;
        let mut logits = self.executor.wait(ticket)?;
        for &Member { id, at, outputs, end } in &self.members {
            let sequence = &mut self.sequences[at];
            let rows;
            (rows, logits) = logits.split_at(outputs * width);
            if let Some(bad) = rows.chunks(width).position(|row| !row::is_finite(row)) {
                sequence.picked = Some(Err(Error::NotFinite { sequence: id, position: end - outputs + bad }));
                continue;
            }
            let unasked = sequence.logits_from.saturating_sub(end - outputs);
            rows.chunks(width).skip(unasked).for_each(|row| report(id, Event::Logits(row)));
            if sequence.pending() == 0 && sequence.max_tokens > 0 {
                let (prompt, answer) = sequence.tokens.split_at(sequence.prompt_len);
                let token = self.sampler.pick(&rows[rows.len() - width..], &sequence.sampling, prompt, answer);
                sequence.picked = Some(Ok(token));
            }
        }
        Ok(())
    }

    /// Reports the tokens that wait, and the first failure.
    fn deliver(&mut self, ids: &[SequenceId], report: &mut impl FnMut(SequenceId, Event)) -> Result<()> {
        let mut outcome = Ok(());
        for &id in ids {
            let Some(at) = self.find(id).filter(|&at| self.sequences[at].status == Status::Running) else { continue };
            let sequence = &mut self.sequences[at];
            match sequence.picked.take() {
                Some(Ok(token)) => {
                    sequence.tokens.push(token);
                    sequence.status = sequence.status_at(sequence.tokens.len(), self.capacity.context);
                    report(id, Event::Token(token));
                }
                Some(Err(error)) => {
                    self.fail(at);
                    outcome = outcome.and(Err(error));
                }
                None if sequence.pending() == 0 => sequence.status = Status::Done,
                None => {}
            }
        }
        outcome
    }

    fn fail_members(&mut self) {
        (0..self.members.len()).for_each(|member| self.fail(self.members[member].at));
    }

    fn fail(&mut self, at: usize) {
        self.sequences[at].status = Status::Failed;
        self.cache.clear(&mut self.sequences[at].held);
    }
}
