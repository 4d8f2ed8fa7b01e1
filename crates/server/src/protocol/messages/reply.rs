//! Writes an Anthropic message, or its events. There is one answer, and each of its blocks is a content block.

use super::ID_PREFIX;
use crate::{
    error::Error,
    generation::{Block, BlockKind, Change, EndReason, Run},
    protocol::reply::{Events, Reply, to_json},
    store::PendingRecord,
};
use serde_json::{Value, json};

pub struct MessageReply {
    has_sent_start: bool,
    /// Where to store the message, if it belongs to a thread.
    record: Option<PendingRecord>,
}

impl MessageReply {
    pub fn new(record: Option<PendingRecord>) -> Self {
        Self { has_sent_start: false, record }
    }

    /// Makes the whole message, and stores it if it belongs to a thread.
    fn finish(&self, run: &Run) -> Value {
        let content = run.answers[0].blocks.iter().filter_map(content_block_json).collect();
        let message = message_json(run, content);
        if let Some(record) = &self.record {
            record.save(&message);
        }
        message
    }
}

impl Reply for MessageReply {
    fn whole_body(&self, run: &Run) -> Vec<u8> {
        to_json(&self.finish(run))
    }

    fn on_change(&mut self, run: &Run, _: usize, change: Change, events: &mut Events) {
        // The first event tells how much of the prompt was cached, which is known only from the first token on.
        if !self.has_sent_start && !matches!(change, Change::Idle) {
            self.has_sent_start = true;
            events.push_named(&json!({ "type": "message_start", "message": message_json(run, json!([])) }));
        }
        let index = run.answers[0].blocks.len().saturating_sub(1);
        let event = match change {
            Change::BlockOpened(block) => {
                json!({ "type": "content_block_start", "index": index, "content_block": content_block_json(block) })
            }
            Change::TextAdded(block, text) => {
                let delta = match block.kind {
                    BlockKind::Text => json!({ "type": "text_delta", "text": text }),
                    BlockKind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                    BlockKind::ToolCall(_) => json!({ "type": "input_json_delta", "partial_json": text }),
                };
                json!({ "type": "content_block_delta", "index": index, "delta": delta })
            }
            Change::BlockClosed(_) => json!({ "type": "content_block_stop", "index": index }),
            Change::Token | Change::Ended | Change::Idle => return,
        };
        events.push_named(&event);
    }

    fn on_silence(&mut self, _: &Run, events: &mut Events) {
        events.push_named(&json!({ "type": "ping" }));
    }

    fn on_end(&mut self, run: &Run, events: &mut Events) {
        let message = self.finish(run);
        let delta = json!({ "stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"] });
        events.push_named(&json!({ "type": "message_delta", "delta": delta, "usage": message["usage"] }));
        events.push_named(&json!({ "type": "message_stop" }));
    }

    fn on_error(&mut self, _: &Run, error: &Error, events: &mut Events) {
        events.push_named(&error.anthropic_json());
    }
}

fn message_json(run: &Run, content: Value) -> Value {
    let end = run.answers[0].end.as_ref();
    let stop_sequence = match end {
        Some(EndReason::StopString(stop) | EndReason::StopStringInJson(stop)) => Some(stop),
        _ => None,
    };
    let usage = run.usage();
    json!({
        "id": format!("{ID_PREFIX}_{}", run.id),
        "type": "message",
        "role": "assistant",
        "model": run.model_name,
        "content": content,
        "stop_reason": end.map(stop_reason),
        "stop_sequence": stop_sequence,
        "usage": {
            // Unlike OpenAI's, this count leaves out the cached tokens.
            "input_tokens": usage.prompt_tokens.saturating_sub(usage.cached_tokens),
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated_tokens,
        },
    })
}

fn stop_reason(end: &EndReason) -> &'static str {
    match end {
        EndReason::EndOfText => "end_turn",
        EndReason::ToolCalls => "tool_use",
        EndReason::StopString(_) | EndReason::StopStringInJson(_) => "stop_sequence",
        EndReason::MaxTokens | EndReason::Repetition => "max_tokens",
        EndReason::ContextFull => "model_context_window_exceeded",
    }
}

/// Returns `None` for a tool call whose arguments were cut short, since `input` must be an object.
fn content_block_json(block: &Block) -> Option<Value> {
    Some(match &block.kind {
        BlockKind::Text => json!({ "type": "text", "text": block.text }),
        BlockKind::Reasoning => json!({ "type": "thinking", "thinking": block.text, "signature": "" }),
        BlockKind::ToolCall(tool) => {
            let input = if block.text.is_empty() { json!({}) } else { serde_json::from_str(&block.text).ok()? };
            json!({ "type": "tool_use", "id": block.id, "name": tool.name, "input": input })
        }
    })
}
