//! Parses requests for Ollama's `/api/generate`. Its prompt is a user's message, a raw prompt, or the text before a gap.

use super::{history::History, reply::Route};
use crate::{
    generation::{Input, Job},
    protocol::{
        Reply, RequestContext,
        fields::{Field, Object},
        images, infill,
    },
};
use lowbeam::{Infill, Tokenizer};
use serde_json::json;

const NOT_WITH_RAW: &str = "cannot go with `raw`, whose prompt has no template; write it into the prompt";

pub fn parse(request: Object, context: &RequestContext) -> (Job, Box<dyn Reply>) {
    let (job, reply) = super::parse(request, |request, job| {
        let history = read_input(request, context, job);
        // A message has taken its images by now.
        request.accept_only("images", json!([]), "need a chat template, and cannot go with `raw` or `suffix`");
        Route::Generate(history)
    });
    (job, Box::new(reply))
}

/// Gives the job its input. Returns the conversation, if the prompt is a message in one.
fn read_input(request: &mut Object, context: &RequestContext, job: &mut Job) -> Option<History> {
    request.accept_only("template", "", "Go templates are not supported; apply it yourself, and set `raw`");
    // Clients send these for none.
    request.accept_if("system", "");
    request.accept_if("suffix", "");
    request.accept_if("context", json!([]));
    job.input_param = "prompt";
    let prompt: String = request.take("prompt").map_or(Some(String::new()), |field| field.read())?;
    if request.take_flag("raw") {
        request.accept_only("system", "", NOT_WITH_RAW);
        request.accept_only("context", json!([]), NOT_WITH_RAW);
        job.inputs.push(Input::Text(prompt));
        None
    } else if let Some(suffix) = request.take("suffix") {
        request.accept_only("context", json!([]), "cannot go with `suffix`; leave it out");
        let infill = Infill::new(prompt, suffix.read::<String>()?);
        job.inputs.push(Input::Infill(infill::render(&infill, &suffix, context)?));
        None
    } else if prompt.is_empty() {
        request.refuse("prompt", "is required; send messages to /api/chat")
    } else {
        Some(read_message(prompt, request, context, job))
    }
}

fn read_message(prompt: String, request: &mut Object, context: &RequestContext, job: &mut Job) -> History {
    let mut history = request.take("context").and_then(read_history).unwrap_or_default();
    history.texts.push(prompt);
    if context.served.model.tokenizer().is_ok_and(Tokenizer::has_chat_template) {
        history.system = request.take_as("system").or(history.system);
        let mut dialogue = super::new_dialogue(request);
        dialogue.turns = history.turns();
        if let Some(question) = dialogue.turns.last_mut() {
            let text = std::mem::replace(&mut question.content, images::take_list(request, &context.target.model));
            question.add(text);
        }
        dialogue.finish(request, context, "prompt", job);
    } else {
        // As in Ollama, a base model continues the text.
        job.inputs.push(Input::Text(history.texts.concat()));
    }
    history
}

fn read_history(field: Field) -> Option<History> {
    History::decode(&field.value).or_else(|| {
        field.refuse("is not one that this server has sent, or has too many turns; leave it out, or use /api/chat")
    })
}
