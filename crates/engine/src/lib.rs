//! Runs sequences of tokens on a back end: the paged cache, ragged steps and sampling. Internal to lowbeam.
//!
//! [`Engine::start`] makes a sequence of a [`Request`], and [`Engine::step`] advances any number of them at once.
//! Which ones go into a step is the caller's choice. The engine knows no text and never waits but on the device.

mod cache;
mod engine;
mod layout;
mod pool;
mod row;
mod sample;
mod sequence;
mod step;

pub use engine::{Engine, Usage};
pub use layout::{Layout, Limits};
pub use sample::{Sampler, Sampling};
pub use sequence::{Request, SequenceId, Status};
pub use step::Event;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the prompt has no tokens; give some text")]
    EmptyPrompt,
    #[error("the prompt has {tokens} tokens, but the context holds {context}; shorten it or raise the context")]
    PromptTooLong { tokens: usize, context: usize },
    #[error("token id {token} is outside the model's vocabulary of {vocabulary}")]
    UnknownToken { token: u32, vocabulary: usize },
    #[error("{name} must be {range}, not {value}")]
    Sampling { name: &'static str, range: &'static str, value: f32 },
    #[error("all {0} of the model's sequences are in use; finish one, or load the model with more")]
    Busy(usize),
    #[error("the cache has no free {0}")]
    CacheFull(&'static str),
    #[error(
        "the model computed NaN or infinity at position {position}: its weights are likely damaged; \
         check them with `lowbeam verify`, or download them again"
    )]
    NotFinite { sequence: SequenceId, position: usize },
    #[error(transparent)]
    Backend(#[from] lowbeam_plan::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
