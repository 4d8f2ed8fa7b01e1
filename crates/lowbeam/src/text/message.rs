//! The messages of a conversation, kept as the JSON that the chat template gets.

use crate::error::{Error, ErrorKind, Result};
use serde_json::{Value, json};

/// One turn of a conversation. Its text is always text: nothing in it becomes a control token.
#[derive(Clone, Debug, PartialEq)]
pub struct Message(pub(super) Value);

impl Message {
    /// Instructions for the model, which go first.
    pub fn system(text: &str) -> Self {
        Self::new("system", text)
    }

    /// What the user says.
    pub fn user(text: &str) -> Self {
        Self::new("user", text)
    }

    /// What the model has said.
    pub fn assistant(text: &str) -> Self {
        Self::new("assistant", text)
    }

    /// Reads a JSON list of `{"role": …, "content": …}`. Further keys go to the chat template as they are.
    pub fn parse_list(json: &str) -> Result<Vec<Self>> {
        let invalid = |problem: String| {
            let expected = r#"expected a JSON list such as [{"role": "user", "content": "Hello"}]"#;
            Error::new(ErrorKind::InvalidInput, format!("{problem}; {expected}"))
        };
        let parsed = serde_json::from_str(json.trim_start_matches('\u{feff}'));
        let list = match parsed.map_err(|error| invalid(error.to_string()))? {
            Value::Array(list) if !list.is_empty() => list,
            Value::Array(_) => return Err(invalid("there are no messages".into())),
            _ => return Err(invalid("the messages are not a list".into())),
        };
        let mut messages = Vec::new();
        for (number, message) in (1..).zip(list) {
            messages.push(Self::checked(message).map_err(|fault| invalid(format!("message {number} {fault}")))?);
        }
        Ok(messages)
    }

    /// Takes one message in the form that [`parse_list`](Self::parse_list) reads.
    pub fn from_json(message: Value) -> Result<Self> {
        Self::checked(message).map_err(|fault| Error::new(ErrorKind::InvalidInput, format!("a message {fault}")))
    }

    /// The error says what the message lacks, as the rest of a sentence about it.
    fn checked(message: Value) -> std::result::Result<Self, &'static str> {
        if !message["role"].is_string() {
            return Err("has no \"role\"");
        }
        let content = &message["content"];
        let has_only_tool_calls = content.is_null() && message["tool_calls"].is_array();
        if !(content.is_string() || content.is_array() || has_only_tool_calls) {
            return Err("has no text as its \"content\"");
        }
        Ok(Self(message))
    }

    /// `system`, `user`, `assistant`, or whatever a parsed message has.
    pub fn role(&self) -> &str {
        self.0["role"].as_str().unwrap_or_default()
    }

    /// The content, unless a parsed message has none or has it in parts.
    pub fn text(&self) -> Option<&str> {
        self.0["content"].as_str()
    }

    fn new(role: &str, text: &str) -> Self {
        Self(json!({ "role": role, "content": text }))
    }
}
