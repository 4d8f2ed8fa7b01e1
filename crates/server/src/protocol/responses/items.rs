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
use serde_json::Value;

pub fn add(mut item: Object, dialogue: &mut Dialogue) -> Option<()> {
    let Dialogue { turns, tools, .. } = dialogue;
    item.accept(&["id", "status", "phase"]);
    match item.take_as::<String>("type").as_deref().unwrap_or("message") {
        "message" => add_message(item, turns)?,
        "reasoning" => add_reasoning(item, turns),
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
            let turn = Turn::new("tool", content::tool_result(item.take("output")));
            turns.push(Turn { tool_call_id: item.take_as("call_id"), name: item.take_as("name"), ..turn });
        }
        "additional_tools" | "tool_search_output" => tools.add_openai(item.take_list("tools", limits::TOOLS)),
        "compaction" => return item.refuse_type("only OpenAI can read a compacted history; start a new conversation"),
        // The rest record what another server's hosted tools have done. Its answers tell of that anyway.
        type_name => item.ignore_as(type_name),
    }
    Some(())
}

fn add_message(mut item: Object, turns: &mut Vec<Turn>) -> Option<()> {
    let role = item.require("role")?.one_of(&["system", "developer", "user", "assistant"])?;
    let turn = Turn::new(role, content::text(item.require("content")?));
    match (turn.role, turns.as_mut_slice()) {
        // The instructions and the system messages that directly follow them are one system prompt.
        ("system", [only]) if only.role == "system" => only.text += &format!("\n\n{}", turn.text),
        // The assistant's text joins the reasoning or the tool calls before it.
        ("assistant", [.., last])
            if last.role == "assistant" && (last.text.is_empty() || !last.tool_calls.is_empty()) =>
        {
            last.add_text(&turn.text);
        }
        _ => turns.push(turn),
    }
    Some(())
}

/// The summary serves if the item lacks the full reasoning.
fn add_reasoning(mut item: Object, turns: &mut Vec<Turn>) {
    let full = item.take("content").map(content::text).unwrap_or_default();
    let summary = item.take("summary").map(content::text).unwrap_or_default();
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
