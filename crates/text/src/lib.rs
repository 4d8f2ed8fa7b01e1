//! Text to ids and back: tokenizers, chat templates, streaming, tool calls and grammars. Internal to lowbeam.

#[macro_use]
extern crate lowbeam_error;

mod answer;
mod deadline;
mod grammar;
mod schema;
mod stream;
mod syntax;
mod template;
mod tokenizer;
mod tools;

pub use answer::{Form, Piece, Reader};
pub use deadline::Deadline;
pub use grammar::Constraint;
pub use template::{ChatTemplate, Prompt, RenderOptions};
pub use tokenizer::{Tokenizer, portable};
pub use tools::{Tool, ToolChoice, Tools};

pub use lowbeam_error::{Error, Result};

/// The most characters of a model file's own words that an error repeats.
const MAX_QUOTED_CHARS: usize = 300;

/// Makes untrusted text fit into a one-line message.
fn brief(text: impl std::fmt::Display) -> String {
    text.to_string().chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_QUOTED_CHARS).collect()
}
