//! The items of a request's `input`, as turns.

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
    item.skip(&["id", "status", "phase"]);
    match item.get::<String>("type").as_deref().unwrap_or("message") {
        "message" => {
            let role = item.need("role")?.one_of(&["system", "developer", "user", "assistant"])?;
            let turn = Turn::new(role, content::text(item.need("content")?));
            match (turn.role, turns.as_mut_slice()) {
                // The instructions and the messages that go on from them are one system prompt.
                ("system", [first]) if first.role == "system" => first.text += &format!("\n\n{}", turn.text),
                ("assistant", [.., last])
                    if last.role == "assistant" && (last.text.is_empty() || !last.calls.is_empty()) =>
                {
                    last.say(&turn.text);
                }
                _ => turns.push(turn),
            }
        }
        "reasoning" => {
            let [whole, summary] = ["content", "summary"].map(|name| item.take(name).map(content::text));
            let text = whole.filter(|text| !text.is_empty()).or(summary).filter(|text| !text.is_empty())?;
            assistant(turns).reasoning += &text;
        }
        kind @ ("function_call" | "custom_tool_call") => {
            item.skip(&["parsed_arguments"]);
            let arguments = match kind {
                "function_call" => item.take("arguments").map_or(Value::Null, |arguments| arguments.value),
                _ => custom_arguments(item.string("input")?),
            };
            let name = tools.shown_name(item.get::<String>("namespace").as_deref(), &item.string("name")?);
            assistant(turns).call(item.get("call_id"), name, arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            item.skip(&["namespace"]);
            let turn = Turn::new("tool", content::result(item.take("output")));
            turns.push(Turn { call_id: item.get("call_id"), name: item.get("name"), ..turn });
        }
        "additional_tools" | "tool_search_output" => tools.add_openai(item.list("tools", limits::TOOLS), None),
        "compaction" => return item.unsupported("only OpenAI can read a compacted history; start a new conversation"),
        // What another server's hosted tools have done, which its answers then tell of.
        other => item.ignore_as(other),
    }
    Some(())
}

/// Reasoning, text and calls are items of their own here, and one message in a template.
fn assistant(turns: &mut Vec<Turn>) -> &mut Turn {
    if turns.last().is_none_or(|turn| turn.role != "assistant") {
        turns.push(Turn::new("assistant", String::new()));
    }
    let last = turns.len() - 1;
    &mut turns[last]
}
