//! What is asked of the engine, and who hears the answer.

use crate::{Error, Guesses, Result, Sampling, Scope};
use lowbeam_plan::Skill;
use std::sync::Arc;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// The most tokens to pick after the prompt.
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// Report the logits of this position and of every later one.
    pub logits_from: Option<usize>,
    /// Its client sees, and may change, the logits of each pick. Those are then picked from on the host.
    pub steered: bool,
    /// Positions that later prompts will likely share, such as the ends of messages. With none, the prompt's end.
    pub boundaries: Vec<usize>,
    /// Leaves nothing in the prefix cache.
    pub transient: bool,
    /// Whose cached prefixes it may use, and who may use its own.
    pub scope: Scope,
    /// Requests of one group, such as several answers to one prompt, get one share of the places and the memory.
    pub group: Option<u64>,
    /// Of the engine's plan.
    pub skill: Option<Arc<Skill>>,
    pub guesses: Option<Guesses>,
}

impl Request {
    pub fn check(&self, context: usize, vocabulary: usize) -> Result<()> {
        let tokens = self.prompt.len();
        if tokens == 0 {
            return Err(Error::EmptyPrompt);
        }
        if tokens > context {
            return Err(Error::PromptTooLong { tokens, context });
        }
        if let Some(&token) = self
            .prompt
            .iter()
            .chain(self.guesses.iter().flat_map(|guesses| &guesses.answer))
            .find(|&&token| token as usize >= vocabulary)
        {
            return Err(Error::UnknownToken { token, vocabulary });
        }
        self.sampling.check()
    }
}

/// Whether a client wants its request to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    Now,
    /// It has a backlog. Its place goes to any request that needs one.
    Later,
    Gone,
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It has run its prompt and picked `max_tokens`.
    Done,
    /// Its last token has no place in the context.
    ContextFull,
    /// Its client wanted no token after the last.
    Stopped,
    /// Its client is [gone](Interest::Gone).
    Abandoned,
}

/// The other end of a request. It is called between steps, so it must not block.
pub trait Client: Send {
    /// Asked before every step.
    fn interest(&self) -> Interest {
        Interest::Now
    }

    /// The request has its first place, and found so many tokens of its prompt in the cache.
    fn started(&mut self, _cached: usize) {}

    /// So many tokens of its prompt have run, and more are to come.
    fn progress(&mut self, _tokens: usize) {}

    /// The logits, all finite, of the next position that the request asked for.
    fn logits(&mut self, _row: &[f32]) {}

    /// Changes the logits that a steered request's next token is picked from. They must stay finite.
    fn steer(&mut self, _row: &mut [f32]) -> std::result::Result<(), String> {
        Ok(())
    }

    /// Takes a token, with the model's own logits if it was picked on the host, and says whether to go on.
    fn token(&mut self, _id: u32, _logits: Option<&[f32]>) -> bool {
        true
    }

    fn end(self: Box<Self>, outcome: Result<Ending>);
}
