//! A chat completion and its chunks.

use crate::{
    error::Error,
    protocol::{
        Events, Reply,
        openai::{self, Envelope, Logprobs},
        to_json,
        tools::custom_input,
    },
    run::{Answer, Block, Change, Kind, Run},
};
use lowbeam::Token;
use serde::Serialize;
use serde_json::{Value, json};

const CHUNK: &str = "chat.completion.chunk";

pub struct Chat {
    pub logprobs: bool,
    pub usage: bool,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    body: Body,
    logprobs: Option<Content<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_detail: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Body {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct Content<'a> {
    content: Logprobs<'a>,
}

impl Chat {
    fn choice<'a>(&self, run: &'a Run, index: usize, body: Body, tokens: &'a [Token]) -> Choice<'a> {
        let logprobs = (self.logprobs && !tokens.is_empty()).then_some(Content { content: Logprobs(run, tokens) });
        let answer = &run.answers[index];
        Choice { index, body, logprobs, finish_reason: answer.finish_reason(), finish_detail: answer.finish_detail() }
    }

    fn send(&self, run: &Run, index: usize, delta: Value, tokens: &[Token], events: &mut Events) {
        events.data(&Envelope::new(run, CHUNK, &[self.choice(run, index, Body::Delta(delta), tokens)]));
    }
}

impl Reply for Chat {
    fn whole(&self, run: &Run) -> Vec<u8> {
        let answers = run.answers.iter().enumerate();
        let choices = answers.map(|(index, answer)| self.choice(run, index, message(answer), &answer.tokens));
        to_json(&Envelope::new(run, "chat.completion", &choices.collect::<Vec<_>>()).with_usage(run))
    }

    fn begin(&mut self, run: &Run, events: &mut Events) {
        for index in 0..run.answers.len() {
            self.send(run, index, json!({ "role": "assistant", "content": "" }), &[], events);
        }
    }

    fn change(&mut self, run: &Run, index: usize, change: Change, events: &mut Events) {
        let answer = &run.answers[index];
        let in_call = |mut call: Value| {
            call["index"] = (answer.calls - 1).into();
            json!({ "tool_calls": [call] })
        };
        let (delta, tokens) = match change {
            Change::Open(block) => match call(block) {
                Some(call) => (in_call(call), &[][..]),
                None => return,
            },
            // A custom tool's input is known only once its arguments are whole.
            Change::Close(Block { kind: Kind::Call(tool), text, .. }) if tool.is_custom => {
                (in_call(json!({ "custom": { "input": custom_input(text) } })), &[][..])
            }
            Change::More(block, text) => match &block.kind {
                Kind::Call(tool) if tool.is_custom => (json!({}), answer.fresh()),
                Kind::Text => (json!({ "content": text }), answer.fresh()),
                Kind::Reasoning => (json!({ "reasoning_content": text }), answer.fresh()),
                Kind::Call(_) => (in_call(json!({ "function": { "arguments": text } })), answer.fresh()),
            },
            Change::End => (json!({}), answer.fresh()),
            Change::Token | Change::Close(_) | Change::Pause => return,
        };
        self.send(run, index, delta, tokens, events);
    }

    fn end(&mut self, run: &Run, events: &mut Events) {
        openai::end_stream(run, CHUNK, self.usage, events);
    }

    fn fail(&mut self, _: &Run, error: &Error, events: &mut Events) {
        events.data(&error.openai());
    }
}

fn message(answer: &Answer) -> Body {
    let (text, reasoning) = (answer.joined(&Kind::Text), answer.joined(&Kind::Reasoning));
    let content = (answer.calls == 0 || !text.is_empty()).then_some(text);
    let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if answer.calls > 0 {
        message["tool_calls"] = answer.blocks.iter().filter_map(call).collect();
    }
    Body::Message(message)
}

fn call(block: &Block) -> Option<Value> {
    let Kind::Call(tool) = &block.kind else { return None };
    Some(match tool.is_custom {
        true => {
            json!({ "id": block.id, "type": "custom", "custom": { "name": tool.name, "input": custom_input(&block.text) } })
        }
        false => {
            json!({ "id": block.id, "type": "function", "function": { "name": tool.name, "arguments": block.text } })
        }
    })
}
