//! Stored responses: `store`, `previous_response_id` and `item_reference`, and the routes that get and delete one.

use crate::{
    error::{Error, Result},
    protocol::{Context, Findings, fields::Object},
    store::{Keeper, Record},
};
use serde_json::{Value, json};
use std::collections::HashMap;

const PREFIX: &str = "resp";
const GONE: &str = "responses are kept in memory, for their API key, until newer ones need the room";

/// Makes `input` a list of all the conversation's items, in full. Gives what will keep the response, unless the request
/// says not to.
pub fn resume(request: &mut Object, context: &Context) -> Option<Keeper> {
    let is_stored = request.get("store").unwrap_or(true);
    let previous = request.get::<String>("previous_response_id");
    let mut items = match request.take("input").map(|input| input.value) {
        Some(Value::Array(items)) => items,
        Some(Value::String(text)) => vec![json!({ "role": "user", "content": text })],
        None if previous.is_some() => Vec::new(),
        unusable => {
            request.set("input", unusable.unwrap_or_default());
            return None;
        }
    };
    resolve_references(&mut items, context, &request.findings);
    if let Some(id) = previous {
        match context.shelf().get(PREFIX, &id) {
            Some(Record { request, reply }) => {
                let earlier = [&request, &reply["output"]].into_iter().filter_map(Value::as_array).flatten();
                items.splice(..0, earlier.cloned());
            }
            None => {
                let error = Error::invalid("previous_response_id", format!("there is no response {id:?}; {GONE}"));
                request.findings.refuse(error.code("previous_response_not_found"));
            }
        }
    }
    let items = Value::from(items);
    let keeper = is_stored.then(|| context.shelf().keeper(&items));
    request.set("input", items);
    keeper
}

/// An item's id holds that of its response: `msg_RESPONSE_0`.
pub fn item_id(kind: &str, run_id: &str, index: usize) -> String {
    format!("{kind}_{run_id}_{index}")
}

fn resolve_references(items: &mut [Value], context: &Context, findings: &Findings) {
    let mut outputs = HashMap::new();
    for (at, item) in items.iter_mut().enumerate().take(crate::limits::MESSAGES) {
        let is_reference = item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
        let Some(id) = item["id"].as_str().filter(|_| is_reference) else { continue };
        let response = format!("{PREFIX}_{}", id.split('_').nth(1).unwrap_or_default());
        let output: &Value = outputs.entry(response).or_insert_with_key(|response| {
            context.shelf().get(PREFIX, response).map_or(Value::Null, |mut record| record.reply["output"].take())
        });
        match output.as_array().into_iter().flatten().find(|stored| stored["id"] == id) {
            Some(stored) => item.clone_from(stored),
            None => {
                let error = Error::invalid(&format!("input[{at}].id"), format!("there is no item {id:?}; {GONE}"));
                findings.refuse(error.status(404).code("item_not_found"));
                *item = json!({ "type": "item_reference" });
            }
        }
    }
}

pub fn retrieve(id: &str, context: &Context) -> Result<Value> {
    context.shelf().get(PREFIX, id).map(|record| record.reply).ok_or_else(|| not_found(id))
}

pub fn delete(id: &str, context: &Context) -> Result<Value> {
    let deleted = json!({ "id": id, "object": "response", "deleted": true });
    context.shelf().remove(PREFIX, id).then_some(deleted).ok_or_else(|| not_found(id))
}

fn not_found(id: &str) -> Error {
    Error::new(404, format!("there is no response {id:?}; {GONE}")).code("response_not_found")
}
