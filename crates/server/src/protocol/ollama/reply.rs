//! Writes Ollama's replies. A stream is lines of JSON, each in the shape of a whole reply.

use super::{history::History, models::timestamp};
use crate::{
    error::Error,
    generation::{Answer, Block, BlockKind, Change, Run},
    protocol::{
        openai::TokenLogprobs,
        reply::{Events, Reply, to_json},
    },
};
use serde::Serialize;
use serde_json::{Map, Value, json};
use std::time::{Duration, SystemTime};

pub enum Route {
    Chat,
    /// It has the conversation up to the prompt, if the reply is to have a `context`.
    Generate(Option<History>),
}

pub struct OllamaReply {
    route: Route,
    wants_logprobs: bool,
    /// How many tokens' log-probabilities a stream has sent.
    sent_tokens: usize,
}

/// An answer, or the next piece of one.
#[derive(Default)]
struct Content<'a> {
    text: &'a str,
    thinking: &'a str,
    tool_calls: Vec<Value>,
}

/// A whole reply, or a line of a stream.
#[derive(Serialize)]
struct Line<'a> {
    model: &'a str,
    created_at: String,
    /// The route's own keys for the text.
    #[serde(flatten)]
    content: Value,
    done: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    done_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<Vec<u32>>,
    #[serde(flatten)]
    metrics: Option<Metrics>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<TokenLogprobs<'a>>,
}

/// The durations are in nanoseconds.
#[derive(Serialize)]
struct Metrics {
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
    prompt_eval_duration: u64,
    eval_count: usize,
    eval_duration: u64,
}

impl Metrics {
    fn of(run: &Run) -> Self {
        // Clients divide by these.
        let nanoseconds = |time: Duration| (time.as_nanos() as u64).max(1);
        let timing = run.timing(0);
        let usage = run.usage();
        Self {
            load_duration: nanoseconds(timing.queue()),
            prompt_eval_count: usage.prompt_tokens,
            prompt_eval_duration: nanoseconds(timing.prefill()),
            eval_count: usage.generated_tokens,
            eval_duration: nanoseconds(timing.decode()),
            total_duration: nanoseconds(timing.arrived.elapsed()),
        }
    }
}

impl OllamaReply {
    pub fn new(route: Route, wants_logprobs: bool) -> Self {
        Self { route, wants_logprobs, sent_tokens: 0 }
    }

    /// A line that is not the last. It has the log-probabilities that have not been sent.
    fn line<'a>(&self, run: &'a Run, content: Content) -> Line<'a> {
        let tokens = &run.answers[0].tokens[self.sent_tokens..];
        Line {
            model: &run.model_name,
            created_at: timestamp(SystemTime::now()),
            content: self.content_json(content),
            done: false,
            done_reason: None,
            context: None,
            metrics: None,
            logprobs: (self.wants_logprobs && !tokens.is_empty()).then(|| TokenLogprobs::new(run, tokens)),
        }
    }

    fn last_line<'a>(&self, run: &'a Run, content: Content) -> Line<'a> {
        let answer = &run.answers[0];
        let context = match &self.route {
            Route::Generate(Some(history)) => Some(history.encode_with(answer.text_of(&BlockKind::Text))),
            _ => None,
        };
        Line {
            done: true,
            done_reason: Some(if answer.is_cut_short() { "length" } else { "stop" }),
            context,
            metrics: Some(Metrics::of(run)),
            ..self.line(run, content)
        }
    }

    fn content_json(&self, content: Content) -> Value {
        let is_chat = matches!(self.route, Route::Chat);
        let mut fields = if is_chat {
            json!({ "role": "assistant", "content": content.text })
        } else {
            json!({ "response": content.text })
        };
        if !content.thinking.is_empty() {
            fields["thinking"] = content.thinking.into();
        }
        if !content.tool_calls.is_empty() {
            fields["tool_calls"] = content.tool_calls.into();
        }
        if is_chat { json!({ "message": fields }) } else { fields }
    }

    fn send(&mut self, run: &Run, content: Content, events: &mut Events) {
        events.push_line(&self.line(run, content));
        self.sent_tokens = run.answers[0].tokens.len();
    }
}

impl Reply for OllamaReply {
    fn whole_body(&self, run: &Run) -> Vec<u8> {
        let answer = &run.answers[0];
        let text = answer.text_of(&BlockKind::Text);
        let thinking = answer.text_of(&BlockKind::Reasoning);
        to_json(&self.last_line(run, Content { text: &text, thinking: &thinking, tool_calls: tool_calls(answer) }))
    }

    fn stream_content_type(&self) -> &'static str {
        "application/x-ndjson"
    }

    fn on_change(&mut self, run: &Run, index: usize, change: Change, events: &mut Events) {
        let content = match change {
            Change::TextAdded(Block { kind: BlockKind::Text, .. }, text) => Content { text, ..Content::default() },
            Change::TextAdded(Block { kind: BlockKind::Reasoning, .. }, thinking) => {
                Content { thinking, ..Content::default() }
            }
            // The arguments are an object, so a call is sent when it is whole.
            Change::BlockClosed(block) => {
                let call_index = run.answers[index].tool_calls.saturating_sub(1);
                let Some(call) = tool_call_json(block, call_index) else { return };
                Content { tool_calls: vec![call], ..Content::default() }
            }
            _ => return,
        };
        self.send(run, content, events);
    }

    /// Lines of JSON have no comments, and some clients fail on a blank line. So this is an empty piece of the answer.
    fn on_silence(&mut self, run: &Run, events: &mut Events) {
        self.send(run, Content::default(), events);
    }

    fn on_end(&mut self, run: &Run, events: &mut Events) {
        events.push_line(&self.last_line(run, Content::default()));
    }

    fn on_error(&mut self, _: &Run, error: &Error, events: &mut Events) {
        events.push_line(&error.ollama_json());
    }
}

fn tool_calls(answer: &Answer) -> Vec<Value> {
    let calls = answer.blocks.iter().filter(|block| matches!(block.kind, BlockKind::ToolCall(_)));
    calls.enumerate().filter_map(|(index, block)| tool_call_json(block, index)).collect()
}

/// Returns `None` for a block that is no tool call, or is one that a limit has cut short.
fn tool_call_json(block: &Block, index: usize) -> Option<Value> {
    let BlockKind::ToolCall(tool) = &block.kind else { return None };
    let arguments: Map<String, Value> = serde_json::from_str(&block.text).ok()?;
    Some(json!({ "id": block.id, "function": { "index": index, "name": tool.name, "arguments": arguments } }))
}
