//! Text to token ids and back. Internal to lowbeam.
//!
//! | Module | Job |
//! | --- | --- |
//! | `tokenizer` | BPE, WordPiece and Unigram tokenizers, read from `tokenizer.json` or from a GGUF |
//! | `template` | chat templates: from messages and tools to a prompt |
//! | `answer` | streaming detokenisation, stop strings, and the reasoning and tool-call parsers |
//! | `grammar` | constrained decoding: from schemas, grammars and tools to a token mask |
//! | `schema` | resolving and validating JSON schemas |
//! | `syntax` | how each model family spells reasoning and tool calls |

mod answer;
mod deadline;
mod form;
mod grammar;
mod schema;
mod syntax;
mod template;
mod tokenizer;
mod tools;

pub use answer::{Piece, Reader};
pub use deadline::Deadline;
pub use form::Form;
pub use grammar::Constraint;
pub use template::{ChatTemplate, FamilyTemplate, ImageSlots, Opening, Prompt, RenderOptions};
pub use tokenizer::{EncoderInput, Infill, Tokenizer, for_gguf, portable};
pub use tools::{Tool, ToolChoice, Tools};

pub use lowbeam_error::{Error, Result};

/// The most characters of untrusted text that an error repeats.
const MAX_EXCERPT_CHARS: usize = 300;

/// Makes untrusted text fit into a one-line message: cut short, with a space for each control character.
///
/// What is quoted here is often prose for the user, such as the message of a template's `raise_exception`. So nothing
/// is escaped, as [`lowbeam_error::printable`] would do to line breaks and combining marks.
fn excerpt(text: impl std::fmt::Display) -> String {
    text.to_string().chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_EXCERPT_CHARS).collect()
}
