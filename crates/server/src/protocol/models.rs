//! `/v1/models`, with both OpenAI's fields and Anthropic's.

use crate::{error::Result, served::ServedModel};
use serde_json::{Value, json};

/// The base model under each of its names, and then the skills.
pub fn list(served: &ServedModel) -> Value {
    let mut names = served.names.clone();
    names.extend(served.skills().keys().cloned());
    let data: Value = names.iter().map(|name| describe(name, served)).collect();
    json!({ "object": "list", "data": data, "has_more": false, "first_id": names.first(), "last_id": names.last() })
}

pub fn retrieve(name: &str, served: &ServedModel) -> Result<Value> {
    Ok(describe(&served.find(Some(name))?.name, served))
}

fn describe(name: &str, served: &ServedModel) -> Value {
    let parent = if served.is_base_name(name) { None } else { Some(&served.names[0]) };
    json!({
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "lowbeam",
        "max_model_len": served.model.context(),
        "parent": parent,
        "type": "model",
        "display_name": name,
        // This is Anthropic's date for a release that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": served.model.context(),
    })
}
