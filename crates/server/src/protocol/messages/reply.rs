//! A message and its events: a content block for each block of the answer.

use crate::{
    error::Error,
    protocol::{Events, Reply, to_json},
    run::{Block, Change, End, Kind, Run},
    store::Keeper,
};
use serde_json::{Value, json};

pub struct Messages {
    started: bool,
    /// If the message belongs to a thread.
    keeper: Option<Keeper>,
}

impl Messages {
    pub fn new(keeper: Option<Keeper>) -> Self {
        Self { started: false, keeper }
    }

    /// The whole message, once it is kept.
    fn finish(&self, run: &Run) -> Value {
        let message = message(run, run.answers[0].blocks.iter().filter_map(content).collect());
        self.keeper.iter().for_each(|keeper| keeper.keep(&message));
        message
    }
}

impl Reply for Messages {
    fn whole(&self, run: &Run) -> Vec<u8> {
        to_json(&self.finish(run))
    }

    fn change(&mut self, run: &Run, _: usize, change: Change, events: &mut Events) {
        // The first event tells how much of the prompt was cached, which is known from the first token on.
        if !matches!(change, Change::Pause) && !std::mem::replace(&mut self.started, true) {
            events.typed(&json!({ "type": "message_start", "message": message(run, json!([])) }));
        }
        let index = run.answers[0].blocks.len().saturating_sub(1);
        events.typed(&match change {
            Change::Open(block) => {
                json!({ "type": "content_block_start", "index": index, "content_block": content(block) })
            }
            Change::More(block, text) => {
                let delta = match block.kind {
                    Kind::Text => json!({ "type": "text_delta", "text": text }),
                    Kind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                    Kind::Call(_) => json!({ "type": "input_json_delta", "partial_json": text }),
                };
                json!({ "type": "content_block_delta", "index": index, "delta": delta })
            }
            Change::Close(_) => json!({ "type": "content_block_stop", "index": index }),
            Change::Token | Change::End | Change::Pause => return,
        });
    }

    fn keep_alive(&mut self, _: &Run, events: &mut Events) {
        events.typed(&json!({ "type": "ping" }));
    }

    fn end(&mut self, run: &Run, events: &mut Events) {
        let message = self.finish(run);
        let delta = json!({ "stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"] });
        events.typed(&json!({ "type": "message_delta", "delta": delta, "usage": message["usage"] }));
        events.typed(&json!({ "type": "message_stop" }));
    }

    fn fail(&mut self, _: &Run, error: &Error, events: &mut Events) {
        events.typed(&error.anthropic());
    }
}

fn message(run: &Run, content: Value) -> Value {
    let (reason, stop) = match &run.answers[0].end {
        None => (None, None),
        Some(End::Done) => (Some("end_turn"), None),
        Some(End::Calls) => (Some("tool_use"), None),
        Some(End::Stop(stop) | End::StopInJson(stop)) => (Some("stop_sequence"), Some(stop)),
        Some(End::Length | End::Repetition) => (Some("max_tokens"), None),
        Some(End::ContextFull) => (Some("model_context_window_exceeded"), None),
    };
    let usage = run.usage();
    json!({
        "id": format!("msg_{}", run.id),
        "type": "message",
        "role": "assistant",
        "model": run.name,
        "content": content,
        "stop_reason": reason,
        "stop_sequence": stop,
        "usage": {
            "input_tokens": usage.prompt.saturating_sub(usage.cached),
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
        },
    })
}

/// None for a call whose arguments were cut short, since `input` must be an object.
fn content(block: &Block) -> Option<Value> {
    Some(match &block.kind {
        Kind::Text => json!({ "type": "text", "text": block.text }),
        Kind::Reasoning => json!({ "type": "thinking", "thinking": block.text, "signature": "" }),
        Kind::Call(tool) => {
            let input = if block.text.is_empty() { json!({}) } else { serde_json::from_str(&block.text).ok()? };
            json!({ "type": "tool_use", "id": block.id, "name": tool.name, "input": input })
        }
    })
}
