//! Writes a response, or its events. There is one answer, and each of its blocks is an output item.

use super::stored;
use crate::{
    error::Error,
    generation::{Answer, Block, BlockKind, Change, Run},
    protocol::{
        openai::TokenLogprobs,
        reply::{Events, Reply, to_json},
        tools::custom_input,
    },
    store::PendingRecord,
};
use lowbeam::Token;
use serde::Serialize;
use serde_json::{Value, json};

/// The status of a response, or of one of its items.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

pub struct ResponseReply {
    /// The request's settings, which every response object repeats.
    echoed_settings: Value,
    wants_logprobs: bool,
    /// Where to store the response, unless the request said not to.
    record: Option<PendingRecord>,
    /// The `sequence_number` of the next event.
    next_sequence_number: u64,
}

impl ResponseReply {
    pub fn new(echoed_settings: Value, wants_logprobs: bool, record: Option<PendingRecord>) -> Self {
        Self { echoed_settings, wants_logprobs, record, next_sequence_number: 0 }
    }

    /// Makes the whole response, and stores it.
    fn finish(&self, run: &Run) -> Value {
        let response = self.response_json(run, final_status(run));
        if let Some(record) = &self.record {
            record.save(&response);
        }
        response
    }

    fn response_json(&self, run: &Run, status: Status) -> Value {
        let item_count = answer(run).blocks.len();
        let item_json = |index| {
            // Only the last item can be unfinished.
            let status = if index + 1 < item_count { Status::Completed } else { final_status(run) };
            self.item_json(run, index, status)
        };
        let response = json!({
            "id": stored::response_id(&run.id),
            "object": "response",
            "created_at": run.created,
            "model": run.model_name,
            "status": status,
            "error": null,
            "incomplete_details": (status == Status::Incomplete).then(|| json!({ "reason": "max_output_tokens" })),
            "output": (0..item_count).map(item_json).collect::<Value>(),
            "usage": (status != Status::InProgress).then(|| usage_json(run)),
        });
        merge(response, self.echoed_settings.clone())
    }

    fn item_json(&self, run: &Run, index: usize, status: Status) -> Value {
        let block = &answer(run).blocks[index];
        let content = || if status == Status::InProgress { json!([]) } else { json!([self.part_json(run, block)]) };
        let fields = match &block.kind {
            BlockKind::Text => json!({ "type": "message", "role": "assistant", "content": content() }),
            BlockKind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": content() }),
            BlockKind::ToolCall(tool) => {
                let mut call = if tool.is_custom {
                    json!({ "type": "custom_tool_call", "input": custom_input(&block.text) })
                } else {
                    json!({ "type": "function_call", "arguments": block.text })
                };
                if let Some(namespace) = &tool.namespace {
                    call["namespace"] = namespace.as_str().into();
                }
                merge(call, json!({ "call_id": block.id, "name": tool.name }))
            }
        };
        merge(json!({ "id": item_id(run, index), "status": status }), fields)
    }

