//! The protocols, with no transport: JSON becomes a [`Job`], and a [`Run`] becomes JSON or events.

pub mod chat;
pub mod completions;
mod constraints;
mod dialogue;
pub mod fields;
pub mod messages;
pub mod models;
mod openai;
pub mod responses;
mod settings;
pub mod tokens;

use crate::{
    error::{Error, Result},
    job::Job,
    run::{Change, Run},
};
use fields::Object;
use serde::Serialize;
use serde_json::Value;

/// Reads a request. It needs no model.
pub type Parse = fn(Object) -> Result<(Job, Box<dyn Reply>)>;

/// How a protocol answers one request: whole, or as a stream.
pub trait Reply: Send {
    /// The JSON of a run that has ended.
    fn whole(&self, run: &Run) -> Vec<u8>;
    fn begin(&mut self, _run: &Run, _events: &mut Events) {}
    /// Its work must not grow with the answer, except when a block closes.
    fn change(&mut self, run: &Run, index: usize, change: Change, events: &mut Events);
    fn end(&mut self, run: &Run, events: &mut Events);
    fn fail(&mut self, run: &Run, error: &Error, events: &mut Events);
}

/// Server-sent events. Compact JSON has no line breaks, so no text can end an event early.
#[derive(Default)]
pub struct Events(pub Vec<u8>);

impl Events {
    pub fn data(&mut self, data: &impl Serialize) {
        self.0.extend(b"data: ");
        write_json(&mut self.0, data);
        self.0.extend(b"\n\n");
    }

    /// An event named after its `type`.
    pub fn typed(&mut self, data: &Value) {
        self.0.extend(b"event: ");
        self.0.extend(data["type"].as_str().unwrap_or_default().as_bytes());
        self.0.push(b'\n');
        self.data(data);
    }

    pub fn done(&mut self) {
        self.0.extend(b"data: [DONE]\n\n");
    }

    /// A comment, which keeps proxies from closing a quiet stream.
    pub fn keep_alive(&mut self) {
        self.0.extend(b": keep-alive\n\n");
    }
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_json(&mut bytes, value);
    bytes
}

fn write_json(bytes: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(bytes, value).expect("replies have only strings as keys");
}

pub fn merge(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}
