//! A request, and how far it has come.

use crate::{Sampling, cache::Held};

/// Never used twice, so the id of an evicted sequence names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId(pub(crate) u64);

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
}

impl Sequence {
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

    /// The status once every token has run and any next one is picked.
    pub fn status_after_pick(&self, context: usize) -> Status {
        if self.tokens.len() - self.prompt_len >= self.max_tokens {
            Status::Done
        } else if self.tokens.len() > context {
            Status::ContextFull
        } else {
            Status::Running
        }
    }
}
