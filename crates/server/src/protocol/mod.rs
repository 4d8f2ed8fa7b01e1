//! The protocols, with no transport. Each route's module parses its JSON into a `Job`, and has a [`Reply`] that writes
//! the job's `Run` as JSON or as events.
//!
//! The parsers do not stop at a problem. They record it in the request's [`Findings`] and go on, so that one refusal
//! lists all problems. So where a parser returns an `Option`, even an `Option<()>`, `None` means only that it has given
//! that part of the request up: any problem is recorded already.

// The routes.
pub mod chat;
pub mod completions;
pub mod encoding;
pub mod llama;
pub mod messages;
pub mod metrics;
pub mod models;
pub mod ollama;
pub mod responses;
pub mod skills;
pub mod tokens;

// What they share.
pub mod affinity;
mod constraints;
mod content;
mod context;
mod dialogue;
pub mod fields;
mod findings;
mod images;
mod infill;
mod openai;
mod privacy;
mod reply;
mod settings;
mod tools;

pub use context::{AnswerFn, ParseFn, RequestContext};
pub use findings::Findings;
pub use reply::{Events, Reply};
