//! `/v1/responses`, with nothing stored: a request brings its whole conversation.

mod reply;

use super::{
    Reply, constraints,
    dialogue::{self, Dialogue, Turn},
    fields::{Field, Object},
    openai, settings,
};
use crate::{error::Result, job::Job, limits};
use lowbeam::GenerateOptions;
use serde_json::{Value, json};

const LOGPROBS: &str = "message.output_text.logprobs";
/// It asks for reasoning that can be sent back, which ours always can.
const REASONING: &str = "reasoning.encrypted_content";

pub fn parse(mut request: Object) -> Result<(Job, Box<dyn Reply>)> {
    let echo = echo(&request);
    if let Some(name) = ["previous_response_id", "conversation"].into_iter().find(|name| request.peek(name).is_some()) {
        return Err(request.refuse(name, "this server stores nothing; send the earlier items in `input`"));
    }
    let mut job = settings::read(&mut request, "stop")?;
    let max_tokens = settings::max_tokens(&mut request, "max_output_tokens")?;
    settings::set(&mut job, max_tokens, GenerateOptions::max_tokens);

    let top = request.count("top_logprobs", 0..=limits::TOP_LOGPROBS)?.unwrap_or(0);
    let mut logprobs = top > 0;
    for include in request.list("include", limits::MESSAGES)? {
        logprobs |= include.one_of(&[LOGPROBS, REASONING])? == LOGPROBS;
    }
    settings::set(&mut job, logprobs.then_some(top), GenerateOptions::logprobs);

    dialogue(&mut request)?.finish(&mut request, "input", &mut job)?;
    let mut text = request.object("text")?;
    constraints::apply(&mut request, constraints::format(text.take("format"))?, &mut job)?;
    text.only("verbosity", "medium")?;
    openai::harmless(&mut request)?;
    openai::stream_usage(&mut request)?;
    request.only("background", false)?;
    request.only("truncation", "disabled")?;
    text.finish().and(request.finish())?;
    Ok((job, Box::new(reply::Responses::new(echo, logprobs))))
}

/// The settings that a response repeats.
fn echo(request: &Object) -> Value {
    let mut echo = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
        "previous_response_id": null, "reasoning": null, "store": false, "temperature": null,
        "text": { "format": { "type": "text" } }, "tool_choice": "auto", "tools": [], "top_p": null,
        "truncation": "disabled",
    });
    for (name, value) in echo.as_object_mut().into_iter().flatten() {
        request.peek(name).into_iter().for_each(|given| value.clone_from(given));
    }
    echo
}

fn dialogue(request: &mut Object) -> Result<Dialogue> {
    let mut reasoning = request.object("reasoning")?;
    reasoning.only("summary", "auto")?;
    let mut dialogue = Dialogue {
        turns: request.get("instructions")?.map(|text| Turn::new("system", text)).into_iter().collect(),
        choice: request.take("tool_choice").map(openai::tool_choice).transpose()?,
        parallel: request.get("parallel_tool_calls")?,
        thinking: openai::thinking(reasoning.take("effort"))?,
        tools: Vec::new(),
    };
    for tool in request.list("tools", limits::TOOLS)? {
        dialogue.tool(openai::function(tool)?, "parameters")?;
    }
    let input = request.need("input")?;
    if input.value.is_string() {
        dialogue.turns.push(Turn::new("user", input.read()?));
    } else {
        input.filled_list(limits::MESSAGES)?.into_iter().try_for_each(|item| add(item, &mut dialogue.turns))?;
    }
    reasoning.finish().map(|()| dialogue)
}

fn add(item: Field, turns: &mut Vec<Turn>) -> Result<()> {
    let mut item = item.object()?;
    item.skip(&["id", "status", "phase"]);
    let types = ["message", "reasoning", "function_call", "function_call_output"];
    match item.take("type").map_or(Ok("message"), |kind| kind.one_of(&types))? {
        "message" => {
            let role = item.need("role")?.one_of(&["system", "developer", "user", "assistant"])?;
            let turn = Turn::new(role, dialogue::text(item.need("content")?, &["input_text", "output_text"])?);
            match (turn.role, turns.as_mut_slice()) {
                // Many templates take a single system message.
                ("system", [first]) if first.role == "system" => first.text += &format!("\n\n{}", turn.text),
                ("assistant", [.., last]) if last.role == "assistant" && last.text.is_empty() => last.text = turn.text,
                _ => turns.push(turn),
            }
        }
        "reasoning" => {
            if item.peek("content").is_none() {
                item.only("encrypted_content", Value::Null)?;
            }
            item.skip(&["encrypted_content"]);
            let (content, summary) = (item.take("content"), item.take("summary"));
            let text = content.or(summary).map(|text| dialogue::text(text, &["reasoning_text", "summary_text"]));
            assistant(turns).reasoning += &text.transpose()?.unwrap_or_default();
        }
        "function_call" => {
            item.skip(&["parsed_arguments"]);
            assistant(turns).call(item.get("call_id")?, item.string("name")?, item.need("arguments")?.value);
        }
        _ => {
            let turn = Turn::new("tool", dialogue::text(item.need("output")?, &["input_text"])?);
            turns.push(Turn { call_id: item.get("call_id")?, name: item.get("name")?, ..turn });
        }
    }
    item.finish()
}

/// Reasoning, text and calls are items of their own here, and one message in a template.
fn assistant(turns: &mut Vec<Turn>) -> &mut Turn {
    if turns.last().is_none_or(|turn| turn.role != "assistant") {
        turns.push(Turn::new("assistant", String::new()));
    }
    let last = turns.len() - 1;
    &mut turns[last]
}
