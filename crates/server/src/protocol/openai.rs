//! What OpenAI's three routes have in common.

use super::{
    Events,
    fields::{Field, Object},
};
use crate::{
    error::Result,
    run::{Answer, End, Run},
};
use lowbeam::{Token, ToolChoice};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

/// Accepts labels, hints for a cache that needs none, and defaults.
pub fn harmless(request: &mut Object) -> Result<()> {
    request.skip(&["user", "metadata", "safety_identifier"]);
    request.skip(&["prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"]);
    request.take("service_tier").map(|tier| tier.one_of(&["auto", "default"])).transpose()?;
    request.only("store", false)?;
    request.only("cache_prompt", true)?;
    request.only("skip_special_tokens", true)
}

/// Whether a stream is to end with the usage.
pub fn stream_usage(request: &mut Object) -> Result<bool> {
    let mut options = request.object("stream_options")?;
    options.only("include_obfuscation", false)?;
    options.only("continuous_usage_stats", false)?;
    let usage = options.flag("include_usage")?;
    options.finish().map(|()| usage)
}

/// A model reasons or does not; there are no levels in between.
pub fn thinking(effort: Option<Field>) -> Result<Option<bool>> {
    effort.map(|effort| Ok(effort.one_of(&["none", "medium"])? != "none")).transpose()
}

/// Chat has a function's name under `function`, and Responses beside its type.
pub fn tool_choice(field: Field) -> Result<ToolChoice> {
    if !field.value.is_object() {
        return Ok(match field.one_of(&["auto", "none", "required"])? {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            _ => ToolChoice::Required,
        });
    }
    let mut function = function(field)?;
    let name = function.string("name")?;
    function.finish().map(|()| ToolChoice::Named(name))
}

/// The function in a tool or a choice of one, which must be of that type.
pub fn function(field: Field) -> Result<Object> {
    let mut tool = field.object()?;
    tool.need("type")?.one_of(&["function"])?;
    match tool.take("function") {
        Some(function) => tool.finish().and(function.object()),
        None => Ok(tool),
    }
}

pub fn finish_reason(answer: &Answer) -> Option<&'static str> {
    answer.end.as_ref().map(|end| match end {
        End::Done | End::Stop(_) => "stop",
        End::Calls => "tool_calls",
        End::Length | End::ContextFull => "length",
    })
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
