//! A request, and how far it has come.

use crate::{Client, Ending, Request, Sampling, cache::Held, draft::Draft, scope::Origin};
use lowbeam_plan::Skill;
use std::sync::Arc;

/// The order in which sequences get places and memory, lowest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub turn: usize,
    pub id: u64,
}

pub(crate) struct Sequence {
    /// Ascending in the order of arrival.
    pub id: u64,
    pub group: Option<u64>,
    /// The older sequences of its group that have not ended.
    pub turn: usize,
    pub origin: Origin,
    pub client: Box<dyn Client>,
    /// The prompt, then the picked tokens.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// The next position whose logits are to be reported.
    pub logits_from: usize,
    /// Its logits come to the host, whatever the device.
    pub on_host: bool,
    pub steered: bool,
    pub transient: bool,
    /// Starts of pages, at which a model that forgets leaves a checkpoint in the prefix cache.
    pub marks: Vec<usize>,
    /// Whether it has a place. Without one it holds nothing.
    pub running: bool,
    /// The tokens of its prompt that were in the cache when it first got one.
    pub cached: Option<usize>,
    pub paused: bool,
    /// The cache of its first `held.len` tokens, counting those of steps that are only submitted.
    pub held: Held,
    /// The output of the step in flight that is its next token.
    pub output: Option<u32>,
    pub skill: Option<Arc<Skill>>,
    /// Its skill's, while it runs; 0 with none.
    pub skill_slot: u32,
    pub draft: Draft,
}

impl Sequence {
    pub fn new(id: u64, request: Request, client: Box<dyn Client>) -> Self {
        let Request { prompt, max_tokens, sampling, logits_from, steered, transient, skill, guesses, .. } = request;
        Self {
            id,
            group: request.group,
            turn: 0,
            origin: Origin { skill: skill.as_ref().map_or(0, |skill| skill.id()), scope: request.scope },
            client,
            prompt_len: prompt.len(),
            tokens: prompt,
            max_tokens,
            sampling,
            logits_from: logits_from.unwrap_or(usize::MAX),
            on_host: steered || logits_from.is_some(),
            steered,
            transient,
            marks: Vec::new(),
            running: false,
            cached: None,
            paused: false,
            held: Held::default(),
            output: None,
            skill,
            skill_slot: 0,
            draft: Draft::new(guesses),
        }
    }

    /// Its tokens, with the one that the device is picking.
    pub fn len(&self) -> usize {
        self.tokens.len() + usize::from(self.output.is_some())
    }

    pub fn rank(&self) -> Rank {
        Rank { turn: self.turn, id: self.id }
    }

    pub fn is_in_group(&self, group: Option<u64>) -> bool {
        group.is_some() && self.group == group
    }

    /// The tokens that the next steps can run.
    pub fn pending(&self, context: usize) -> usize {
        let ends = self.output.is_some() && self.ending_at(self.len(), context).is_some();
        if !self.running || self.paused || ends { 0 } else { self.len() - self.held.len }
    }

    /// The tokens that may come from the prefix cache. Logits are not cached, so a token whose logits are needed runs.
    pub fn reusable(&self) -> &[u32] {
        &self.tokens[..self.logits_from.min(self.tokens.len() - 1)]
    }

    /// The tokens and outputs of the next span, given the room left in a step.
    pub fn next_span(&self, rows: usize, outputs: usize) -> (usize, usize) {
        let start = self.held.len;
        let picks_at = if self.max_tokens > 0 { self.len() - 1 } else { usize::MAX };
        let first_output = self.logits_from.min(picks_at).max(start);
        let mark = self.marks.iter().copied().filter(|&mark| mark > start).min().unwrap_or(usize::MAX);
        let end = self.len().min(start + rows).min(mark).min(first_output.saturating_add(outputs));
        (end - start, end.saturating_sub(first_output))
    }

    /// How it ends, if it does once a pick has made it `len` tokens long.
    pub fn ending_at(&self, len: usize, context: usize) -> Option<Ending> {
        if len - self.prompt_len >= self.max_tokens {
            Some(Ending::Done)
        } else {
            (len > context).then_some(Ending::ContextFull)
        }
    }
}
