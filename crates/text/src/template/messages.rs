//! Edits of messages in OpenAI's shape, which bring them into the shape that templates expect.

use std::collections::HashMap;

use lowbeam_error::ensure;
use serde_json::{Map, Value as Json, json};

use crate::{Error, Result, syntax::UNPARSED_ARGUMENTS};

/// The start of the ids that lowbeam gives to calls.
const ID_PREFIX: &str = "call";

/// Gives a message a known role, content that is not null, and calls whose arguments are objects. `number` is its
/// place in the conversation, from 1, for errors.
pub(super) fn normalize(message: &Json, number: usize) -> Result<Json> {
    let invalid = |problem: &str| Error::new(format!("message {number} {problem}"));
    let mut fields = message.as_object().cloned().ok_or_else(|| invalid("is not a JSON object"))?;
    if message["role"] == "developer" {
        fields.insert("role".into(), "system".into());
    }
    if message["content"].is_null() {
        fields.insert("content".into(), "".into());
    }
    let mut calls = match fields.shift_remove("tool_calls") {
        Some(Json::Array(calls)) => calls,
        None | Some(Json::Null) => Vec::new(),
        Some(_) => return Err(invalid("has tool_calls that are not a list")),
    };
    for call in &mut calls {
        // transformers also takes a call that is not wrapped in `function`.
        if call["name"].is_string() && call["function"].is_null() {
            let function = json!({"name": call["name"], "arguments": call["arguments"]});
            *call = json!({"id": call["id"], "type": "function", "function": function});
        }
        ensure!(call["function"]["name"].is_string(), invalid("has a tool call without function.name"));
        let arguments = &mut call["function"]["arguments"];
        *arguments = arguments_as_object(arguments.take());
    }
    if !calls.is_empty() {
        ensure!(message["role"] == "assistant", invalid("has tool_calls, but is not the assistant's"));
        fields.insert("tool_calls".into(), calls.into());
    }
    Ok(fields.into())
}

/// OpenAI's clients send a call's arguments as a string of JSON.
fn arguments_as_object(arguments: Json) -> Json {
    match arguments {
        Json::Object(_) => arguments,
        Json::Null => Map::new().into(),
        Json::String(text) if text.trim().is_empty() => Map::new().into(),
        Json::String(text) => match serde_json::from_str(&text) {
            Ok(Json::Object(fields)) => fields.into(),
            _ => json!({ UNPARSED_ARGUMENTS: text }),
        },
        other => json!({ UNPARSED_ARGUMENTS: other.to_string() }),
    }
}

/// Makes each call's id `len` letters and digits. Any other id becomes `call00000`, `call00001` and so on, alike in a call
/// and in its result.
pub(super) fn use_ids_of_len(messages: &mut [Json], len: usize) {
    let digit_count = len - ID_PREFIX.len();
    let mut numbers_by_id = HashMap::new();
    let mut replace = |id: &mut Json| {
        let is_valid = |id: &str| id.len() == len && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !id.as_str().is_some_and(is_valid) {
            let next_number = numbers_by_id.len();
            let number = numbers_by_id.entry(id.to_string()).or_insert(next_number);
            *id = format!("{ID_PREFIX}{number:0digit_count$}").into();
        }
    };
    for message in messages {
        if message["role"] == "tool" {
            replace(&mut message["tool_call_id"]);
        }
        if let Some(Json::Array(calls)) = message.get_mut("tool_calls") {
            for call in calls {
                replace(&mut call["id"]);
            }
        }
    }
}

/// Appends to a message's content, which is a string or a list of parts. `separator` goes between the two, unless one
/// is empty. If only one of them is a list, the other becomes a text part.
pub(super) fn append_content(content: &mut Json, separator: &str, more: Json) {
    let into_parts = |content| match content {
        Json::Array(parts) => parts,
        text => vec![json!({ "type": "text", "text": text })],
    };
    *content = match (content.take(), more) {
        (Json::String(text), more) if text.is_empty() => more,
        (content, Json::String(more)) if more.is_empty() => content,
        (Json::String(text), Json::String(more)) => format!("{text}{separator}{more}").into(),
        (content, more) => {
            let mut parts = into_parts(content);
            if !separator.is_empty() {
                push_part(&mut parts, text_part(separator));
            }
            let mut more = into_parts(more).into_iter();
            if let Some(first) = more.next() {
                push_part(&mut parts, first);
            }
            parts.extend(more);
            parts.into()
        }
    };
}

pub(super) fn text_part(text: &str) -> Json {
    json!({ "type": "text", "text": text })
}

/// Adds a part to a list. A text joins one before it, since some templates trim each part.
pub(super) fn push_part(parts: &mut Vec<Json>, part: Json) {
    match (parts.last_mut().and_then(|last| last.get_mut("text")), part["text"].as_str()) {
        (Some(Json::String(text)), Some(more)) => text.push_str(more),
        _ => parts.push(part),
    }
}
