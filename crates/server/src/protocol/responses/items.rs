//! Turns the items of a request's `input` into turns. Reasoning, text and tool calls are items of their own here, but
//! one message of the assistant's in a chat template.

use crate::{
    limits,
    protocol::{
        content,
        dialogue::{Dialogue, Turn},
        fields::Object,
        tools::custom_arguments,
    },
};
use lowbeam::Model;
use serde_json::Value;

pub fn add(mut item: Object, model: &Model, dialogue: &mut Dialogue) -> Option<()> {
    let Dialogue { turns, tools, .. } = dialogue;
    item.accept(&["id", "status", "phase"]);
    match item.take_as::<String>("type").as_deref().unwrap_or("message") {
        "message" => add_message(item, model, turns)?,
        "reasoning" => add_reasoning(item, model, turns),
        type_name @ ("function_call" | "custom_tool_call") => {
            item.accept(&["parsed_arguments"]);
            let arguments = if type_name == "function_call" {
                item.take("arguments").map_or(Value::Null, |arguments| arguments.value)
            } else {
                custom_arguments(item.require_string("input")?)
            };
            let namespace = item.take_as::<String>("namespace");
            let name = tools.name_for_model(namespace.as_deref(), &item.require_string("name")?);
            assistant_turn(turns).add_tool_call(item.take_as("call_id"), name, arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            item.accept(&["namespace"]);
            let turn = Turn::new("tool", content::tool_result(item.take("output"), model));
            turns.push(Turn { tool_call_id: item.take_as("call_id"), name: item.take_as("name"), ..turn });
        }
        "additional_tools" | "tool_search_output" => tools.add_openai(item.take_list("tools", limits::TOOLS)),
        "compaction" => return item.refuse_type("only OpenAI can read a compacted history; start a new conversation"),
        // The rest record what another server's hosted tools have done. Its answers tell of that anyway.
        type_name => item.ignore_as(type_name),
    }
    Some(())
}

fn add_message(mut item: Object, model: &Model, turns: &mut Vec<Turn>) -> Option<()> {
    let role = item.require("role")?.one_of(&["system", "developer", "user", "assistant"])?;
    let turn = Turn::new(role, content::read(item.require("content")?, model));
    match (turn.role, turns.as_mut_slice()) {
        // The instructions and the system messages that directly follow them are one system prompt.
        ("system", [only]) if only.role == "system" => only.content.append("\n\n", turn.content),
        // The assistant's text joins the reasoning or the tool calls before it.
        ("assistant", [.., last])
            if last.role == "assistant" && (last.content.is_empty() || !last.tool_calls.is_empty()) =>
        {
            last.add(turn.content);
        }
        _ => turns.push(turn),
    }
    Some(())
}

/// The summary serves if the item lacks the full reasoning.
fn add_reasoning(mut item: Object, model: &Model, turns: &mut Vec<Turn>) {
    let mut take_text = |name| item.take(name).map(|field| content::text(field, model)).unwrap_or_default();
    let full = take_text("content");
    let summary = take_text("summary");
    let text = if full.is_empty() { summary } else { full };
    if !text.is_empty() {
        assistant_turn(turns).reasoning += &text;
    }
}

/// The last turn if it is the assistant's, and otherwise a new one.
fn assistant_turn(turns: &mut Vec<Turn>) -> &mut Turn {
    if turns.last().is_none_or(|turn| turn.role != "assistant") {
        turns.push(Turn::new("assistant", String::new()));
    }
    turns.last_mut().expect("there is a turn by now")
}
