//! Runs requests on a back end, with continuous batching, a paged KV cache, prefix caching, sampling, skills (LoRA
//! adapters and replaced weights) and speculative decoding. Internal to lowbeam.
//!
//! [`Engine::add`] queues a [`Request`], and each [`Engine::step`] advances as many as there is room for, telling their
//! [`Client`]s. The engine knows no text and no threads, and waits only for the device. It composes four parts:
//!
//! | Module | Job |
//! | --- | --- |
//! | `scheduler` | decides which sequences run, which wait, and how many tokens each gets in the next step |
//! | `kv_cache` | keeps the block tables, the pools of pages and state slots, and the prefix cache |
//! | `runner` | builds a step from what was scheduled, submits it, and turns its outputs into tokens |
//! | `draft` | proposes the draft tokens that the next step verifies |

mod draft;
mod draft_state;
mod engine;
mod error;
mod fit;
mod kv_cache;
mod layout;
mod prompt_lookup;
mod queue;
mod record;
mod request;
mod resources;
mod row;
mod runner;
mod sampling;
mod scheduler;
mod scope;
mod sequence;
mod skills;
mod softmax;
mod span;
mod usage;

pub use draft::{DraftModel, Drafter, Drafting};
pub use engine::Engine;
pub use error::{Error, Result};
pub use layout::{Layout, Limits};
pub use record::Record;
pub use request::{Client, Ending, FixedDraft, Interest, Request};
pub use row::{is_finite, log_probabilities};
pub use sampling::{Sampler, Sampling};
pub use scope::Scope;
pub use softmax::Softmax;
pub use usage::{Totals, Usage};
