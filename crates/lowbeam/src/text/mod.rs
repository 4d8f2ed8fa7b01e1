//! What a model is asked in words: messages, tools and constraints, and the tokenizer that makes a prompt of them.

mod constraint;
mod conversation;
mod images;
mod infill;
mod message;
mod shared_prefix;
mod tokenizer;

pub use constraint::Constraint;
pub use conversation::{Conversation, Tool, ToolChoice};
pub(crate) use images::{check_image_tokens, size_of_image};
pub use infill::{Infill, InfillPrompt};
pub use message::Message;
pub(crate) use shared_prefix::RenderedConversation;
pub(crate) use tokenizer::RenderUpTo;
pub use tokenizer::{Prompt, Tokenizer};
