//! What a model is asked to reply to.

use crate::{Message, Prompt, Result, Tokenizer};
use serde_json::{Map, Value};

/// Messages, and all else that goes into the chat template. See [`Model::reply`](crate::Model::reply).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Conversation {
    pub(crate) messages: Vec<Message>,
    pub(crate) variables: Map<String, Value>,
}

impl Conversation {
    /// The model answers the last of these.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Sets a variable of the chat template, such as `enable_thinking`.
    pub fn variable(mut self, name: &str, value: Value) -> Self {
        self.variables.insert(name.into(), value);
        self
    }

    /// Where later prompts will likely part from this one: at the start of the last message's text, if they ask
    /// something else, and at its end, since the next turn may render the answer otherwise than it was generated.
    pub(crate) fn boundaries(&self, tokenizer: &Tokenizer, prompt: &[u32]) -> Vec<usize> {
        let mut blank = self.clone();
        blank.messages.last_mut().into_iter().for_each(|last| last.0["content"] = "".into());
        let shared =
            |other: Result<Prompt>| Some(other.ok()?.ids.iter().zip(prompt).take_while(|(a, b)| a == b).count());
        [&blank, self].into_iter().filter_map(|other| shared(tokenizer.render_with(other, false))).collect()
    }
}
