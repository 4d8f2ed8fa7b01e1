//! A request, and how far it has come.

use crate::{Result, Sampling, cache::Held};

/// Never used twice, so the id of an evicted sequence names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId(pub(crate) u64);

impl SequenceId {
    /// The sequences must be in the order of their starts.
    pub(crate) fn find_in(self, sequences: &[Sequence]) -> Option<usize> {
        sequences.binary_search_by_key(&self.0, |sequence| sequence.id.0).ok()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Request<'a> {
    pub prompt: &'a [u32],
    /// The most tokens to pick after the prompt.
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// Report the logits of this position and of every later one.
    pub logits_from: Option<usize>,
    /// A position in the prompt that the next prompt will likely share, such as the end of the last message.
    pub boundary: Option<usize>,
    /// A parked sequence whose cache to use as far as the prompts agree. It is taken over.
    pub resume: Option<SequenceId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It has tokens to run.
    Running,
    /// It has run its prompt and picked `max_tokens`.
    Done,
    /// Its last token has no place in the context.
    ContextFull,
    /// A step failed, and its cache is gone.
    Failed,
    /// It only keeps its cache, until a request resumes it or needs the room.
    Parked,
}

pub(crate) struct Sequence {
    pub id: SequenceId,
    pub status: Status,
    /// The prompt, then the picked tokens. The cache has the first `held.len()`.
    pub tokens: Vec<u32>,
    pub held: Held,
    pub prompt_len: usize,
    pub max_tokens: usize,
    pub sampling: Sampling,
    pub logits_from: usize,
    pub boundary: Option<usize>,
    /// The output of the step in flight that is its next token.
    pub output: Option<u32>,
    /// Its next token, or why there is none, until the caller steps it.
    pub picked: Option<Result<u32>>,
}

impl Sequence {
    /// Whether the step that picks its next token has been submitted.
    pub fn is_ahead(&self) -> bool {
        self.output.is_some() || self.picked.is_some()
    }

    /// Whether the step after the one that picks its next token needs that token, or gives logits, on the host.
    pub fn needs_the_host(&self) -> bool {
        self.sampling.penalises() || self.logits_from <= self.tokens.len()
    }

    pub fn pending(&self) -> usize {
        self.tokens.len() - self.held.len()
    }

    /// The tokens and outputs of the next span, given the room left in a step.
    pub fn next_span(&self, rows: usize, outputs: usize) -> (usize, usize) {
        let start = self.held.len();
        let picks_at = if self.max_tokens > 0 { self.tokens.len() - 1 } else { usize::MAX };
        let first_output = self.logits_from.min(picks_at).max(start);
        let boundary = self.boundary.filter(|&boundary| boundary > start).unwrap_or(usize::MAX);
        let end = self.tokens.len().min(start + rows).min(boundary).min(first_output.saturating_add(outputs));
        (end - start, end.saturating_sub(first_output))
    }

    /// The status once a pick has made it `len` tokens long.
    pub fn status_at(&self, len: usize, context: usize) -> Status {
        if len - self.prompt_len >= self.max_tokens {
            Status::Done
        } else if len > context {
            Status::ContextFull
        } else {
            Status::Running
        }
    }
}
