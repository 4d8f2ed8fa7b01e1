//! A response and its events: an output item for each block of the answer.

use super::stored;
use crate::{
    error::Error,
    protocol::{Events, Reply, merge, openai::Logprobs, to_json, tools::custom_input},
    run::{Block, Change, Kind, Run},
    store::Keeper,
};
use lowbeam::Token;
use serde_json::{Value, json};

pub struct Responses {
    echo: Value,
    logprobs: bool,
    /// Unless the response is not to be stored.
    keeper: Option<Keeper>,
    sequence: u64,
}

impl Responses {
    pub fn new(echo: Value, logprobs: bool, keeper: Option<Keeper>) -> Self {
        Self { echo, logprobs, keeper, sequence: 0 }
    }

    /// The whole response, once it is stored.
    fn finish(&self, run: &Run) -> Value {
        let response = self.response(run, ending(run));
        self.keeper.iter().for_each(|keeper| keeper.keep(&response));
        response
    }

    fn response(&self, run: &Run, status: &str) -> Value {
        let (blocks, usage) = (&run.answers[0].blocks, run.usage());
        // Only the last item can be unfinished.
        let item = |i| self.item(run, i, if i + 1 < blocks.len() { "completed" } else { ending(run) });
        let usage = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": { "cached_tokens": usage.cached, "cache_write_tokens": 0 },
            "output_tokens": usage.generated,
            "output_tokens_details": { "reasoning_tokens": usage.reasoning },
            "total_tokens": usage.prompt + usage.generated,
        });
        let response = json!({
            "id": format!("resp_{}", run.id),
            "object": "response",
            "created_at": run.created,
            "model": run.name,
            "status": status,
            "error": null,
            "incomplete_details": (status == "incomplete").then(|| json!({ "reason": "max_output_tokens" })),
            "output": (0..blocks.len()).map(item).collect::<Value>(),
            "usage": (status != "in_progress").then_some(usage),
        });
        merge(response, self.echo.clone())
    }

    fn item(&self, run: &Run, index: usize, status: &str) -> Value {
        let block = &run.answers[0].blocks[index];
        let content: Value = (status != "in_progress").then(|| self.part(run, block)).into_iter().collect();
        let rest = match &block.kind {
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": content }),
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": content }),
            Kind::Call(tool) => {
                let mut call = match tool.is_custom {
                    true => json!({ "type": "custom_tool_call", "input": custom_input(&block.text) }),
                    false => json!({ "type": "function_call", "arguments": block.text }),
                };
                tool.namespace.iter().for_each(|namespace| call["namespace"] = namespace.as_str().into());
                merge(call, json!({ "call_id": block.id, "name": tool.name }))
            }
        };
        merge(json!({ "id": item_id(run, index), "status": status }), rest)
    }

    fn part(&self, run: &Run, block: &Block) -> Value {
        if block.kind != Kind::Text {
            return json!({ "type": "reasoning_text", "text": block.text });
        }
        let logprobs = self.logprobs(run, &run.answers[0].tokens[block.tokens.clone()]);
        json!({ "type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs })
    }

    fn logprobs<'a>(&self, run: &'a Run, tokens: &'a [Token]) -> Logprobs<'a> {
        Logprobs(run, if self.logprobs { tokens } else { &[] })
    }

    fn send(&mut self, kind: &str, fields: Value, events: &mut Events) {
        events.typed(&merge(json!({ "type": kind, "sequence_number": self.sequence }), fields));
        self.sequence += 1;
    }

    /// An event about the last item.
    fn send_item(&mut self, run: &Run, block: &Block, kind: &str, mut fields: Value, events: &mut Events) {
        fields["output_index"] = last(run).into();
        if !kind.starts_with("output_item") {
            fields["item_id"] = item_id(run, last(run)).into();
            if !matches!(block.kind, Kind::Call(_)) {
                fields["content_index"] = 0.into();
            }
        }
        self.send(&format!("response.{kind}"), fields, events);
    }
}

impl Reply for Responses {
    fn whole(&self, run: &Run) -> Vec<u8> {
        to_json(&self.finish(run))
    }

    fn begin(&mut self, run: &Run, events: &mut Events) {
        for kind in ["response.created", "response.in_progress"] {
            self.send(kind, json!({ "response": self.response(run, "in_progress") }), events);
        }
    }

    fn change(&mut self, run: &Run, _: usize, change: Change, events: &mut Events) {
        let answer = &run.answers[0];
        match change {
            Change::Open(block) => {
                let item = json!({ "item": self.item(run, last(run), "in_progress") });
                self.send_item(run, block, "output_item.added", item, events);
                if !matches!(block.kind, Kind::Call(_)) {
                    self.send_item(run, block, "content_part.added", json!({ "part": self.part(run, block) }), events);
                }
            }
            Change::More(block, text) => {
                let (kind, fields) = match &block.kind {
                    // A custom tool's input is known only once its arguments are whole.
                    Kind::Call(tool) if tool.is_custom => return,
                    Kind::Text => {
                        ("output_text.delta", json!({ "delta": text, "logprobs": self.logprobs(run, answer.fresh()) }))
                    }
                    Kind::Reasoning => ("reasoning_text.delta", json!({ "delta": text })),
                    Kind::Call(_) => ("function_call_arguments.delta", json!({ "delta": text })),
                };
                self.send_item(run, block, kind, fields, events);
            }
            Change::Close(block) => {
                if matches!(&block.kind, Kind::Call(tool) if tool.is_custom) {
                    let input = custom_input(&block.text);
                    self.send_item(run, block, "custom_tool_call_input.delta", json!({ "delta": input }), events);
                    self.send_item(run, block, "custom_tool_call_input.done", json!({ "input": input }), events);
                } else if let Kind::Call(tool) = &block.kind {
                    let fields = json!({ "name": tool.name, "arguments": block.text });
                    self.send_item(run, block, "function_call_arguments.done", fields, events);
                } else {
                    let part = self.part(run, block);
                    let (kind, fields) = match block.kind {
                        Kind::Text => ("output_text.done", json!({ "text": block.text, "logprobs": part["logprobs"] })),
                        _ => ("reasoning_text.done", json!({ "text": block.text })),
                    };
                    self.send_item(run, block, kind, fields, events);
                    self.send_item(run, block, "content_part.done", json!({ "part": part }), events);
                }
                let item = self.item(run, last(run), if answer.is_cut() { "incomplete" } else { "completed" });
                self.send_item(run, block, "output_item.done", json!({ "item": item }), events);
            }
            Change::Token | Change::End | Change::Pause => {}
        }
    }

    /// An event, since a client that times a stream's events does not count comments.
    fn keep_alive(&mut self, run: &Run, events: &mut Events) {
        match run.answers[0].blocks.is_empty() {
            true => self.send("response.in_progress", json!({ "response": self.response(run, "in_progress") }), events),
            false => events.keep_alive(),
        }
    }

    fn end(&mut self, run: &Run, events: &mut Events) {
        let status = ending(run);
        self.send(&format!("response.{status}"), json!({ "response": self.finish(run) }), events);
    }

    fn fail(&mut self, run: &Run, error: &Error, events: &mut Events) {
        let cause = json!({ "code": "server_error", "message": error.message, "param": null });
        self.send("error", error.event(Some("server_error")), events);
        let response = merge(self.response(run, "failed"), json!({ "error": cause }));
        self.send("response.failed", json!({ "response": response }), events);
    }
}

fn ending(run: &Run) -> &'static str {
    let answer = &run.answers[0];
    if answer.end.is_none() || answer.is_cut() { "incomplete" } else { "completed" }
}

/// The index of the item that is being written.
fn last(run: &Run) -> usize {
    run.answers[0].blocks.len() - 1
}

fn item_id(run: &Run, index: usize) -> String {
    let kind = match &run.answers[0].blocks[index].kind {
        Kind::Text => "msg",
        Kind::Reasoning => "rs",
        Kind::Call(tool) if tool.is_custom => "ctc",
        Kind::Call(_) => "fc",
    };
    stored::item_id(kind, &run.id, index)
}
