//! The trait by which a protocol writes its replies, and the buffer of a stream's events.

use crate::{
    error::Error,
    generation::{Change, Run},
};
use serde::Serialize;
use serde_json::Value;

/// Writes the reply to one request. An unstreamed request gets one call of `whole_body`. A stream gets `on_start`, any
/// number of `on_change` and `on_silence`, and then `on_end` or `on_error`.
pub trait Reply: Send {
    /// The JSON of a run that has ended.
    fn whole_body(&self, run: &Run) -> Vec<u8>;

    fn stream_content_type(&self) -> &'static str {
        "text/event-stream"
    }

    fn on_start(&mut self, _run: &Run, _events: &mut Events) {}

    /// `index` is that of the answer which has changed. This runs for every token, so its work must not grow with the
    /// answer, except when a block closes.
    fn on_change(&mut self, run: &Run, index: usize, change: Change, events: &mut Events);

    /// Breaks a long silence, as during a prefill.
    fn on_silence(&mut self, _run: &Run, events: &mut Events) {
        events.push_keep_alive();
    }

    fn on_end(&mut self, run: &Run, events: &mut Events);

    fn on_error(&mut self, run: &Run, error: &Error, events: &mut Events);
}

/// Server-sent events or lines of JSON, as their bytes. Compact JSON has no line breaks, so no text can end an event early.
#[derive(Default)]
pub struct Events(Vec<u8>);

impl Events {
    /// Adds an event without a name.
    pub fn push_data(&mut self, data: &impl Serialize) {
        self.0.extend(b"data: ");
        write_json(&mut self.0, data);
        self.0.extend(b"\n\n");
    }

    /// Adds an event that is named after the `type` in its data.
    pub fn push_named(&mut self, data: &Value) {
        self.0.extend(b"event: ");
        self.0.extend(data["type"].as_str().unwrap_or_default().as_bytes());
        self.0.push(b'\n');
        self.push_data(data);
    }

    /// Adds a line of JSON, for a stream that has those in place of events.
    pub fn push_line(&mut self, data: &impl Serialize) {
        write_json(&mut self.0, data);
        self.0.push(b'\n');
    }

    /// Adds OpenAI's mark for the end of a stream.
    pub fn push_done(&mut self) {
        self.0.extend(b"data: [DONE]\n\n");
    }

    /// Adds a comment, which keeps proxies from closing a quiet stream.
    pub fn push_keep_alive(&mut self) {
        self.0.extend(b": keep-alive\n\n");
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the bytes, and leaves the buffer empty.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_json(&mut bytes, value);
    bytes
}

fn write_json(bytes: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(bytes, value).expect("replies have only strings as keys");
}
