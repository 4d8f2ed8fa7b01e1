//! What is asked of the engine, and who hears the answer.

use crate::{Error, Layout, Result, Sampling, Scope};
use lowbeam_plan::{Capacity, Images, Skill};
use std::sync::Arc;

/// One prompt to run, and how to continue it.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// Their features take the place of some tokens' embeddings. Those tokens must still be in the vocabulary.
    pub images: Images,
    /// The most tokens to sample after the prompt. With 0, only the prompt runs.
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// The client gets the logits of this position and of every later one.
    pub logits_from: Option<usize>,
    /// Whether the client is a logits processor: it sees, and may change, the logits of each token before that is
    /// sampled. Sampling then happens on the host.
    pub has_logits_processor: bool,
    /// Positions up to which later prompts are likely to be the same, such as the ends of messages. A model that needs
    /// state checkpoints leaves one near each, or near the prompt's end if there are none.
    pub boundaries: Vec<usize>,
    /// Whether it must leave nothing in the prefix cache.
    pub transient: bool,
    /// Decides whose cached prefixes it may use, and who may use its own.
    pub scope: Scope,
    /// The requests of one group, such as several answers to one prompt, together get one request's share of the
    /// sequence slots and the memory.
    pub group: Option<u64>,
    /// It must be a skill of the engine's plan.
    pub skill: Option<Arc<Skill>>,
    /// Draft tokens to verify in place of those that the engine would propose.
    pub fixed_draft: Option<FixedDraft>,
}

/// Draft tokens that come with a request, for tests and benchmarks.
#[derive(Clone, Debug)]
pub struct FixedDraft {
    /// A draft token for each position of the answer.
    pub answer: Vec<u32>,
    /// The number of them that each step verifies.
    pub length: usize,
}

impl Request {
    /// Checks that the prompt fits the context, that all tokens exist, and that the sampling settings are in range.
    pub fn check(&self, context: usize, vocabulary: usize) -> Result<()> {
        let tokens = self.prompt.len();
        if tokens == 0 {
            return Err(Error::EmptyPrompt);
        }
        if tokens > context {
            return Err(Error::PromptTooLong { tokens, context });
        }
        let draft_tokens = self.fixed_draft.iter().flat_map(|draft| &draft.answer);
        for &token in self.prompt.iter().chain(draft_tokens) {
            if token as usize >= vocabulary {
                return Err(Error::UnknownToken { token, vocabulary });
            }
        }
        self.sampling.check()
    }

    /// Checks that the images lie within the prompt, fit the model, and can each run in one step if they must.
    pub(crate) fn check_images(&self, layout: Layout, capacity: Capacity) -> Result<()> {
        let refuse = |cause: &str| Err(Error::Image(cause.into()));
        for image in self.images.iter() {
            let tokens = image.positions.len();
            if layout.image_width == 0 {
                return refuse("this model takes no images; send only text, or choose another model");
            }
            if image.embedding.features.len() != tokens * layout.image_width {
                return refuse("the vision tower's results do not fit this model; use the tower that was made for it");
            }
            if image.positions.end > self.prompt.len() {
                return refuse("an image reaches past the end of the prompt; give it a token for each of its rows");
            }
            if !layout.needs_whole_images {
                continue;
            }
            if tokens > capacity.rows {
                return Err(Error::ImageTooLarge { tokens, rows: capacity.rows });
            }
            let outputs = self.logits_from.map_or(0, |first| image.positions.end.saturating_sub(first).min(tokens));
            if outputs > capacity.outputs {
                return refuse("one step cannot return the logits of a whole image; ask only for those after it");
            }
        }
        Ok(())
    }
}

/// Whether a client wants its request to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    Now,
    /// The client has a backlog. Its request pauses, and its sequence slot goes to any request that needs one.
    Later,
    /// The client has hung up, and its request ends.
    Gone,
}

/// Why a request ended, if it did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It has run its prompt and sampled `max_tokens`.
    Done,
    /// Its last token does not fit the context, so no further one can be sampled.
    ContextFull,
    /// Its client wanted no token after the last.
    Stopped,
    /// Its client is [gone](Interest::Gone).
    Abandoned,
}

/// The other end of a request. The engine calls it between steps, so it must not block.
pub trait Client: Send {
    /// The engine asks this before every step.
    fn interest(&self) -> Interest {
        Interest::Now
    }

    /// The request has got a sequence slot for the first time, and found this many prompt tokens in the prefix cache.
    fn started(&mut self, _cached: usize) {}

    /// This many tokens of the prompt have run, and more are to come.
    fn progress(&mut self, _tokens: usize) {}

    /// Takes the logits of the next position that the request asked for. They are all finite.
    fn logits(&mut self, _row: &[f32]) {}

    /// The logits processor, if the request has asked for one. It changes the logits from which the next token is
    /// sampled, and must leave them finite. An error ends the request.
    fn process_logits(&mut self, _row: &mut [f32]) -> std::result::Result<(), String> {
        Ok(())
    }

    /// Takes a token, with the model's unprocessed logits if it was sampled on the host, and says whether to go on.
    fn token(&mut self, _id: u32, _logits: Option<&[f32]>) -> bool {
        true
    }

    /// The last call, which every request gets.
    fn end(self: Box<Self>, outcome: Result<Ending>);
}
