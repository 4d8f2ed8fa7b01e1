//! Tool calling for a template that has no tools, or whose syntax of calls lowbeam cannot parse. Tools, calls and
//! results are written into plain messages, in [`CallSyntax::Fallback`](crate::syntax::CallSyntax::Fallback).

use serde_json::{Value as Json, json};

use super::{UNPARSED_ARGUMENTS, messages::append_content};
use crate::syntax::{TOOL_CALL, TOOL_CALL_END, TOOL_RESPONSE, TOOL_RESPONSE_END};

const INTRODUCTION: &str = "You can call these functions:";
const INSTRUCTION: &str = "To call them, reply with nothing but a JSON list, in this format:\n\
    <tool_call>[{\"name\": \"function_name\", \"arguments\": {\"key\": \"value\"}}]</tool_call>\n\
    If you need no function, or have the results already, answer in plain words.";
/// Without this, small models answer a result with the same call again.
const AFTER_RESULTS: &str = "Now answer in plain words, or make a different call if one is needed.";

/// Returns a conversation with no `tool` role and no `tool_calls`, whose system prompt describes the tools.
pub(super) fn inline_tools(messages: Vec<Json>, tools: &[Json]) -> Vec<Json> {
    let mut plain: Vec<Json> = Vec::new();
    let mut follows_result = false;
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let is_result = message["role"] == "tool";
        if is_result {
            message = result_as_user_message(message);
            let is_last_result = messages.peek().is_none_or(|next| next["role"] != "tool");
            if is_last_result {
                append_content(&mut message["content"], "\n", AFTER_RESULTS.into());
            }
        }
        inline_calls(&mut message);
        // Results in a row, and a user's message after them, make one turn.
        match plain.last_mut() {
            Some(last) if follows_result && message["role"] == "user" => {
                append_content(&mut last["content"], "\n", message["content"].take());
            }
            _ => plain.push(message),
        }
        follows_result = is_result;
    }
    if !tools.is_empty() {
        describe_tools(&mut plain, tools);
    }
    plain
}

fn result_as_user_message(mut result: Json) -> Json {
    let mut content = TOOL_RESPONSE.into();
    append_content(&mut content, "\n", result["content"].take());
    append_content(&mut content, "\n", TOOL_RESPONSE_END.into());
    json!({"role": "user", "content": content})
}

/// Moves a message's `tool_calls` to the end of its content.
fn inline_calls(message: &mut Json) {
    let Some(fields) = message.as_object_mut() else { return };
    if let Some(Json::Array(calls)) = fields.shift_remove("tool_calls") {
        let calls: Vec<String> = calls.iter().map(call_text).collect();
        let text = format!("{TOOL_CALL}[{}]{TOOL_CALL_END}", calls.join(", "));
        append_content(&mut message["content"], "\n", text.into());
    }
}

fn call_text(call: &Json) -> String {
    let function = &call["function"];
    let arguments = match function["arguments"][UNPARSED_ARGUMENTS].as_str() {
        Some(unparsed) => unparsed.to_owned(),
        None => spaced_json(&function["arguments"]),
    };
    format!(r#"{{"name": {}, "arguments": {arguments}}}"#, function["name"])
}

/// Adds the tools and the instruction to the system prompt, which is made if there is none.
fn describe_tools(messages: &mut Vec<Json>, tools: &[Json]) {
    if messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    let description = format!("{INTRODUCTION}\n<tools>{}</tools>\n\n{INSTRUCTION}", spaced_json(&tools.into()));
    append_content(&mut messages[0]["content"], "\n\n", description.into());
}

/// JSON with a space after each comma and colon, as models have mostly seen it.
fn spaced_json(json: &Json) -> String {
    match json {
        Json::Array(items) => format!("[{}]", items.iter().map(spaced_json).collect::<Vec<_>>().join(", ")),
        Json::Object(fields) => {
            let field = |(key, value): (&String, &Json)| format!("{}: {}", json!(key), spaced_json(value));
            format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
        }
        scalar => scalar.to_string(),
    }
}
