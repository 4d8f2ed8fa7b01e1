//! How Ollama's clients load and unload models: by `keep_alive`, and by requests that have nothing to answer.

use super::models::timestamp;
use crate::{protocol::fields::Object, registry::KeepAlive};
use serde_json::{Value, json};
use std::time::SystemTime;

/// Takes the request's `keep_alive`, or refuses it.
pub fn take_keep_alive(request: &mut Object) -> Option<KeepAlive> {
    let field = request.take("keep_alive")?;
    KeepAlive::from_json(&field.value).map_or_else(|problem| field.refuse(problem), Some)
}

/// Whether a request has no messages, no prompt and no suffix, and so asks only that its model be loaded or unloaded.
pub fn has_nothing_to_answer(request: &Object) -> bool {
    let is_empty = |value: &Value| value == "" || value.as_array().is_some_and(Vec::is_empty);
    ["messages", "prompt", "suffix"].into_iter().filter_map(|name| request.peek(name)).all(is_empty)
}

/// The reply to such a request, which came to this URL path.
pub fn empty_reply(path: &str, model: &str, unloads: bool) -> Value {
    let mut reply = json!({ "model": model, "created_at": timestamp(SystemTime::now()) });
    if path == "/api/chat" {
        reply["message"] = json!({ "role": "assistant", "content": "" });
    } else {
        reply["response"] = "".into();
    }
    reply["done"] = true.into();
    reply["done_reason"] = if unloads { "unload" } else { "load" }.into();
    reply
}
