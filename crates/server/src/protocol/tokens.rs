//! `/tokenize` and `/detokenize`, with the keys of both vLLM and llama-server.

use super::{chat, context::RequestContext, fields::Object};
use crate::{
    error::{Error, Result},
    generation::{Input, Job},
    limits,
    served::ServedModel,
};
use serde_json::{Value, json};

pub fn tokenize(mut request: Object, context: &RequestContext) -> Result<Value> {
    let served = context.served;
    let mut job = Job::default();
    let mut add_special_tokens = true;
    if request.peek("messages").is_some() {
        chat::read_conversation(&mut request, context, &mut job);
    } else if let Some(content) = request.take("content") {
        // This is llama-server's form, which adds no BOS by default.
        job.inputs.extend(content.read().map(Input::Text));
        add_special_tokens = request.take_flag("add_special");
    } else {
        job.inputs.extend(request.require_string("prompt").map(Input::Text));
        add_special_tokens = request.take_as("add_special_tokens").unwrap_or(true);
    }
    request.findings.check()?;

    let mut ids = prompt_ids(&job, served)?;
    if !add_special_tokens && let [Input::Text(text)] = job.inputs.as_slice() {
        // A BOS that the text itself starts with stays.
        let tokenizer = served.model.tokenizer().map_err(Error::refused)?;
        let was_added = |bos| ids.first() == Some(&bos) && !text.as_bytes().starts_with(&tokenizer.bytes(bos));
        if tokenizer.bos().is_some_and(was_added) {
            ids.remove(0);
        }
    }
    Ok(json!({ "count": ids.len(), "max_model_len": served.model.context(), "tokens": ids }))
}

pub fn detokenize(mut request: Object, context: &RequestContext) -> Result<Value> {
    let served = context.served;
    let ids: Vec<u32> = request.require("tokens").and_then(|field| field.read()).unwrap_or_default();
    request.findings.check()?;
    if ids.len() > limits::DETOKENIZED_TOKENS {
        let problem = format!("has {} items, and the limit is {}", ids.len(), limits::DETOKENIZED_TOKENS);
        return Err(Error::invalid("tokens", problem));
    }
    let vocabulary = served.model.vocabulary();
    if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
        return Err(Error::invalid("tokens", format!("{id} is not among the model's {vocabulary} tokens")));
    }
    let text = served.model.tokenizer().map_err(Error::refused)?.decode(&ids);
    Ok(json!({ "prompt": text, "content": text }))
}

/// The token ids of a job that has one input.
pub(super) fn prompt_ids(job: &Job, served: &ServedModel) -> Result<Vec<u32>> {
    let ids = served.model.tokenizer().and_then(|tokenizer| match &job.inputs[0] {
        Input::Text(text) => tokenizer.encode(text),
        Input::Ids(ids) => Ok(ids.clone()),
        Input::Infill(prompt) => Ok(prompt.ids.clone()),
        Input::Conversation(conversation) => Ok(tokenizer.render_conversation(conversation)?.ids),
    });
    ids.map_err(Error::refused)
}
