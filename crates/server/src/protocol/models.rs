//! `/v1/models`.

use crate::{error::Result, job::Served};
use serde_json::{Value, json};

pub fn list(served: &Served) -> Value {
    let skills: Vec<String> = served.skills.all().keys().cloned().collect();
    let data: Value = served.names.iter().chain(&skills).map(|name| describe(name, served)).collect();
    json!({ "object": "list", "data": data })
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
    })
}
