//! Stored responses: `store`, `previous_response_id` and `item_reference`, and the routes that get and delete one.
//!
//! A response's record has, as its `request`, the list of all the input items that led to it.

use crate::{
    error::{Error, Result},
    limits,
    protocol::{Findings, RequestContext, fields::Object},
    store::{PendingRecord, ScopedStore},
};
use serde_json::{Value, json};
use std::collections::HashMap;

/// What the id of every response begins with.
const ID_PREFIX: &str = "resp";
const WHY_MISSING: &str = "responses are kept in memory, for their API key, until newer ones need the room";

pub fn response_id(run_id: &str) -> String {
    format!("{ID_PREFIX}_{run_id}")
}

/// The id of an output item, such as `msg_RUN_0`. It holds the run's id, by which a reference finds the response.
pub fn item_id(prefix: &str, run_id: &str, index: usize) -> String {
    format!("{prefix}_{run_id}_{index}")
}

/// Rewrites `input` as a list of all the conversation's items, in full. Returns the record that will store the
/// response, unless the request says not to.
pub fn resume(request: &mut Object, context: &RequestContext) -> Option<PendingRecord> {
    let should_store = request.take_as("store").unwrap_or(true);
    let previous_id = request.take_as::<String>("previous_response_id");
    let mut items = match request.take("input").map(|input| input.value) {
        Some(Value::Array(items)) => items,
        Some(Value::String(text)) => vec![json!({ "role": "user", "content": text })],
        None if previous_id.is_some() => Vec::new(),
        unusable => {
            // It goes back into the request, for the parser to refuse.
            request.set("input", unusable.unwrap_or_default());
            return None;
        }
    };
    resolve_references(&mut items, context, &request.findings);
    if let Some(id) = previous_id {
        if let Some(previous) = context.store().get(ID_PREFIX, &id) {
            let earlier = as_list(&previous.request).iter().chain(as_list(&previous.reply["output"]));
            items.splice(..0, earlier.cloned());
        } else {
            let error = Error::invalid("previous_response_id", format!("there is no response {id:?}; {WHY_MISSING}"));
            request.findings.refuse(error.code("previous_response_not_found"));
        }
    }
    let items = Value::from(items);
    let record = should_store.then(|| context.store().begin_record(&items));
    request.set("input", items);
    record
}

/// Replaces each reference among the items with the stored output item that it names.
fn resolve_references(items: &mut [Value], context: &RequestContext, findings: &Findings) {
    // Several references usually name items of one response, which is then fetched once.
    let mut outputs_by_response = HashMap::new();
    for (index, item) in items.iter_mut().enumerate().take(limits::MESSAGES) {
        let is_reference = item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null());
        if !is_reference {
            continue;
        }
        let Some(id) = item["id"].as_str() else { continue };
        let run_id = id.split('_').nth(1).unwrap_or_default();
        let output: &Value = outputs_by_response.entry(response_id(run_id)).or_insert_with_key(|response_id| {
            context.store().get(ID_PREFIX, response_id).map_or(Value::Null, |mut record| record.reply["output"].take())
        });
        if let Some(stored) = as_list(output).iter().find(|stored| stored["id"] == id) {
            *item = stored.clone();
        } else {
            let problem = format!("there is no item {id:?}; {WHY_MISSING}");
            findings.refuse(Error::invalid(&format!("input[{index}].id"), problem).status(404).code("item_not_found"));
            // The parser passes over such an item, and so finds no second problem with it.
            *item = json!({ "type": "item_reference" });
        }
    }
}

/// Anything but a list counts as an empty one.
fn as_list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn retrieve(id: &str, store: &ScopedStore) -> Result<Value> {
    let record = store.get(ID_PREFIX, id).ok_or_else(|| not_found(id))?;
    Ok(record.reply)
}

pub fn delete(id: &str, store: &ScopedStore) -> Result<Value> {
    if !store.remove(ID_PREFIX, id) {
        return Err(not_found(id));
    }
    Ok(json!({ "id": id, "object": "response", "deleted": true }))
}

fn not_found(id: &str) -> Error {
    Error::new(404, format!("there is no response {id:?}; {WHY_MISSING}")).code("response_not_found")
}
