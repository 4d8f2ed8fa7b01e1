//! What OpenAI's three routes have in common.

use super::{Events, fields::Object};
use crate::run::Run;
use lowbeam::Token;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

/// Accepts the values that ask for what happens anyway.
pub fn skip_defaults(request: &mut Object) {
    request.skip_if("store", false);
    request.skip_if("cache_prompt", true);
    request.skip_if("skip_special_tokens", true);
}

/// Whether a stream is to end with the usage.
pub fn stream_usage(request: &mut Object) -> bool {
    let mut options = request.object("stream_options");
    options.skip_if("include_obfuscation", false);
    options.skip_if("continuous_usage_stats", false);
    options.flag("include_usage")
}

/// A completion or a chat completion, or a chunk of one.
#[derive(Serialize)]
pub struct Envelope<'a, C> {
    id: String,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: &'a [C],
    usage: Option<Value>,
}

impl<'a, C> Envelope<'a, C> {
    pub fn new(run: &'a Run, object: &'static str, choices: &'a [C]) -> Self {
        let id = format!("{}cmpl-{}", if object.starts_with("chat") { "chat" } else { "" }, run.id);
        Self { id, object, created: run.created, model: &run.name, choices, usage: None }
    }

    pub fn with_usage(self, run: &Run) -> Self {
        let usage = run.usage();
        let usage = json!({
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": { "cached_tokens": usage.cached },
            "completion_tokens_details": { "reasoning_tokens": usage.reasoning },
        });
        Self { usage: Some(usage), ..self }
    }
}

pub fn end_stream(run: &Run, object: &'static str, usage: bool, events: &mut Events) {
    if usage {
        events.data(&Envelope::<()>::new(run, object, &[]).with_usage(run));
    }
    events.done();
}

/// JSON has no infinity; this is what OpenAI sends for an impossible token.
pub fn finite(logprob: Option<f32>) -> f32 {
    logprob.unwrap_or(f32::NEG_INFINITY).max(-9999.0)
}

/// Tokens' log-probabilities, as chat and Responses list them. They are written one at a time, since a tree of them
/// would take many times the memory of the reply.
pub struct Logprobs<'a>(pub &'a Run, pub &'a [Token]);

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Entry {
            token: String,
            logprob: f32,
            bytes: Vec<u8>,
            #[serde(skip_serializing_if = "Option::is_none")]
            top_logprobs: Option<Vec<Entry>>,
        }
        let entry = |id, logprob, top_logprobs| {
            let bytes = self.0.bytes(id);
            Entry { token: String::from_utf8_lossy(&bytes).into_owned(), logprob: finite(logprob), bytes, top_logprobs }
        };
        serializer.collect_seq(self.1.iter().map(|token| {
            let top = token.top.iter().map(|&(id, logprob)| entry(id, Some(logprob), None)).collect();
            entry(token.id, token.logprob, Some(top))
        }))
    }
}