    /// The only content part of a block of text or of reasoning.
    fn part_json(&self, run: &Run, block: &Block) -> Value {
        if block.kind == BlockKind::Reasoning {
            return json!({ "type": "reasoning_text", "text": block.text });
        }
        let logprobs = self.logprobs(run, &answer(run).tokens[block.tokens.clone()]);
        json!({ "type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs })
    }

    /// The list is empty unless the request asked for it.
    fn logprobs<'a>(&self, run: &'a Run, tokens: &'a [Token]) -> TokenLogprobs<'a> {
        TokenLogprobs::new(run, if self.wants_logprobs { tokens } else { &[] })
    }

    fn send(&mut self, event_type: &str, fields: Value, events: &mut Events) {
        events.push_named(&merge(json!({ "type": event_type, "sequence_number": self.next_sequence_number }), fields));
        self.next_sequence_number += 1;
    }

    /// Sends an event that carries the response as it stands.
    fn send_in_progress(&mut self, event_type: &str, run: &Run, events: &mut Events) {
        self.send(event_type, json!({ "response": self.response_json(run, Status::InProgress) }), events);
    }

    /// Sends an event that carries the last item as a whole.
    fn send_item(&mut self, event_type: &str, run: &Run, status: Status, events: &mut Events) {
        let index = last_index(run);
        self.send(event_type, json!({ "item": self.item_json(run, index, status), "output_index": index }), events);
    }

    /// Sends an event about something within the last item.
    fn send_within_item(&mut self, event_type: &str, run: &Run, mut fields: Value, events: &mut Events) {
        let index = last_index(run);
        fields["output_index"] = index.into();
        fields["item_id"] = item_id(run, index).into();
        if has_content_part(&answer(run).blocks[index]) {
            fields["content_index"] = 0.into();
        }
        self.send(event_type, fields, events);
    }

    fn on_block_opened(&mut self, run: &Run, block: &Block, events: &mut Events) {
        self.send_item("response.output_item.added", run, Status::InProgress, events);
        if has_content_part(block) {
            let fields = json!({ "part": self.part_json(run, block) });
            self.send_within_item("response.content_part.added", run, fields, events);
        }
    }

    fn on_text_added(&mut self, run: &Run, block: &Block, text: &str, events: &mut Events) {
        let mut fields = json!({ "delta": text });
        let event_type = match &block.kind {
            BlockKind::Text => {
                fields["logprobs"] = json!(self.logprobs(run, answer(run).unreported_tokens()));
                "response.output_text.delta"
            }
            BlockKind::Reasoning => "response.reasoning_text.delta",
            // A custom tool's input is known only once its arguments are whole.
            BlockKind::ToolCall(tool) if tool.is_custom => return,
            BlockKind::ToolCall(_) => "response.function_call_arguments.delta",
        };
        self.send_within_item(event_type, run, fields, events);
    }

    fn on_block_closed(&mut self, run: &Run, block: &Block, events: &mut Events) {
        let part = if has_content_part(block) { self.part_json(run, block) } else { Value::Null };
        let mut send = |event_type, fields| self.send_within_item(event_type, run, fields, events);
        match &block.kind {
            BlockKind::Text => {
                send("response.output_text.done", json!({ "text": block.text, "logprobs": part["logprobs"] }));
                send("response.content_part.done", json!({ "part": part }));
            }
            BlockKind::Reasoning => {
                send("response.reasoning_text.done", json!({ "text": block.text }));
                send("response.content_part.done", json!({ "part": part }));
            }
            BlockKind::ToolCall(tool) if tool.is_custom => {
                let input = custom_input(&block.text);
                send("response.custom_tool_call_input.delta", json!({ "delta": input }));
                send("response.custom_tool_call_input.done", json!({ "input": input }));
            }
            BlockKind::ToolCall(tool) => {
                send("response.function_call_arguments.done", json!({ "name": tool.name, "arguments": block.text }));
            }
        }
        let status = if answer(run).is_cut_short() { Status::Incomplete } else { Status::Completed };
        self.send_item("response.output_item.done", run, status, events);
    }
}

impl Reply for ResponseReply {
    fn whole_body(&self, run: &Run) -> Vec<u8> {
        to_json(&self.finish(run))
    }

    fn on_start(&mut self, run: &Run, events: &mut Events) {
        self.send_in_progress("response.created", run, events);
        self.send_in_progress("response.in_progress", run, events);
    }

    fn on_change(&mut self, run: &Run, _: usize, change: Change, events: &mut Events) {
        match change {
            Change::BlockOpened(block) => self.on_block_opened(run, block, events),
            Change::TextAdded(block, text) => self.on_text_added(run, block, text, events),
            Change::BlockClosed(block) => self.on_block_closed(run, block, events),
            Change::Token | Change::Ended | Change::Idle => {}
        }
    }

    /// Before any output this sends a real event, since a client that times a stream's events does not count comments.
    fn on_silence(&mut self, run: &Run, events: &mut Events) {
        if answer(run).blocks.is_empty() {
            self.send_in_progress("response.in_progress", run, events);
        } else {
            events.push_keep_alive();
        }
    }

    fn on_end(&mut self, run: &Run, events: &mut Events) {
        let is_complete = final_status(run) == Status::Completed;
        let event_type = if is_complete { "response.completed" } else { "response.incomplete" };
        self.send(event_type, json!({ "response": self.finish(run) }), events);
    }

    fn on_error(&mut self, run: &Run, error: &Error, events: &mut Events) {
        self.send("error", error.responses_event(Some("server_error")), events);
        let mut response = self.response_json(run, Status::Failed);
        response["error"] = json!({ "code": "server_error", "message": error.message, "param": null });
        self.send("response.failed", json!({ "response": response }), events);
    }
}

/// The run's only answer.
fn answer(run: &Run) -> &Answer {
    &run.answers[0]
}

/// The status that the answer has if nothing more comes.
fn final_status(run: &Run) -> Status {
    let answer = answer(run);
    if answer.end.is_none() || answer.is_cut_short() { Status::Incomplete } else { Status::Completed }
}

/// The index of the item that is being written.
fn last_index(run: &Run) -> usize {
    answer(run).blocks.len() - 1
}

fn has_content_part(block: &Block) -> bool {
    matches!(block.kind, BlockKind::Text | BlockKind::Reasoning)
}

fn item_id(run: &Run, index: usize) -> String {
    let prefix = match &answer(run).blocks[index].kind {
        BlockKind::Text => "msg",
        BlockKind::Reasoning => "rs",
        BlockKind::ToolCall(tool) if tool.is_custom => "ctc",
        BlockKind::ToolCall(_) => "fc",
    };
    stored::item_id(prefix, &run.id, index)
}

fn usage_json(run: &Run) -> Value {
    let usage = run.usage();
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": { "cached_tokens": usage.cached_tokens, "cache_write_tokens": 0 },
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": { "reasoning_tokens": usage.reasoning_tokens },
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
    })
}

/// Adds the fields of one JSON object to another.
fn merge(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}
