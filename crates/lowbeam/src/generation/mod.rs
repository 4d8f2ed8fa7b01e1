//! Running a model: generating answers, chatting, and reading logits.
//!
//! A generation has two ends, joined by a mailbox. The caller holds a [`Generation`]. The engine, on the model's
//! thread, holds a `GenerationClient`, which applies the logits processors and turns tokens into [`Part`]s.

mod chat;
mod client;
mod logits;
mod options;
mod part;
mod repetition;
mod sampling;
mod start;
mod stream;

pub use chat::Chat;
pub use logits::Logits;
pub(crate) use options::AnswerDefaults;
pub use options::GenerateOptions;
pub use part::{Finish, Part, Token};
pub use stream::Generation;
