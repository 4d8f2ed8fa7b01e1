//! The requests of a batch file, as text, and how an outcome is tied to one.

use serde_json::{Value, value::RawValue};
use sha2::{Digest, Sha256};

/// A request as a file has it.
#[derive(Clone, Copy)]
pub struct BatchLine<'a> {
    /// The number of its line or, in a JSON list, of its item. The first is 1.
    pub number: usize,
    pub text: &'a str,
}

impl BatchLine<'_> {
    /// The `id` of its outcome.
    pub fn id(&self) -> String {
        format!("line-{}", self.number)
    }

    /// The `request_hash` of its outcome. It is the same however the JSON is spaced, and wherever the line stands.
    pub fn hash(&self) -> String {
        self.hash_parsed(self.parse().as_ref())
    }

    /// The request's `custom_id`, or null.
    pub fn custom_id(&self) -> Value {
        self.parse().unwrap_or_default()["custom_id"].clone()
    }

    pub(super) fn parse(&self) -> Option<Value> {
        serde_json::from_str(self.text).ok()
    }

    /// [`hash`](Self::hash) for a caller that has the result of [`parse`](Self::parse) already.
    pub(super) fn hash_parsed(&self, json: Option<&Value>) -> String {
        let digest = match json {
            Some(json) => Sha256::digest(json.to_string()),
            None => Sha256::digest(self.text),
        };
        format!("{digest:.16x}")
    }
}

/// Splits a file that has one request a line, or a JSON list of them.
pub fn split(text: &str) -> serde_json::Result<Vec<BatchLine<'_>>> {
    let to_line = |(number, text)| BatchLine { number, text };
    let lines: Vec<BatchLine> =
        (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).map(to_line).collect();
    // A file of lines may begin with a line that is a list by itself. That is one faulty request among the others.
    let begins_with_whole_line = || lines.len() > 1 && serde_json::from_str::<&RawValue>(lines[0].text).is_ok();
    if !text.trim_start().starts_with('[') || begins_with_whole_line() {
        return Ok(lines);
    }
    let items: Vec<&RawValue> = serde_json::from_str(text)?;
    Ok((1..).zip(items.into_iter().map(RawValue::get)).map(to_line).collect())
}
