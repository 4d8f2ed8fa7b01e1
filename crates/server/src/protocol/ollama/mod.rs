//! Ollama's `/api/chat` and `/api/generate`. This file reads the fields that both have.
//!
//! A request with nothing to answer never gets here: see `residence`. The routes that describe models are in `models`.

mod chat;
mod generate;
mod history;
mod models;
mod reply;
mod residence;

pub use chat::parse as parse_chat;
pub use generate::parse as parse_generate;
pub(super) use history::History;
pub use models::{Described, ps, show, tags, version};
pub use residence::{empty_reply, has_nothing_to_answer, take_keep_alive};

use super::{
    constraints,
    dialogue::Dialogue,
    fields::{Field, Object},
    settings::{self, ZeroTokens},
};
use crate::{generation::Job, limits};
use lowbeam::GenerateOptions;
use reply::{OllamaReply, Route};
use serde_json::{Value, json};

/// The keys of `options` that are honoured, each with its name on the other routes.
const OPTIONS: [(&str, &str); 9] = [
    ("temperature", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repeat_penalty", "repetition_penalty"),
    ("presence_penalty", "presence_penalty"),
    ("frequency_penalty", "frequency_penalty"),
    ("seed", "seed"),
    ("stop", "stop"),
];

/// Completes a request whose route has read its own fields into `read_input`'s job. That returns what the reply needs.
fn parse(mut request: Object, read_input: impl FnOnce(&mut Object, &mut Job) -> Route) -> (Job, OllamaReply) {
    lift_options(&mut request);
    request.set_default("stream", true.into());
    let mut job = settings::read(&mut request, ZeroTokens::Allowed);
    let top_logprobs = request.take_count("top_logprobs", 0..=limits::TOP_LOGPROBS).unwrap_or(0);
    let wants_logprobs = request.take_flag("logprobs");
    job.set_option(wants_logprobs.then_some(top_logprobs), GenerateOptions::logprobs);

    let route = read_input(&mut request, &mut job);
    let format = request.take("format").and_then(to_response_format);
    constraints::apply(&mut request, format, &mut job);
    // A prompt that does not fit is refused, and a full context ends the answer.
    request.accept_if("truncate", false);
    request.accept_if("shift", false);
    (job, OllamaReply::new(route, wants_logprobs))
}

/// Moves the sampling settings to the top level, where they replace the server's defaults.
fn lift_options(request: &mut Object) {
    let mut options = request.take_object("options");
    for (key, name) in OPTIONS {
        if let Some(field) = options.take(key) {
            request.set(name, field.value);
        }
    }
    if let Some(field) = options.take("num_predict") {
        // In Ollama -1 is no limit, and -2 fills the context, which is the same here.
        if field.as_integer().is_some_and(|count| count < 0) {
            request.set("max_tokens", (-1).into());
        } else if let Some(count) = field.count_in(0..=usize::MAX) {
            request.set("max_tokens", count.into());
        }
    }
    options.accept_if("repeat_last_n", -1);
    options.accept_if("mirostat", 0);
}

/// Respells `format` as OpenAI's `response_format`.
fn to_response_format(mut field: Field) -> Option<Field> {
    field.value = match field.value.take() {
        Value::String(name) if name.is_empty() => return None,
        Value::String(name) if name == "json" => json!({ "type": "json_object" }),
        schema @ Value::Object(_) => json!({ "type": "json_schema", "schema": schema }),
        _ => return field.refuse("must be `json`, or a JSON schema as an object"),
    };
    Some(field)
}

/// Starts a conversation with the request's `think`, which is a flag or an effort.
fn new_dialogue(request: &mut Object) -> Dialogue {
    let mut dialogue = Dialogue::default();
    match request.take("think") {
        Some(field) if field.value.is_string() => dialogue.set_openai_effort(field.read()),
        Some(field) => dialogue.enable_thinking = field.read(),
        None => {}
    }
    dialogue
}
