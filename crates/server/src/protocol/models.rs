//! `/v1/models`, with both OpenAI's fields and Anthropic's.

use crate::{error::Result, job::Served};
use serde_json::{Value, json};

pub fn list(served: &Served) -> Value {
    let skills: Vec<String> = served.skills.all().keys().cloned().collect();
    let data: Value = served.names.iter().chain(&skills).map(|name| describe(name, served)).collect();
    let last = skills.last().or(served.names.last());
    json!({ "object": "list", "data": data, "has_more": false, "first_id": served.names.first(), "last_id": last })
}

pub fn retrieve(name: &str, served: &Served) -> Result<Value> {
    Ok(describe(&served.find(Some(name))?.0, served))
}

fn describe(name: &str, served: &Served) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": served.since,
        "owned_by": "lowbeam",
        "max_model_len": served.model.context(),
        "parent": served.names.iter().all(|own| own != name).then_some(&served.names[0]),
        "type": "model",
        "display_name": name,
        // Anthropic's date for a release that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": served.model.context(),
    })
}
