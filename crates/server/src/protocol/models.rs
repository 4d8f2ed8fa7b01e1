//! `/v1/models`.

use crate::{error::Result, job::Served};
use serde_json::{Value, json};

pub fn list(served: &Served) -> Value {
    json!({ "object": "list", "data": served.names.iter().map(|name| describe(name, served)).collect::<Value>() })
}

pub fn retrieve(name: &str, served: &Served) -> Result<Value> {
    Ok(describe(served.name(Some(name))?, served))
}

fn describe(name: &str, served: &Served) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": served.since,
        "owned_by": "lowbeam",
        "max_model_len": served.model.context(),
    })
}
