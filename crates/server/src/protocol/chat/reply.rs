//! Writes a chat completion, or its chunks.

use crate::{
    error::Error,
    generation::{Answer, Block, BlockKind, Change, Run},
    protocol::{
        openai::{Envelope, EnvelopeKind, StreamOptions, TokenLogprobs},
        reply::{Events, Reply, to_json},
        tools::custom_input,
    },
};
use lowbeam::Token;
use serde::Serialize;
use serde_json::{Value, json};

pub struct ChatReply {
    pub wants_logprobs: bool,
    pub stream_options: StreamOptions,
}

#[derive(Serialize)]
struct ChatChoice<'a> {
    index: usize,
    #[serde(flatten)]
    payload: Payload,
    logprobs: Option<ChatLogprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_detail: Option<&'static str>,
}

/// A whole reply's choice has the key `message`, and a chunk's has `delta`.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Payload {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct ChatLogprobs<'a> {
    content: TokenLogprobs<'a>,
}

impl ChatReply {
    /// `tokens` are those whose log-probabilities go with the payload.
    fn choice<'a>(&self, run: &'a Run, index: usize, payload: Payload, tokens: &'a [Token]) -> ChatChoice<'a> {
        let answer = &run.answers[index];
        let has_logprobs = self.wants_logprobs && !tokens.is_empty();
        ChatChoice {
            index,
            payload,
            logprobs: has_logprobs.then_some(ChatLogprobs { content: TokenLogprobs::new(run, tokens) }),
            finish_reason: answer.finish_reason(),
            finish_detail: answer.finish_detail(),
        }
    }

    fn send_delta(&self, run: &Run, index: usize, delta: Value, tokens: &[Token], events: &mut Events) {
        let choice = self.choice(run, index, Payload::Delta(delta), tokens);
        events.push_data(&Envelope::new(run, EnvelopeKind::ChatChunk, &[choice]));
    }
}

impl Reply for ChatReply {
    fn whole_body(&self, run: &Run) -> Vec<u8> {
        let mut choices = Vec::new();
        for (index, answer) in run.answers.iter().enumerate() {
            choices.push(self.choice(run, index, Payload::Message(message_json(answer)), &answer.tokens));
        }
        to_json(&Envelope::new(run, EnvelopeKind::ChatCompletion, &choices).with_usage(run))
    }

    fn on_start(&mut self, run: &Run, events: &mut Events) {
        for index in 0..run.answers.len() {
            self.send_delta(run, index, json!({ "role": "assistant", "content": "" }), &[], events);
        }
    }

    fn on_change(&mut self, run: &Run, index: usize, change: Change, events: &mut Events) {
        let answer = &run.answers[index];
        match change {
            Change::BlockOpened(block) => {
                if let Some(call) = tool_call_json(block) {
                    self.send_delta(run, index, tool_call_delta(answer, call), &[], events);
                }
            }
            Change::TextAdded(block, text) => {
                let delta = match &block.kind {
                    BlockKind::Text => json!({ "content": text }),
                    BlockKind::Reasoning => json!({ "reasoning_content": text }),
                    // A custom tool's input is known only once its arguments are whole.
                    BlockKind::ToolCall(tool) if tool.is_custom => json!({}),
                    BlockKind::ToolCall(_) => tool_call_delta(answer, json!({ "function": { "arguments": text } })),
                };
                self.send_delta(run, index, delta, answer.unreported_tokens(), events);
            }
            Change::BlockClosed(Block { kind: BlockKind::ToolCall(tool), text, .. }) if tool.is_custom => {
                let delta = tool_call_delta(answer, json!({ "custom": { "input": custom_input(text) } }));
                self.send_delta(run, index, delta, &[], events);
            }
            Change::Ended => self.send_delta(run, index, json!({}), answer.unreported_tokens(), events),
            Change::Token | Change::BlockClosed(_) | Change::Idle => {}
        }
    }

    fn on_end(&mut self, run: &Run, events: &mut Events) {
        self.stream_options.end_stream(run, EnvelopeKind::ChatChunk, events);
    }

    fn on_error(&mut self, _: &Run, error: &Error, events: &mut Events) {
        events.push_data(&error.openai_json());
    }
}

fn message_json(answer: &Answer) -> Value {
    let text = answer.text_of(&BlockKind::Text);
    let reasoning = answer.text_of(&BlockKind::Reasoning);
    let has_only_calls = answer.tool_calls > 0 && text.is_empty();
    let content = if has_only_calls { None } else { Some(text) };
    let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if answer.tool_calls > 0 {
        message["tool_calls"] = answer.blocks.iter().filter_map(tool_call_json).collect();
    }
    message
}

/// Returns `None` for a block that is no tool call.
fn tool_call_json(block: &Block) -> Option<Value> {
    let BlockKind::ToolCall(tool) = &block.kind else { return None };
    if tool.is_custom {
        let custom = json!({ "name": tool.name, "input": custom_input(&block.text) });
        Some(json!({ "id": block.id, "type": "custom", "custom": custom }))
    } else {
        let function = json!({ "name": tool.name, "arguments": block.text });
        Some(json!({ "id": block.id, "type": "function", "function": function }))
    }
}

/// The delta that adds these fields to the answer's latest tool call.
fn tool_call_delta(answer: &Answer, mut fields: Value) -> Value {
    fields["index"] = (answer.tool_calls - 1).into();
    json!({ "tool_calls": [fields] })
}
