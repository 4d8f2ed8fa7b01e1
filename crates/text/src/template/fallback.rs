//! Tools, calls and results as plain messages, for a template that has no tools or writes calls in a syntax that is not
//! read here.

use serde_json::{Value as Json, json};

use super::{UNPARSED_ARGUMENTS, fold::append};
use crate::syntax::{TOOL_CALL, TOOL_CALL_END, TOOL_RESPONSE, TOOL_RESPONSE_END};

const INTRODUCTION: &str = "You can call these functions:";
const INSTRUCTION: &str = "To call them, reply with nothing but a JSON list, in this format:\n\
    <tool_call>[{\"name\": \"function_name\", \"arguments\": {\"key\": \"value\"}}]</tool_call>\n\
    If you need no function, or have the results already, answer in plain words.";
/// Without this, small models answer a result with the same call again.
const AFTER_RESULTS: &str = "Now answer in plain words, or make a different call if one is needed.";

pub(super) fn spell_out(messages: Vec<Json>, tools: &[Json]) -> Vec<Json> {
    let mut plain: Vec<Json> = Vec::new();
    let mut after_result = false;
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let is_result = message["role"] == "tool";
        if is_result {
            let mut content = TOOL_RESPONSE.into();
            append(&mut content, "\n", message["content"].take());
            append(&mut content, "\n", TOOL_RESPONSE_END.into());
            if messages.peek().is_none_or(|next| next["role"] != "tool") {
                append(&mut content, "\n", AFTER_RESULTS.into());
            }
            message = json!({"role": "user", "content": content});
        }
        if let Some(Json::Array(calls)) = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls")) {
            let calls: Vec<String> = calls.iter().map(spell_call).collect();
            append(&mut message["content"], "\n", format!("{TOOL_CALL}[{}]{TOOL_CALL_END}", calls.join(", ")).into());
        }
        match plain.last_mut().filter(|_| after_result && message["role"] == "user") {
            Some(last) => append(&mut last["content"], "\n", message["content"].take()),
            None => plain.push(message),
        }
        after_result = is_result;
    }
    if !tools.is_empty() {
        if plain.first().is_none_or(|first| first["role"] != "system") {
            plain.insert(0, json!({"role": "system", "content": ""}));
        }
        let prompt = format!("{INTRODUCTION}\n<tools>{}</tools>\n\n{INSTRUCTION}", spaced(&tools.into()));
        append(&mut plain[0]["content"], "\n\n", prompt.into());
    }
    plain
}

fn spell_call(call: &Json) -> String {
    let function = &call["function"];
    let arguments = &function["arguments"];
    let arguments = arguments[UNPARSED_ARGUMENTS].as_str().map_or_else(|| spaced(arguments), String::from);
    format!(r#"{{"name": {}, "arguments": {arguments}}}"#, function["name"])
}

/// JSON with a space after each comma and colon, as models have mostly seen it.
fn spaced(json: &Json) -> String {
    match json {
        Json::Array(items) => format!("[{}]", items.iter().map(spaced).collect::<Vec<_>>().join(", ")),
        Json::Object(fields) => {
            let field = |(key, value): (&String, &Json)| format!("{}: {}", Json::from(key.as_str()), spaced(value));
            format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
        }
        scalar => scalar.to_string(),
    }
}
