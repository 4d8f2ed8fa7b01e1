//! The protocols, with no transport: JSON becomes a [`Job`], and a [`Run`] becomes JSON or events.

pub mod chat;
pub mod completions;
mod constraints;
pub mod content;
mod dialogue;
pub mod fields;
mod findings;
pub mod messages;
pub mod models;
mod openai;
mod privacy;
pub mod responses;
mod settings;
pub mod tokens;
pub mod tools;

use crate::{
    error::{Error, Result},
    job::{Job, Served, Starting},
    run::{Change, Run},
    store::Shelf,
};
use fields::Object;
pub use findings::Findings;
use privacy::Privacy;
use serde::Serialize;
use serde_json::Value;
pub use settings::Defaults;

/// Reads a request. What it gives is of use only if the request's [`Findings`] have no problem.
pub type Parse = fn(Object, &Context) -> (Job, Box<dyn Reply>);

/// Who is asked, and by whom.
pub struct Context<'a> {
    pub served: &'a Served,
    /// A digest of the request's API key.
    pub owner: &'a str,
}

impl Context<'_> {
    fn shelf(&self) -> Shelf {
        Shelf { store: self.served.store.clone(), owner: self.owner.to_owned() }
    }

    /// Reads a request for answers, or refuses it with all of its problems.
    pub fn read(&self, parse: Parse, mut request: Object) -> Result<(Starting, Box<dyn Reply>)> {
        let findings = request.findings.clone();
        self.served.defaults.fill(&mut request);
        let privacy = Privacy::read(&mut request, self.owner);
        let (mut job, reply) = parse(request, self);
        job.options = privacy.apply(job.options);
        findings.check()?;
        Ok((Starting::new(self.served, job)?, reply))
    }
}

/// How a protocol answers one request: whole, or as a stream.
pub trait Reply: Send {
    /// The JSON of a run that has ended.
    fn whole(&self, run: &Run) -> Vec<u8>;
    fn begin(&mut self, _run: &Run, _events: &mut Events) {}
    /// Its work must not grow with the answer, except when a block closes.
    fn change(&mut self, run: &Run, index: usize, change: Change, events: &mut Events);
    /// Breaks a long silence, as while a prompt is read.
    fn keep_alive(&mut self, _run: &Run, events: &mut Events) {
        events.keep_alive();
    }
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
