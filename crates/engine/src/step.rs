//! The one place where steps are submitted and waited for, and tokens picked.
//!
//! A step enters the cache's books when it is submitted, since later ones run after it. If nothing in it needs the
//! host, it stays in flight while the next is made, on tokens that only the device knows.

use crate::{Drafter, Ending, Engine, Error, Result, Sampler, Sampling, engine::position, row, sequence::Sequence};
use lowbeam_plan::{NO_SAMPLE, Ticket};
use std::ops::Range;

/// A sequence's part in a step.
pub(crate) struct Member {
    pub id: u64,
    pub first_row: usize,
    /// Its outputs, and the positions at which its span starts and ends, all without its guesses.
    pub outputs: Range<usize>,
    pub start: usize,
    pub end: usize,
    pub guesses: usize,
    /// The slots that get the recurrent state before each guess.
    pub saves: Vec<u32>,
    /// Whether it has landed, and made a token.
    pub picked: bool,
}

/// A step that has been submitted.
#[derive(Clone, Copy)]
pub(crate) struct Flight {
    ticket: Ticket,
    /// Whether tokens come back, and not logits.
    picks: bool,
    /// Whether the next step must wait for what the host makes of this one.
    needs_host: bool,
}

impl Engine {
    /// Runs a step of the requests whose turn it is, and says whether there was anything to do.
    ///
    /// Logits that are not finite fail their own request alone. A failure of the device fails all that are running.
    pub fn step(&mut self) -> bool {
        let before = (self.totals.preemptions, self.sequences.len());
        self.schedule();
        // Whoever has lost a place, or has waited for one that is free now, gets a chance in the next step.
        let has_changed = (self.totals.preemptions, self.sequences.len()) != before
            && self.sequences.iter().any(|sequence| !sequence.paused);
        let launched = (!self.members.is_empty()).then(|| self.launch());
        let busy = launched.is_some() || self.flight.is_some() || has_changed;
        let landed = self.land().and_then(|()| self.skills.sweep(self.executor.as_mut()));
        let outcome = match launched {
            Some(launched) => landed.and(launched).and_then(|flight| self.take_off(flight)),
            None => landed,
        };
        if let Err(error) = outcome {
            self.fail_all(&error);
        }
        busy
    }

    fn launch(&mut self) -> lowbeam_plan::Result<Flight> {
        let (mut on_device, mut on_host, mut penalised) = (false, false, false);
        for member in self.members.iter().filter(|member| !member.outputs.is_empty()) {
            let Some(at) = position(&self.sequences, member.id) else { continue };
            let sequence = &self.sequences[at];
            *if sequence.on_host { &mut on_host } else { &mut on_device } = true;
            penalised |= sequence.sampling.penalises();
        }
        let picks = self.executor.samples_tokens() && (on_device || !on_host);
        if picks {
            self.describe_picks();
        }
        self.step.state_copies.append(&mut self.cache.copies);
        let ticket = self.executor.submit(&self.step)?;
        self.totals.steps += 1;
        self.totals.rows += self.step.tokens.len() as u64;
        for &Member { id, end, .. } in &self.members {
            let Some(at) = position(&self.sequences, id) else { continue };
            let Sequence { tokens, held, marks, transient, .. } = &mut self.sequences[at];
            let reading = end - held.len > 1 && !*transient;
            self.cache.commit(held, end);
            if if self.cache.layout.forgets() { marks.contains(&end) && end <= tokens.len() } else { reading } {
                self.cache.publish(tokens, held, self.executor.as_mut());
            }
        }
        let drafts =
            matches!(self.drafting.drafter, Some(Drafter::Head)) || self.members.iter().any(|own| own.guesses > 0);
        Ok(Flight { ticket, picks, needs_host: !picks || on_host || penalised || drafts })
    }

    fn describe_picks(&mut self) {
        for member in &self.members {
            let Some(at) = position(&self.sequences, member.id) else { continue };
            let Sequence { tokens, prompt_len, sampling, on_host, draft, .. } = &mut self.sequences[at];
            let (sampling, known) = (if *on_host { &Sampling::default() } else { &*sampling }, tokens.len());
            let (width, drawn) = (self.cache.layout.logits, member.end.saturating_sub(*prompt_len));
            for guessed in member.outputs.clone().map(|_| 0).chain(1..=member.guesses) {
                tokens.extend(guessed.checked_sub(1).map(|last| draft.tokens[last]));
                let (text, seen) = (tokens.split_at(*prompt_len), &mut self.step.penalized_tokens);
                self.step.samples.push(self.sampler.describe(sampling, text, drawn + guessed, width, seen));
            }
            tokens.truncate(known);
        }
    }

    /// Makes the step just submitted the one in flight, and waits for it at once if the next one depends on that.
    fn take_off(&mut self, flight: Flight) -> lowbeam_plan::Result<()> {
        std::mem::swap(&mut self.members, &mut self.in_flight);
        self.flight = Some(flight);
        if flight.needs_host || self.sequences.iter().any(|sequence| sequence.running && sequence.draft.eager) {
            return self.land();
        }
        for member in self.in_flight.iter().filter(|member| !member.outputs.is_empty()) {
            if let Some(at) = position(&self.sequences, member.id) {
                self.sequences[at].output = Some(member.outputs.start as u32);
            }
        }
        Ok(())
    }

