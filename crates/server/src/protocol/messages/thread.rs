//! Anthropic's threads, which its SDK's tool runner uses: the server keeps a conversation, and a request brings only
//! what is new.

use super::ID_PREFIX;
use crate::{
    error::Error,
    protocol::{RequestContext, fields::Object},
    store::{PendingRecord, Record},
};
use serde_json::{Map, Value, json};

/// A request that continues a thread may leave these out, and then has those of the request before.
const INHERITED_FIELDS: [&str; 2] = ["system", "tools"];

/// If the request continues a thread, puts the earlier conversation back into it. Returns the record that will store
/// its answer, if it belongs to a thread at all.
pub fn resume(request: &mut Object, context: &RequestContext) -> Option<PendingRecord> {
    let mut thread = request.take("thread")?.into_object()?;
    if thread.require("type")?.one_of(&["create", "continue"])? == "continue" {
        let id = thread.require_string("previous_message_id")?;
        let Some(previous) = context.store().get(ID_PREFIX, &id) else {
            let problem = format!("there is no thread at {id:?}; send the whole conversation as a new one");
            let error = Error::invalid("thread.previous_message_id", problem);
            request.findings.refuse(error.status(404).code("thread_not_found"));
            return None;
        };
        restore_conversation(request, previous)?;
    }
    let mut stored_fields = Map::new();
    for name in INHERITED_FIELDS.into_iter().chain(["messages"]) {
        if let Some(value) = request.peek(name) {
            stored_fields.insert(name.to_owned(), value.clone());
        }
    }
    Some(context.store().begin_record(&stored_fields.into()))
}

fn restore_conversation(request: &mut Object, mut previous: Record) -> Option<()> {
    for name in INHERITED_FIELDS {
        request.set_default(name, previous.request[name].take());
    }
    let Value::Array(mut messages) = previous.request["messages"].take() else { return None };
    messages.push(json!({ "role": "assistant", "content": previous.reply["content"] }));
    messages.extend(request.require("messages")?.read::<Vec<Value>>()?);
    request.set("messages", messages.into());
    Some(())
}
