//! What a model is asked to reply to.

use crate::{Message, Tokenizer};
use lowbeam_text::{Deadline, Tools};
use serde_json::{Map, Value};

/// Messages, and all else that goes into the chat template. See [`Model::reply`](crate::Model::reply).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Conversation {
    pub(crate) messages: Vec<Message>,
    pub(crate) variables: Map<String, Value>,
    pub(crate) tools: Tools,
    pub(crate) continue_final_message: bool,
}

/// A function that the model may call. Its calls come as [`Part::ToolCall`](crate::Part::ToolCall).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Tool(lowbeam_text::Tool);

/// Whether the model calls tools. Each choice is enforced.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// As it sees fit.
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
    /// The model answers the last of these.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Offers tools. A model whose template has none gets them in a system prompt.
    pub fn tools(mut self, tools: Vec<Tool>) -> Self {
        self.tools.list = tools.into_iter().map(|tool| tool.0).collect();
        self
    }

    /// Forces or forbids calls.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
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
        self.tools.single = !parallel;
        self
    }

    /// Makes the answer go on from the text of the last message, which must be the assistant's: a prefill. The answer
    /// does not repeat that text.
    pub fn continue_final_message(mut self, wanted: bool) -> Self {
        self.continue_final_message = wanted;
        self
    }

    /// Sets a variable of the chat template, such as `enable_thinking`.
    pub fn variable(mut self, name: &str, value: Value) -> Self {
        self.variables.insert(name.into(), value);
        self
    }

    /// Where later prompts will likely part from this one: at the start of the last message's text, if they ask
    /// something else, and at its end, since the next turn may render the answer otherwise than it was generated.
    pub(crate) fn boundaries(&self, tokenizer: &Tokenizer, prompt: &[u32], deadline: &Deadline) -> Vec<usize> {
        let mut blank = self.clone();
        blank.messages.last_mut().into_iter().for_each(|last| last.0["content"] = "".into());
        [&blank, self].into_iter().filter_map(|other| other.shared_with(tokenizer, prompt, deadline)).collect()
    }

    /// The first tokens of its prompt that come from the system prompt and the tools alone.
    pub(crate) fn preamble(&self, tokenizer: &Tokenizer, prompt: &[u32], deadline: &Deadline) -> usize {
        let is_system = |message: &&Message| message.0["role"] == "system" || message.0["role"] == "developer";
        let system = self.messages.iter().take_while(is_system).cloned();
        // No text begins as this noncharacter does, so the two prompts part where the user's words begin.
        let messages = system.chain([Message::user("\u{fdef}")]).collect();
        let opening =
            Self { messages, variables: self.variables.clone(), tools: self.tools.clone(), ..Self::default() };
        opening.shared_with(tokenizer, prompt, deadline).unwrap_or(0)
    }

    /// How many of the first tokens of its rendering another prompt has.
    fn shared_with(&self, tokenizer: &Tokenizer, prompt: &[u32], deadline: &Deadline) -> Option<usize> {
        let (own, _) = tokenizer.render_with(self, false, deadline).ok()?;
        Some(own.ids.iter().zip(prompt).take_while(|(a, b)| a == b).count())
    }
}
