//! What a model is asked to reply to.

use super::message::Message;
use crate::image::Image;
use lowbeam_text::Tools;
use serde_json::{Map, Value};
use std::sync::{Arc, OnceLock};

/// Messages, and all else that goes into the chat template. See [`Model::reply`](crate::Model::reply).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Conversation {
    pub(super) messages: Vec<Message>,
    pub(super) variables: Map<String, Value>,
    pub(super) tools: Tools,
    pub(super) continue_final_message: bool,
    /// Filled by the first reply, so that further replies need not render the preamble again. Whatever changes the
    /// system prompt, the tools or the variables must clear it.
    pub(super) preamble: OnceLock<Preamble>,
}

/// The tokens of a conversation's system prompt and tools, rendered without the messages that follow them.
#[derive(Clone, Debug)]
pub(super) struct Preamble {
    /// The identity of the tokenizer that rendered it.
    pub tokenizer: Arc<()>,
    pub ids: Vec<u32>,
}

/// A function that the model may call. Its calls come as [`Part::ToolCall`](crate::Part::ToolCall).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Tool(lowbeam_text::Tool);

/// Whether the model calls tools. Each choice is enforced.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It sees the tools, but calls none.
    None,
    /// The answer is calls, whose arguments fit their schemas.
    Required,
    /// The answer is one such call, of this tool.
    Named(String),
}

impl Tool {
    /// `parameters` is the JSON schema of an object. Without it the arguments are `{}`.
    pub fn new(name: &str, description: Option<&str>, parameters: Option<Value>) -> Self {
        Self(lowbeam_text::Tool {
            name: name.into(),
            description: description.map(Into::into),
            parameters,
            strict: false,
        })
    }

    /// Holds the arguments to the schema under [`ToolChoice::Auto`] too, where otherwise they are any JSON object.
    /// A finished call that breaks it is an error.
    pub fn strict(mut self, strict: bool) -> Self {
        self.0.strict = strict;
        self
    }
}

impl Conversation {
    /// A conversation in which the model is to answer the last of these messages.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Offers tools. A model whose template has none gets them in a system prompt.
    pub fn tools(mut self, tools: Vec<Tool>) -> Self {
        self.preamble.take();
        self.tools.list = tools.into_iter().map(|tool| tool.0).collect();
        self
    }

    /// Forces or forbids calls.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.preamble.take();
        self.tools.choice = match choice {
            ToolChoice::Auto => lowbeam_text::ToolChoice::Auto,
            ToolChoice::None => lowbeam_text::ToolChoice::None,
            ToolChoice::Required => lowbeam_text::ToolChoice::Required,
            ToolChoice::Named(name) => lowbeam_text::ToolChoice::Named(name),
        };
        self
    }

    /// Whether an answer may hold several calls, as it may by default.
    pub fn parallel_tool_calls(mut self, parallel: bool) -> Self {
        self.preamble.take();
        self.tools.single = !parallel;
        self
    }

    /// Makes the answer go on from the text of the last message, which must be the assistant's (an assistant
    /// prefill). The answer does not repeat that text.
    pub fn continue_final_message(mut self, wanted: bool) -> Self {
        self.continue_final_message = wanted;
        self
    }

    /// Sets a variable of the chat template, such as `enable_thinking`.
    pub fn variable(mut self, name: &str, value: Value) -> Self {
        self.preamble.take();
        self.variables.insert(name.into(), value);
        self
    }

    /// The images of all messages, in their order.
    pub(crate) fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(Message::images)
    }
}
