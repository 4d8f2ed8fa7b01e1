//! Parses requests for Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

mod reply;
mod thread;

use super::{
    Reply, RequestContext, affinity, constraints,
    content::{self, Content},
    dialogue::{Dialogue, Turn},
    fields::{Field, Object},
    settings::{self, ZeroTokens},
    tokens,
};
use crate::{error::Result, generation::Job, limits};
use lowbeam::Model;
use reply::MessageReply;
use serde_json::{Value, json};

/// What the id of every message begins with.
const ID_PREFIX: &str = "msg";

pub fn parse(mut request: Object, context: &RequestContext) -> (Job, Box<dyn Reply>) {
    if !settings::has_max_tokens(&request) {
        request.refuse::<()>("max_tokens", "is required");
    }
    let is_in_thread = request.peek("thread").is_some();
    let affinity_key = if is_in_thread { affinity::key(request.remaining()) } else { None };
    let record = thread::resume(&mut request, context);
    let job = Job { affinity_key, ..read_job(request, context) };
    (job, Box::new(MessageReply::new(record)))
}

pub fn count_tokens(mut request: Object, context: &RequestContext) -> Result<Value> {
    let findings = request.findings.clone();
    thread::resume(&mut request, context);
    let job = read_job(request, context);
    findings.check()?;
    Ok(json!({ "input_tokens": tokens::prompt_ids(&job, context.served)?.len() }))
}

fn read_job(mut request: Object, context: &RequestContext) -> Job {
    let mut job = settings::read(&mut request, ZeroTokens::Refused);
    // In this protocol, a last message of the assistant's is always continued.
    let mut dialogue = Dialogue { continue_final_message: true, ..Dialogue::default() };
    let model = &context.target.model;
    if let Some(system) = request.take("system") {
        dialogue.turns.push(Turn::new("system", content::read(system, model)));
    }
    let messages = request.require_non_empty_list("messages", limits::MESSAGES);
    for message in messages.into_iter().filter_map(Field::into_object) {
        add_message(message, model, &mut dialogue.turns);
    }

    dialogue.tools.add_anthropic(request.take_list("tools", limits::TOOLS));
    if let Some(mut choice) = request.take("tool_choice").and_then(Field::into_object) {
        dialogue.tools.read_anthropic_choice(&mut choice);
        dialogue.parallel_tool_calls = Some(!choice.take_flag("disable_parallel_tool_use"));
    }

    let mut thinking = request.take_object("thinking");
    dialogue.enable_thinking = thinking.take_as::<String>("type").map(|mode| mode != "disabled");
    job.reasoning_budget = thinking.take_count("budget_tokens", 1..=usize::MAX);
    thinking.accept_if("display", "summarized");
    let mut output_config = request.take_object("output_config");
    dialogue.reasoning_effort = output_config.take_as("effort");
    dialogue.finish(&mut request, context, "messages", &mut job);

    let format = output_config.take("format").or_else(|| request.take("output_format"));
    constraints::apply(&mut request, format, &mut job);
    job
}

/// Adds the turns of one message. Tools' results are blocks of a user's message here, but in a chat template they are
/// messages of their own, which come before the user's text.
fn add_message(mut message: Object, model: &Model, turns: &mut Vec<Turn>) -> Option<()> {
    let role = message.require("role")?.one_of(&["user", "assistant", "system"])?;
    let content = message.require("content")?;
    if !content.value.is_array() {
        push_or_merge(Turn::new(role, content.read::<String>()?), turns);
        return Some(());
    }
    let mut turn = Turn::new(role, Content::default());
    let turns_before = turns.len();
    for block in content.into_list(limits::MESSAGES).into_iter().filter_map(Field::into_object) {
        add_block(block, model, &mut turn, turns);
    }
    let had_tool_results = turns.len() > turns_before;
    let is_needless = turn.content.is_empty() && (had_tool_results || role == "system");
    if !is_needless {
        push_or_merge(turn, turns);
    }
    Some(())
}

/// Adds a content block to its message's `turn`, or to `turns` if it is a tool's result.
fn add_block(mut block: Object, model: &Model, turn: &mut Turn, turns: &mut Vec<Turn>) -> Option<()> {
    match (turn.role, block.require_string("type")?.as_str()) {
        ("assistant", "thinking") => {
            block.accept(&["signature"]);
            turn.reasoning += &block.require_string("thinking")?;
        }
        ("assistant", "tool_use") => {
            block.accept_if("caller", json!({ "type": "direct" }));
            let id = block.require_string("id");
            let name = block.require_string("name")?;
            turn.add_tool_call(id, name, block.require("input")?.value);
        }
        ("user", "tool_result") => {
            let prefix = if block.take_flag("is_error") { "Error: " } else { "" };
            let mut result = Content::from(prefix.to_owned());
            result.append("", content::tool_result(block.take("content"), model));
            turns.push(Turn { tool_call_id: block.require_string("tool_use_id"), ..Turn::new("tool", result) });
        }
        (role, "tool_use" | "tool_result") => {
            return block.refuse("type", format!("cannot be in the {role}'s message"));
        }
        // Its summary stands for the part of the conversation that it has replaced.
        (_, "compaction") => turn.add(block.take_as::<String>("content")?),
        (_, type_name) => turn.add(content::read_part(type_name, block, model)?),
    }
    Some(())
}

/// Consecutive messages of one role are one turn.
fn push_or_merge(turn: Turn, turns: &mut Vec<Turn>) {
    match turns.last_mut() {
        Some(last) if last.role == turn.role => {
            last.add(turn.content);
            last.reasoning += &turn.reasoning;
            last.tool_calls.extend(turn.tool_calls);
        }
        _ => turns.push(turn),
    }
}
