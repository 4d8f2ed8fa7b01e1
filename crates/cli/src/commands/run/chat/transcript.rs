//! The conversation so far, and the file that it is saved in: a JSON list of messages, as OpenAI's API has them.

use crate::terminal::input::read_batch_file;
use anyhow::{Context, Result, bail, ensure};
use lowbeam::{Image, Message};
use lowbeam_format::PartialFile;
use serde_json::{Value, json};
use std::{io::Write, path::Path};

/// A chat template may silently leave out a message with any other role, such as `User`.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

#[derive(Clone, Default)]
pub struct Transcript {
    pub system: Option<String>,
    /// The messages after the system prompt. They stay JSON, so that a file's further keys are saved again.
    messages: Vec<Value>,
    /// How many of the oldest messages the model no longer gets. They are still saved.
    left_out: usize,
}

impl Transcript {
    pub fn with_system(system: Option<String>) -> Self {
        Self { system, ..Self::default() }
    }

    /// Reads a list of messages, or an object that has one as its `messages`.
    pub fn load(path: &Path) -> Result<Self> {
        let text = read_batch_file(path)?;
        Self::parse(&text).with_context(|| format!("{} is no saved conversation", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let saved: Value = serde_json::from_str(text)?;
        let Some(mut messages) = saved.get("messages").unwrap_or(&saved).as_array().cloned() else {
            bail!(r#"expected a list such as [{{"role": "user", "content": "Hello"}}]"#);
        };
        for (number, message) in (1..).zip(&messages) {
            let message = Message::from_json(message.clone()).with_context(|| format!("message {number}"))?;
            let role = message.role();
            ensure!(ROLES.contains(&role), "message {number} has the role {role:?}; use one of {}", ROLES.join(", "));
        }
        let first = messages.first().filter(|first| first["role"] == "system");
        let system = first.and_then(|first| first["content"].as_str()).map(String::from);
        if system.is_some() {
            messages.remove(0);
        }
        Ok(Self { system, messages, left_out: 0 })
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let write = || -> Result<()> {
            let mut file = PartialFile::create(path)?;
            file.write_all(format!("{:#}\n", Value::from_iter(self.with_system_first(&self.messages))).as_bytes())?;
            Ok(file.finish()?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    /// The number of messages after the system prompt.
    pub fn message_count(&self) -> usize {
        self.messages.len()
    }

    /// Images are kept as `data:` URLs, so that a saved conversation needs no other file.
    pub fn push(&mut self, role: &str, images: &[Image], text: &str) {
        let to_part = |url| json!({ "type": "image_url", "image_url": { "url": url } });
        let mut parts: Vec<Value> = images.iter().filter_map(Image::to_data_url).map(to_part).collect();
        parts.push(json!({ "type": "text", "text": text }));
        let content = if images.is_empty() { Value::from(text) } else { parts.into() };
        self.messages.push(json!({ "role": role, "content": content }));
    }

    /// The conversation up to the user's last message, if there is one.
    pub fn without_last_answer(&self) -> Option<Self> {
        let last_question = *self.turn_starts().last()?;
        Some(Self { messages: self.messages[..=last_question].to_vec(), ..self.clone() })
    }

    /// What the model gets.
    pub fn prompt(&self) -> Result<Vec<Message>> {
        let messages = self.with_system_first(&self.messages[self.left_out..]);
        Ok(messages.map(Message::from_json).collect::<lowbeam::Result<_>>()?)
    }

    /// The turns that the model gets before the last. A turn is a message of the user's and what answers it.
    pub fn earlier_turns(&self) -> usize {
        self.turn_starts().len().saturating_sub(1)
    }

    /// The same with so many more turns left out, which must be at most the [earlier ones](Self::earlier_turns).
    pub fn without_oldest(&self, turns: usize) -> Self {
        Self { left_out: self.turn_starts()[turns], ..self.clone() }
    }

    /// Gives the model all turns again, for when its context has changed.
    pub fn restore_left_out(&mut self) {
        self.left_out = 0;
    }

    /// The indices of the user's messages that the model gets.
    fn turn_starts(&self) -> Vec<usize> {
        (self.left_out..self.messages.len()).filter(|&index| self.messages[index]["role"] == "user").collect()
    }

    fn with_system_first(&self, messages: &[Value]) -> impl Iterator<Item = Value> {
        let system = self.system.as_ref().map(|text| json!({ "role": "system", "content": text }));
        system.into_iter().chain(messages.iter().cloned())
    }
}
