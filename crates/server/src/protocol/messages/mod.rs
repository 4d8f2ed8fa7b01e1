//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

mod reply;

use super::{
    Reply, constraints,
    dialogue::{self, Dialogue, Turn},
    fields::{Field, Object},
    settings, tokens,
};
use crate::{
    error::Result,
    job::{Job, Served},
    limits,
};
use lowbeam::{GenerateOptions, ToolChoice};
use serde_json::{Value, json};

pub fn parse(mut request: Object) -> Result<(Job, Box<dyn Reply>)> {
    let max_tokens = request.need("max_tokens")?.count(1..=usize::MAX)?;
    let mut job = job(request)?;
    settings::set(&mut job, Some(max_tokens), GenerateOptions::max_tokens);
    Ok((job, Box::new(reply::Messages::default())))
}

pub fn count_tokens(request: Object, served: &Served) -> Result<Value> {
    Ok(json!({ "input_tokens": tokens::of_job(&job(request)?, served)?.len() }))
}

fn job(mut request: Object) -> Result<Job> {
    let mut job = settings::read(&mut request, "stop_sequences")?;
    let mut dialogue = Dialogue::default();
    if let Some(system) = request.take("system") {
        dialogue.turns.push(Turn::new("system", dialogue::text(system, &["text"])?));
    }
    for message in request.need("messages")?.filled_list(limits::MESSAGES)? {
        add(message, &mut dialogue.turns)?;
    }
    if dialogue.turns.last().is_some_and(|turn| turn.role == "assistant") {
        return Err(request.refuse("messages", "an assistant's message cannot be continued; end with the user's"));
    }
    tools(&mut request, &mut dialogue)?;
    if let Some(thinking) = request.take("thinking") {
        let mut thinking = thinking.object()?;
        dialogue.thinking = Some(thinking.need("type")?.one_of(&["enabled", "adaptive", "disabled"])? != "disabled");
        job.reasoning_budget = thinking.count("budget_tokens", 1..=usize::MAX)?;
        thinking.only("display", "summarized")?;
        thinking.finish()?;
    }
    dialogue.finish(&mut request, "messages", &mut job)?;

    let mut output = request.object("output_config")?;
    constraints::apply(&mut request, constraints::format(output.take("format"))?, &mut job)?;
    output.only("effort", "high")?;
    request.skip(&["metadata", "cache_control"]);
    request.take("service_tier").map(|tier| tier.one_of(&["auto", "standard_only"])).transpose()?;
    request.only("speed", "standard")?;
    output.finish().and(request.finish()).map(|()| job)
}

fn tools(request: &mut Object, dialogue: &mut Dialogue) -> Result<()> {
    for tool in request.list("tools", limits::TOOLS)? {
        let mut tool = tool.object()?;
        tool.only("type", "custom")?;
        tool.skip(&["cache_control", "eager_input_streaming"]);
        dialogue.tool(tool, "input_schema")?;
    }
    let Some(mut choice) = request.take("tool_choice").map(Field::object).transpose()? else { return Ok(()) };
    dialogue.choice = Some(match choice.need("type")?.one_of(&["auto", "any", "tool", "none"])? {
        "auto" => ToolChoice::Auto,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.string("name")?),
        _ => ToolChoice::None,
    });
    dialogue.parallel = Some(!choice.flag("disable_parallel_tool_use")?);
    choice.finish()
}

/// Tools' results are blocks of a user's message here, and messages of their own, before it, in a template.
fn add(message: Field, turns: &mut Vec<Turn>) -> Result<()> {
    let mut message = message.object()?;
    let role = message.need("role")?.one_of(&["user", "assistant", "system"])?;
    let content = message.need("content")?;
    message.finish()?;
    if !content.value.is_array() {
        push(Turn::new(role, content.read()?), turns);
        return Ok(());
    }
    let types: &[_] = if role == "assistant" { &["text", "thinking", "tool_use"] } else { &["text", "tool_result"] };
    let (mut turn, mut texts, before) = (Turn::new(role, String::new()), Vec::new(), turns.len());
    for block in content.list(limits::MESSAGES)? {
        let mut block = block.object()?;
        block.skip(&["cache_control"]);
        match block.need("type")?.one_of(types)? {
            "text" => {
                texts.push(dialogue::text_part(block)?);
                continue;
            }
            "thinking" => {
                block.skip(&["signature"]);
                turn.reasoning += &block.string("thinking")?;
            }
            "tool_use" => {
                block.only("caller", json!({ "type": "direct" }))?;
                turn.call(Some(block.string("id")?), block.string("name")?, block.need("input")?.value);
            }
            _ => {
                let text = block.take("content").map_or(Ok(String::new()), |text| dialogue::text(text, &["text"]))?;
                let text = if block.flag("is_error")? { format!("Error: {text}") } else { text };
                turns.push(Turn { call_id: Some(block.string("tool_use_id")?), ..Turn::new("tool", text) });
            }
        }
        block.finish()?;
    }
    if turns.len() == before || !texts.is_empty() {
        push(Turn { text: texts.join("\n"), ..turn }, turns);
    }
    Ok(())
}

/// Consecutive messages of one role are one turn.
fn push(turn: Turn, turns: &mut Vec<Turn>) {
    let Some(last) = turns.last_mut().filter(|last| last.role == turn.role) else { return turns.push(turn) };
    if !last.text.is_empty() && !turn.text.is_empty() {
        last.text.push('\n');
    }
    last.text += &turn.text;
    last.reasoning += &turn.reasoning;
    last.calls.extend(turn.calls);
}
