//! What OpenAI's three routes have in common: chat completions, completions and Responses.

use super::{fields::Object, reply::Events};
use crate::generation::Run;
use lowbeam::Token;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

/// JSON has no infinity. This is the log-probability that OpenAI sends for an impossible token.
const LOWEST_LOGPROB: f32 = -9999.0;

/// Accepts the values that ask for what happens anyway.
pub fn accept_defaults(request: &mut Object) {
    request.accept_if("store", false);
    request.accept_if("cache_prompt", true);
    request.accept_if("skip_special_tokens", true);
}

pub struct StreamOptions {
    /// Whether a stream is to end with a chunk that has the usage.
    pub include_usage: bool,
}

impl StreamOptions {
    pub fn read(request: &mut Object) -> Self {
        let mut options = request.take_object("stream_options");
        options.accept_if("include_obfuscation", false);
        options.accept_if("continuous_usage_stats", false);
        Self { include_usage: options.take_flag("include_usage") }
    }

    /// Writes the last events of a stream whose chunks are of this kind.
    pub fn end_stream(&self, run: &Run, kind: EnvelopeKind, events: &mut Events) {
        if self.include_usage {
            events.push_data(&Envelope::<()>::new(run, kind, &[]).with_usage(run));
        }
        events.push_done();
    }
}

#[derive(Clone, Copy)]
pub enum EnvelopeKind {
    ChatCompletion,
    ChatChunk,
    /// A completion, or a chunk of one.
    TextCompletion,
}

/// The top level of a completion or a chat completion, or of a chunk of one. `C` is the route's type of choice.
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
    pub fn new(run: &'a Run, kind: EnvelopeKind, choices: &'a [C]) -> Self {
        let (id_prefix, object) = match kind {
            EnvelopeKind::ChatCompletion => ("chatcmpl", "chat.completion"),
            EnvelopeKind::ChatChunk => ("chatcmpl", "chat.completion.chunk"),
            EnvelopeKind::TextCompletion => ("cmpl", "text_completion"),
        };
        let id = format!("{id_prefix}-{}", run.id);
        Self { id, object, created: run.created, model: &run.model_name, choices, usage: None }
    }

    pub fn with_usage(self, run: &Run) -> Self {
        let usage = run.usage();
        let usage = json!({
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
            "completion_tokens_details": { "reasoning_tokens": usage.reasoning_tokens },
        });
        Self { usage: Some(usage), ..self }
    }
}

/// A log-probability that JSON can hold.
pub fn finite_logprob(logprob: f32) -> f32 {
    logprob.max(LOWEST_LOGPROB)
}

/// Tokens' log-probabilities, as chat lists them, and the other protocols after it. They are serialized one at a time, since a JSON tree of
/// them would take many times the memory of the reply.
pub struct TokenLogprobs<'a> {
    run: &'a Run,
    tokens: &'a [Token],
    has_ids: bool,
}

#[derive(Serialize)]
struct LogprobEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<u32>,
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    /// The likeliest alternatives. These have no alternatives of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<LogprobEntry>>,
}

impl<'a> TokenLogprobs<'a> {
    pub fn new(run: &'a Run, tokens: &'a [Token]) -> Self {
        Self { run, tokens, has_ids: false }
    }

    /// Gives each entry its token's id too, as llama-server does.
    pub fn with_ids(self) -> Self {
        Self { has_ids: true, ..self }
    }

    fn entry(&self, id: u32, logprob: f32) -> LogprobEntry {
        let bytes = self.run.token_bytes(id);
        let token = String::from_utf8_lossy(&bytes).into_owned();
        LogprobEntry {
            id: self.has_ids.then_some(id),
            token,
            logprob: finite_logprob(logprob),
            bytes,
            top_logprobs: None,
        }
    }
}

impl Serialize for TokenLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.tokens.iter().map(|token| {
            let top = token.top.iter().map(|&(id, logprob)| self.entry(id, logprob)).collect();
            LogprobEntry { top_logprobs: Some(top), ..self.entry(token.id, token.logprob.unwrap_or(LOWEST_LOGPROB)) }
        }))
    }
}
