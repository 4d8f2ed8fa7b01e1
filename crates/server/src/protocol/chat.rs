//! `/v1/chat/completions`.

use super::{
    Events, Reply, constraints,
    dialogue::{self, Dialogue, Turn},
    fields::{Field, Object},
    openai::{self, Envelope, Logprobs},
    settings, to_json,
};
use crate::{
    error::{Error, Result},
    job::Job,
    limits,
    run::{Answer, Block, Change, Kind, Run},
};
use lowbeam::{GenerateOptions, Token};
use serde::Serialize;
use serde_json::{Value, json};

const CHUNK: &str = "chat.completion.chunk";

pub fn parse(mut request: Object) -> Result<(Job, Box<dyn Reply>)> {
    let mut job = settings::read(&mut request, "stop")?;
    job.n = request.count("n", 1..=limits::ANSWERS)?.unwrap_or(1);
    let old = settings::max_tokens(&mut request, "max_tokens")?;
    let new = settings::max_tokens(&mut request, "max_completion_tokens")?;
    settings::set(&mut job, old.into_iter().chain(new).min(), GenerateOptions::max_tokens);

    let logprobs = request.flag("logprobs")?;
    let top = request.count("top_logprobs", 0..=limits::TOP_LOGPROBS)?.unwrap_or(0);
    if top > 0 && !logprobs {
        return Err(request.refuse("top_logprobs", "needs `logprobs` to be true"));
    }
    settings::set(&mut job, logprobs.then_some(top), GenerateOptions::logprobs);

    conversation(&mut request, &mut job)?;
    let format = constraints::format(request.take("response_format"))?;
    constraints::apply(&mut request, format, &mut job)?;
    openai::harmless(&mut request)?;
    request.only("modalities", ["text"])?;
    request.only("verbosity", "medium")?;
    let reply = Chat { logprobs, usage: openai::stream_usage(&mut request)? };
    request.finish()?;
    Ok((job, Box::new(reply)))
}

/// Reads all that goes into the prompt.
pub(super) fn conversation(request: &mut Object, job: &mut Job) -> Result<()> {
    let messages = request.need("messages")?.filled_list(limits::MESSAGES)?;
    let mut dialogue = Dialogue {
        turns: messages.into_iter().map(turn).collect::<Result<_>>()?,
        choice: request.take("tool_choice").map(openai::tool_choice).transpose()?,
        parallel: request.get("parallel_tool_calls")?,
        thinking: openai::thinking(request.take("reasoning_effort"))?,
        tools: Vec::new(),
    };
    for tool in request.list("tools", limits::TOOLS)? {
        dialogue.tool(openai::function(tool)?, "parameters")?;
    }
    request.only("add_generation_prompt", true)?;
    dialogue.finish(request, "messages", job)
}

fn turn(message: Field) -> Result<Turn> {
    let mut message = message.object()?;
    let role = message.need("role")?.one_of(&["system", "developer", "user", "assistant", "tool"])?;
    let content = if role == "assistant" { message.take("content") } else { Some(message.need("content")?) };
    let mut turn = Turn::new(role, content.map_or(Ok(String::new()), |content| dialogue::text(content, &["text"]))?);
    turn.name = message.get("name")?;
    if role == "tool" {
        turn.call_id = message.get("tool_call_id")?;
    } else if role == "assistant" {
        turn.reasoning = message.get("reasoning_content")?.or(message.get("reasoning")?).unwrap_or_default();
        for call in message.list("tool_calls", limits::MESSAGES)? {
            let mut call = call.object()?;
            call.only("type", "function")?;
            let mut function = call.need("function")?.object()?;
            turn.call(call.get("id")?, function.string("name")?, function.need("arguments")?.value);
            // The official client adds these to the messages that it returns.
            call.skip(&["index"]);
            function.skip(&["parsed_arguments"]);
            call.finish().and(function.finish())?;
        }
        message.skip(&["annotations", "parsed"]);
    }
    message.finish().map(|()| turn)
}

struct Chat {
    logprobs: bool,
    usage: bool,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    body: Body,
    logprobs: Option<Content<'a>>,
    finish_reason: Option<&'static str>,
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
        Choice { index, body, logprobs, finish_reason: openai::finish_reason(&run.answers[index]) }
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
            Change::More(block, text) => match block.kind {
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
    let Kind::Call(name) = &block.kind else { return None };
    Some(json!({ "id": block.id, "type": "function", "function": { "name": name, "arguments": block.text } }))
}
