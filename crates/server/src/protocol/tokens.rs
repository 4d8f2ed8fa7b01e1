//! `/tokenize` and `/detokenize`, with the keys of both vLLM and llama-server.

use super::{Context, chat, fields::Object};
use crate::{
    error::{Error, Result},
    job::{Input, Job, Served},
    limits,
};
use serde_json::{Value, json};

pub fn tokenize(mut request: Object, context: &Context) -> Result<Value> {
    let served = context.served;
    let mut job = Job { model: request.get("model"), ..Job::default() };
    let mut special = true;
    if request.peek("messages").is_some() {
        chat::conversation(&mut request, context, &mut job);
    } else if let Some(content) = request.take("content") {
        job.inputs.extend(content.read().map(Input::Text));
        special = request.flag("add_special");
    } else {
        job.inputs.extend(request.string("prompt").map(Input::Text));
        special = request.get("add_special_tokens").unwrap_or(true);
    }
    request.findings.check()?;
    let mut ids = of_job(&job, served)?;
    if let (false, [Input::Text(text)]) = (special, job.inputs.as_slice()) {
        // A BOS that the text itself starts with stays.
        let tokenizer = served.model.tokenizer().map_err(Error::refused)?;
        let added = |bos| ids.first() == Some(&bos) && !text.as_bytes().starts_with(&tokenizer.bytes(bos));
        if tokenizer.bos().is_some_and(added) {
            ids.remove(0);
        }
    }
    Ok(json!({ "count": ids.len(), "max_model_len": served.model.context(), "tokens": ids }))
}

pub fn detokenize(mut request: Object, context: &Context) -> Result<Value> {
    let served = context.served;
    let model = request.get::<String>("model");
    let ids: Vec<u32> = request.need("tokens").and_then(|field| field.read()).unwrap_or_default();
    request.findings.check()?;
    served.find(model.as_deref())?;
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

/// The prompt of a job that has one input.
pub(super) fn of_job(job: &Job, served: &Served) -> Result<Vec<u32>> {
    served.find(job.model.as_deref())?;
    let ids = served.model.tokenizer().and_then(|tokenizer| match &job.inputs[0] {
        Input::Text(text) => tokenizer.encode(text),
        Input::Ids(ids) => Ok(ids.clone()),
        Input::Conversation(conversation) => Ok(tokenizer.render_conversation(conversation)?.ids),
    });
    ids.map_err(Error::refused)
}
