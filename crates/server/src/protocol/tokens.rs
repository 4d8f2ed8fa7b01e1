//! `/tokenize` and `/detokenize`, with the keys of both vLLM and llama-server.

use super::{chat, fields::Object};
use crate::{
    error::{Error, Result},
    job::{Input, Job, Served},
    limits,
};
use serde_json::{Value, json};

pub fn tokenize(mut request: Object, served: &Served) -> Result<Value> {
    let mut job = Job { model: request.get("model")?, ..Job::default() };
    let mut special = true;
    if request.peek("messages").is_some() {
        chat::conversation(&mut request, &mut job)?;
    } else if let Some(content) = request.get("content")? {
        (job.inputs, special) = (vec![Input::Text(content)], request.flag("add_special")?);
    } else {
        job.inputs.push(Input::Text(request.string("prompt")?));
        special = request.get("add_special_tokens")?.unwrap_or(true);
    }
    request.finish()?;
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

pub fn detokenize(mut request: Object, served: &Served) -> Result<Value> {
    served.find(request.get::<String>("model")?.as_deref())?;
    let field = request.need("tokens")?;
    let (ids, vocabulary) = (field.read::<Vec<u32>>()?, served.model.vocabulary());
    if ids.len() > limits::DETOKENIZED_TOKENS {
        return Err(field.refuse(format!("has {} items, and the limit is {}", ids.len(), limits::DETOKENIZED_TOKENS)));
    }
    if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
        return Err(field.refuse(format!("{id} is not among the model's {vocabulary} tokens")));
    }
    request.finish()?;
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
