//! `/v1/models`, with both OpenAI's fields and Anthropic's, and llama-server's `status` and `architecture`.

use crate::registry::ModelStatus;
use serde_json::{Value, json};

/// Each model under each of its names, followed by its skills. `created` is when serving began.
pub fn list(statuses: &[ModelStatus], created: u64) -> Value {
    let mut data = Vec::new();
    for status in statuses {
        data.extend(status.names.iter().chain(&status.skill_names).map(|name| describe(name, status, created)));
    }
    let first_id = data.first().map(|model| &model["id"]);
    let last_id = data.last().map(|model| &model["id"]);
    json!({ "object": "list", "data": data, "has_more": false, "first_id": first_id, "last_id": last_id })
}

/// The entry for one of a model's names, or for one of its skills.
pub fn describe(name: &str, status: &ModelStatus, created: u64) -> Value {
    let is_skill = !status.names.iter().any(|base_name| base_name == name);
    let inputs: &[&str] = if status.takes_images { &["text", "image"] } else { &["text"] };
    json!({
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "lowbeam",
        "max_model_len": status.context(),
        "parent": is_skill.then(|| status.name()),
        "status": { "value": status.state() },
        "task": status.task,
        "architecture": { "input_modalities": inputs },
        "type": "model",
        "display_name": name,
        // This is Anthropic's date for a release that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": status.context(),
    })
}
