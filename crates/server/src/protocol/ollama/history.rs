//! The `context` of `/api/generate`: a list of numbers that a client sends back to go on with its conversation.
//!
//! Ollama's numbers are token ids. Ours are the code points of the conversation as JSON, so that each turn goes through
//! the chat template as in any other conversation, and the server keeps nothing.

use crate::{limits, protocol::dialogue::Turn};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct History {
    pub system: Option<String>,
    /// The user's prompts and the answers, by turns.
    pub texts: Vec<String>,
}

impl History {
    /// Returns `None` for anything that [`encode_with`](Self::encode_with) has not made.
    pub fn decode(context: &Value) -> Option<Self> {
        let to_character = |number: &Value| char::from_u32(number.as_u64()?.try_into().ok()?);
        let json: String = context.as_array()?.iter().map(to_character).collect::<Option<_>>()?;
        let history: Self = serde_json::from_str(&json).ok()?;
        (history.texts.len().is_multiple_of(2) && history.texts.len() < limits::MESSAGES).then_some(history)
    }

    /// The context after this answer to the last prompt.
    pub fn encode_with(&self, answer: String) -> Vec<u32> {
        let mut history = self.clone();
        history.texts.push(answer);
        serde_json::to_string(&history).expect("a history is only texts").chars().map(u32::from).collect()
    }

    pub fn turns(&self) -> Vec<Turn> {
        let mut turns = Vec::from_iter(self.system.clone().map(|text| Turn::new("system", text)));
        for (text, role) in self.texts.iter().zip(["user", "assistant"].into_iter().cycle()) {
            turns.push(Turn::new(role, text.clone()));
        }
        turns
    }
}
