//! Runs requests on a back end: the scheduler, the paged cache, the prefix cache, sampling, skills and
//! speculation. Internal to lowbeam.
//!
//! [`Engine::add`] queues a [`Request`], and each [`Engine::step`] advances as many as there is room for, telling their
//! [`Client`]s. The engine knows no text and no threads, and never waits but on the device.

mod admission;
mod cache;
mod draft;
mod engine;
mod layout;
mod pool;
mod prefix;
mod record;
mod request;
mod row;
mod sample;
mod schedule;
mod scope;
mod sequence;
mod skills;
mod step;

pub use draft::{DraftModel, Drafter, Drafting, Guesses};
pub use engine::{Engine, Totals, Usage};
pub use layout::{Layout, Limits};
pub use record::Record;
pub use request::{Client, Ending, Interest, Request};
pub use row::{is_finite, log_probabilities};
pub use sample::{Sampler, Sampling};
pub use scope::Scope;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the prompt has no tokens; give some text")]
    EmptyPrompt,
    #[error("the prompt has {tokens} tokens, but the context holds {context}; shorten it or raise the context")]
    PromptTooLong { tokens: usize, context: usize },
    #[error("token id {token} is outside the model's vocabulary of {vocabulary}")]
    UnknownToken { token: u32, vocabulary: usize },
    #[error("{name} must be {range}, not {value}")]
    Sampling { name: &'static str, range: &'static str, value: f32 },
    #[error(
        "the model computed NaN or infinity at position {position}: its weights are likely damaged; \
         check them with `lowbeam verify`, or download them again"
    )]
    NotFinite { position: usize },
    #[error(
        "out of memory: {tokens} tokens need {} MB of KV cache, but it has {} MB and cannot grow ({cause}); \
         free some memory on the device, or send a shorter prompt",
        needed.div_ceil(1_000_000),
        available / 1_000_000
    )]
    OutOfMemory { tokens: usize, needed: usize, available: usize, cause: String },
    #[error("{0}")]
    Steering(String),
    #[error("the skill cannot be loaded: {0}")]
    Skill(String),
    #[error("{0}")]
    Backend(lowbeam_plan::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
