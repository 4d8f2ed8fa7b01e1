//! Reshaping the assistant's earlier messages, where a template would refuse or drop a part of one.

use serde_json::{Value as Json, json};

use super::{capabilities::Capabilities, inputs::REASONING_FIELDS, messages::append_content};
use crate::syntax::arguments_text;

/// Returns a conversation with the same texts and calls, in the shape that the template takes.
pub(super) fn reshape(mut messages: Vec<Json>, capabilities: &Capabilities, has_images: bool) -> Vec<Json> {
    for message in messages.iter_mut().filter(|message| message["role"] == "assistant") {
        if capabilities.needs_preamble_as_reasoning && message["tool_calls"].is_array() {
            move_content_to_reasoning(message);
        }
        if capabilities.needs_reasoning_as_part {
            move_reasoning_to_content(message);
        }
        if capabilities.needs_string_arguments {
            stringify_arguments(message);
        }
    }
    if capabilities.parallel_calls { messages } else { one_call_a_message(messages, has_images) }
}

pub(super) fn stringify_arguments(message: &mut Json) {
    if let Some(Json::Array(calls)) = message.get_mut("tool_calls") {
        for call in calls {
            call["function"]["arguments"] = arguments_text(&call["function"]).into();
        }
    }
}

/// Makes the reasoning a part of the type `thinking`, before the content.
pub(super) fn move_reasoning_to_content(message: &mut Json) {
    if let Some(reasoning) = take_reasoning(message) {
        let mut parts = json!([{"type": "thinking", "thinking": reasoning}]);
        append_content(&mut parts, "", message["content"].take());
        message["content"] = parts;
    }
}

fn move_content_to_reasoning(message: &mut Json) {
    if message["content"].as_str().is_none_or(str::is_empty) {
        return;
    }
    let mut reasoning = take_reasoning(message).unwrap_or_default().into();
    append_content(&mut reasoning, "\n\n", std::mem::replace(&mut message["content"], "".into()));
    for field in REASONING_FIELDS {
        message[field] = reasoning.clone();
    }
}

/// Removes the reasoning under each of its names, and returns it unless it is empty.
fn take_reasoning(message: &mut Json) -> Option<String> {
    let fields = message.as_object_mut()?;
    let [preferred, ..] = REASONING_FIELDS.map(|field| fields.shift_remove(field));
    Some(preferred?.as_str()?.to_owned()).filter(|reasoning| !reasoning.is_empty())
}

/// Gives each call a message of its own, which its result follows. Images fill their places in the order in which they
/// came, so with images the results keep their order and the calls take it.
fn one_call_a_message(messages: Vec<Json>, has_images: bool) -> Vec<Json> {
    let mut separate = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let mut calls = match message.get_mut("tool_calls") {
            Some(Json::Array(calls)) if calls.len() > 1 => std::mem::take(calls),
            _ => {
                separate.push(message);
                continue;
            }
        };
        let mut results = Vec::new();
        while let Some(result) = messages.next_if(|next| next["role"] == "tool") {
            results.push(result);
        }
        if has_images {
            calls.sort_by_key(|call| position_of_result(call, &results).unwrap_or(usize::MAX));
        }
        // The first call keeps the message's text and reasoning.
        let mut first = Some(message);
        for call in calls {
            let following = match position_of_result(&call, &results) {
                Some(index) if has_images => 0..index + 1,
                Some(index) => index..index + 1,
                None => 0..0,
            };
            let mut message = first.take().unwrap_or_else(|| json!({"role": "assistant", "content": ""}));
            message["tool_calls"] = json!([call]);
            separate.push(message);
            separate.extend(results.drain(following));
        }
        separate.append(&mut results);
    }
    separate
}

fn position_of_result(call: &Json, results: &[Json]) -> Option<usize> {
    results.iter().position(|result| result["tool_call_id"].is_null() || result["tool_call_id"] == call["id"])
}