    /// Waits for the step in flight, if any, and gives its sequences what it found.
    fn land(&mut self) -> lowbeam_plan::Result<()> {
        let Some(Flight { ticket, picks, .. }) = self.flight.take() else { return Ok(()) };
        let (width, context) = (self.cache.layout.logits, self.capacity.context);
        let mut logits: &[f32] = &[];
        if picks {
            self.executor.wait_for_samples(ticket)?.clone_into(&mut self.picks);
        } else {
            logits = self.executor.wait(ticket)?;
        }
        let mut ended = Vec::new();
        for member in &mut self.in_flight {
            let Some(at) = position(&self.sequences, member.id) else { continue };
            let (sequence, mut right) = (&mut self.sequences[at], 0);
            if member.end < sequence.prompt_len {
                sequence.client.progress(member.end);
            }
            let outcome = loop {
                let (outputs, end) = (member.outputs.start + right..member.outputs.end + right, member.end + right);
                let outcome = if outputs.is_empty() {
                    Ok(sequence.read_to(end))
                } else if !picks {
                    let rows = &logits[outputs.start * width..outputs.end * width];
                    sequence.take_logits(rows, (outputs.len(), end), context, &mut self.sampler, &mut self.steered)
                } else if sequence.on_host {
                    logits = &[];
                    let rows = self.executor.logits_of(outputs.clone())?;
                    sequence.take_logits(rows, (outputs.len(), end), context, &mut self.sampler, &mut self.steered)
                } else {
                    match self.picks[outputs.start] {
                        NO_SAMPLE => Err(Error::NotFinite { position: end - 1 }),
                        token => Ok(sequence.take_token(token, None, context)),
                    }
                };
                member.picked = !outputs.is_empty() && sequence.tokens.len() > end;
                self.totals.generated_tokens += u64::from(member.picked);
                if right == member.guesses
                    || !matches!(outcome, Ok(None))
                    || sequence.tokens[end] != sequence.draft.tokens[right]
                {
                    break outcome;
                }
                right += 1;
            };
            if member.guesses > 0 {
                let state = (right < member.saves.len()).then(|| member.saves.swap_remove(right));
                member.saves.drain(..).for_each(|slot| self.cache.slots.release(slot));
                self.cache.go_back(&mut sequence.held, member.end + right, state);
                sequence.draft.settle(right);
                self.totals.drafted_tokens += member.guesses as u64;
                self.totals.accepted_tokens += right as u64;
            }
            ended.extend(outcome.transpose().map(|outcome| (member.id, outcome)));
        }
        let drafted = self.draft(&ended.iter().map(|(id, _)| *id).collect::<Vec<_>>());
        for (id, outcome) in ended {
            position(&self.sequences, id).into_iter().for_each(|at| self.end(at, outcome.clone()));
        }
        drafted
    }

    /// After a failure of the device, nothing in the cache can be trusted.
    fn fail_all(&mut self, error: &lowbeam_plan::Error) {
        for at in (0..self.sequences.len()).rev() {
            if self.sequences[at].running || self.sequences[at].output.is_some() {
                self.end(at, Err(Error::Backend(error.clone())));
            }
        }
        for member in self.members.iter_mut().chain(&mut self.in_flight) {
            member.saves.drain(..).for_each(|slot| self.cache.slots.release(slot));
        }
        self.cache.clear_prefixes();
        self.cache.copies.clear();
    }
}

impl Sequence {
    /// How it ends, if it picks nothing and `end` tokens of it have run.
    fn read_to(&self, end: usize) -> Option<Ending> {
        (self.max_tokens == 0 && end == self.tokens.len()).then_some(Ending::Done)
    }

    /// `rows` is `count` rows of logits, the last of which comes before position `end`.
    fn take_logits(
        &mut self,
        rows: &[f32],
        (count, end): (usize, usize),
        context: usize,
        sampler: &mut Sampler,
        steered: &mut Vec<f32>,
    ) -> Result<Option<Ending>> {
        let width = rows.len() / count;
        for (row, position) in rows.chunks(width).zip(end - count..) {
            if !row::is_finite(row) {
                return Err(Error::NotFinite { position });
            }
            if position == self.logits_from {
                self.client.logits(row);
                self.logits_from += 1;
            }
        }
        if end < self.tokens.len() || self.max_tokens == 0 {
            return Ok(self.read_to(end));
        }
        let row = &rows[rows.len() - width..];
        if self.steered {
            row.clone_into(steered);
            self.client.steer(steered).map_err(Error::Steering)?;
        }
        let (prompt, answer) = self.tokens.split_at(self.prompt_len);
        let token = sampler.pick(if self.steered { steered } else { row }, &self.sampling, prompt, answer);
        Ok(self.take_token(token, Some(row), context))
    }

    fn take_token(&mut self, token: u32, logits: Option<&[f32]>, context: usize) -> Option<Ending> {
        self.output = None;
        self.tokens.push(token);
        if self.client.token(token, logits) {
            self.ending_at(self.tokens.len(), context)
        } else {
            Some(Ending::Stopped)
        }
    }
}
