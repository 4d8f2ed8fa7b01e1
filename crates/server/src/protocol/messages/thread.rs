//! Anthropic's threads, which its SDK's tool runner uses: the server keeps a conversation, and a request brings only
//! what is new.

use crate::{
    error::Error,
    protocol::{Context, fields::Object},
    store::{Keeper, Record},
};
use serde_json::{Value, json};

/// What a request that continues a thread leaves out.
const KEPT: [&str; 2] = ["system", "tools"];

/// Makes the request whole again. Gives what will keep its answer, if it belongs to a thread.
pub fn resume(request: &mut Object, context: &Context) -> Option<Keeper> {
    let mut thread = request.take("thread")?.object()?;
    if thread.need("type")?.one_of(&["create", "continue"])? == "continue" {
        let id = thread.string("previous_message_id")?;
        let Some(Record { request: mut earlier, reply }) = context.shelf().get("msg", &id) else {
            let problem = format!("there is no thread at {id:?}; send the whole conversation as a new one");
            let error = Error::invalid("thread.previous_message_id", problem);
            request.findings.refuse(error.status(404).code("thread_not_found"));
            return None;
        };
        KEPT.into_iter().for_each(|name| request.fill(name, earlier[name].take()));
        let messages = earlier["messages"].as_array_mut()?;
        messages.push(json!({ "role": "assistant", "content": reply["content"] }));
        messages.extend(request.need("messages")?.read::<Vec<Value>>()?);
        request.set("messages", earlier["messages"].take());
    }
    let kept = KEPT.into_iter().chain(["messages"]).filter_map(|name| Some((name, request.peek(name)?.clone())));
    Some(context.shelf().keeper(&kept.collect()))
}
