//! Text to ids and back: tokenizers, chat templates, streaming, tool calls and grammars. Internal to lowbeam.

/// Returns an [`Error`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error(format!($($message)+)));
        }
    };
}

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

/// One line that names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The most characters of a model file's own words that an error repeats.
const MAX_QUOTED_CHARS: usize = 300;

/// Makes untrusted text fit into a one-line message.
fn brief(text: impl std::fmt::Display) -> String {
    text.to_string().chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_QUOTED_CHARS).collect()
}
