//! Turns a step's outputs into tokens: samples on the host where needed, verifies draft tokens, and tells the clients.

use super::RunnerCounters;
use crate::{Ending, Error, Result, Sampler, row, sequence::Sequence, span::SubmittedSpan};
use lowbeam_plan::{Executor, NO_SAMPLE};
use std::ops::Range;

/// What a finished step has made.
pub(super) enum StepOutputs<'a> {
    /// A row of `width` logits for each output.
    Logits { rows: &'a [f32], width: usize },
    /// A token for each output. The logits are still on the device.
    Sampled { tokens: &'a [u32], device: &'a mut dyn Executor },
}

/// What a step has made for one sequence.
enum SequenceOutput<'a> {
    /// One or more rows of logits.
    Logits(&'a [f32]),
    /// A token that the device has sampled, or [`NO_SAMPLE`].
    Token(u32),
}

impl StepOutputs<'_> {
    /// Some of the outputs, in the form that a sequence needs.
    fn get(&mut self, outputs: Range<usize>, sequence: &Sequence) -> lowbeam_plan::Result<SequenceOutput<'_>> {
        Ok(match self {
            Self::Logits { rows, width } => SequenceOutput::Logits(&rows[outputs.start * *width..outputs.end * *width]),
            Self::Sampled { device, .. } if sequence.samples_on_host() => {
                SequenceOutput::Logits(device.logits_of(outputs)?)
            }
            Self::Sampled { tokens, .. } => SequenceOutput::Token(tokens[outputs.start]),
        })
    }
}

/// The scratch space for sampling on the host.
#[derive(Default)]
pub(super) struct OutputProcessor {
    sampler: Sampler,
    /// The copy of a row of logits that a logits processor changes.
    processed_logits: Vec<f32>,
}

impl OutputProcessor {
    /// Gives a sequence the outputs of its span, and returns the number of draft tokens that were accepted. What ends
    /// this request alone goes to the span's `outcome`; an error is a failure of the device.
    pub fn process(
        &mut self,
        span: &mut SubmittedSpan,
        sequence: &mut Sequence,
        step_outputs: &mut StepOutputs,
        counters: &mut RunnerCounters,
    ) -> lowbeam_plan::Result<usize> {
        if span.positions.end < sequence.prompt_len {
            sequence.client.progress(span.positions.end);
        }
        if span.outputs.is_empty() {
            span.outcome = ending_without_sampling(sequence, span.positions.end).map(Ok);
            return Ok(0);
        }

        // If a sampled token equals the next draft token, the output after that draft token is valid too.
        let mut accepted = 0;
        loop {
            let outputs = span.outputs.start + accepted..span.outputs.end + accepted;
            let end = span.positions.end + accepted;
            let known_tokens = sequence.tokens.len();
            let outcome = match step_outputs.get(outputs, sequence)? {
                SequenceOutput::Logits(rows) => self.process_logits(sequence, rows, end - span.outputs.len()..end),
                SequenceOutput::Token(NO_SAMPLE) => Err(Error::NotFinite { position: end - 1 }),
                SequenceOutput::Token(token) => Ok(append_token(sequence, token, None)),
            };
            span.outcome = outcome.transpose();
            span.has_next_token = sequence.tokens.len() > end;
            counters.generated_tokens += (sequence.tokens.len() - known_tokens) as u64;

            let is_draft_token_right = span.outcome.is_none()
                && accepted < span.draft_tokens
                && sequence.tokens[end] == sequence.draft.tokens[accepted];
            if !is_draft_token_right {
                return Ok(accepted);
            }
            accepted += 1;
        }
    }

    /// Takes a row of logits for each of `positions`, and reports those that the client has asked for. If the last is
    /// the sequence's last, it samples the next token. Returns how the request ends, if it does.
    fn process_logits(
        &mut self,
        sequence: &mut Sequence,
        rows: &[f32],
        positions: Range<usize>,
    ) -> Result<Option<Ending>> {
        let width = rows.len() / positions.len();
        for (logits, position) in rows.chunks(width).zip(positions.clone()) {
            if !row::is_finite(logits) {
                return Err(Error::NotFinite { position });
            }
            if sequence.logits_from == Some(position) {
                sequence.client.logits(logits);
                sequence.logits_from = Some(position + 1);
            }
        }
        if positions.end < sequence.tokens.len() || sequence.max_tokens == 0 {
            return Ok(ending_without_sampling(sequence, positions.end));
        }
        let last_row = &rows[rows.len() - width..];
        let token = self.sample(sequence, last_row)?;
        Ok(append_token(sequence, token, Some(last_row)))
    }

    /// Samples a sequence's next token, after its logits processor if it has one.
    fn sample(&mut self, sequence: &mut Sequence, model_logits: &[f32]) -> Result<u32> {
        let logits = if sequence.has_logits_processor {
            model_logits.clone_into(&mut self.processed_logits);
            sequence.client.process_logits(&mut self.processed_logits).map_err(Error::LogitsProcessor)?;
            &self.processed_logits
        } else {
            model_logits
        };
        let (prompt, answer) = sequence.tokens.split_at(sequence.prompt_len);
        Ok(self.sampler.pick(logits, &sequence.sampling, prompt, answer))
    }
}

/// A request for no tokens is done once all of its prompt has been computed.
fn ending_without_sampling(sequence: &Sequence, computed_tokens: usize) -> Option<Ending> {
    (sequence.max_tokens == 0 && computed_tokens == sequence.tokens.len()).then_some(Ending::Done)
}

/// Gives a sampled token to a sequence and its client. Returns how the request ends, if it does.
fn append_token(sequence: &mut Sequence, token: u32, logits: Option<&[f32]>) -> Option<Ending> {
    sequence.output_in_flight = None;
    sequence.tokens.push(token);
    let wants_more = sequence.client.token(token, logits);
    if wants_more { sequence.ending_at(sequence.tokens.len()) } else { Some(Ending::Stopped) }
}
