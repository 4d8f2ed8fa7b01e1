//! Parses requests for OpenAI's `/v1/responses`.

mod items;
mod reply;
pub mod stored;

use super::{
    Reply, RequestContext, affinity, constraints, content,
    dialogue::{Dialogue, Turn},
    fields::{Field, Object},
    openai::{self, StreamOptions},
    settings::{self, ZeroTokens},
};
use crate::{generation::Job, limits};
use lowbeam::{GenerateOptions, Model};
use reply::ResponseReply;
use serde_json::{Map, Value, json};

/// The entry of `include` that asks for log-probabilities.
const INCLUDE_LOGPROBS: &str = "message.output_text.logprobs";
/// The entry of `include` that asks for reasoning that can be sent back, which ours always can.
const INCLUDE_REASONING: &str = "reasoning.encrypted_content";

pub fn parse(mut request: Object, context: &RequestContext) -> (Job, Box<dyn Reply>) {
    let echoed_settings = echoed_settings(&request);
    let affinity_key = affinity::key(request.remaining());
    let record = stored::resume(&mut request, context);
    let mut job = Job { affinity_key, ..settings::read(&mut request, ZeroTokens::Refused) };

    let top_logprobs = request.take_count("top_logprobs", 0..=limits::TOP_LOGPROBS).unwrap_or(0);
    let mut wants_logprobs = top_logprobs > 0;
    for include in request.take_list("include", limits::MESSAGES) {
        match include.value.as_str() {
            Some(INCLUDE_LOGPROBS) => wants_logprobs = true,
            Some(INCLUDE_REASONING) => {}
            _ => include.ignore(),
        }
    }
    job.set_option(wants_logprobs.then_some(top_logprobs), GenerateOptions::logprobs);

    read_dialogue(&mut request, &context.target.model).finish(&mut request, context, "input", &mut job);
    let format = request.take_object("text").take("format");
    constraints::apply(&mut request, format, &mut job);
    request.accept_only("conversation", Value::Null, "this server has no conversations; use `previous_response_id`");
    request.accept_only("prompt", Value::Null, "this server has no stored prompts; give their text as `instructions`");
    request.accept(&["metadata"]);
    request.accept_if("background", false);
    request.accept_if("truncation", "disabled");
    openai::accept_defaults(&mut request);
    // These streams always end with the usage, so the options are only checked.
    StreamOptions::read(&mut request);
    (job, Box::new(ResponseReply::new(echoed_settings, wants_logprobs, record)))
}

/// The settings that a response repeats, each as the request gave it or else with its default.
fn echoed_settings(request: &Object) -> Value {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("previous_response_id", Value::Null),
        ("reasoning", Value::Null),
        ("store", json!(true)),
        ("temperature", Value::Null),
        ("text", json!({ "format": { "type": "text" } })),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_p", Value::Null),
    ];
    let mut echoed = Map::new();
    for (name, default) in defaults {
        echoed.insert(name.into(), request.peek(name).cloned().unwrap_or(default));
    }
    // Nothing is ever truncated, whatever the request asked for.
    echoed.insert("truncation".into(), "disabled".into());
    echoed.into()
}

fn read_dialogue(request: &mut Object, model: &Model) -> Dialogue {
    let mut dialogue = Dialogue { parallel_tool_calls: request.take_as("parallel_tool_calls"), ..Dialogue::default() };
    dialogue.set_openai_effort(request.take_object("reasoning").take_as("effort"));
    dialogue.tools.add_openai(request.take_list("tools", limits::TOOLS));
    if let Some(instructions) = request.take("instructions") {
        dialogue.turns.push(Turn::new("system", content::read(instructions, model)));
    }
    let input = request.require_non_empty_list("input", limits::MESSAGES);
    for item in input.into_iter().filter_map(Field::into_object) {
        items::add(item, model, &mut dialogue);
    }
    // The choice comes last, because items may add tools.
    if let Some(choice) = request.take("tool_choice") {
        dialogue.tools.read_openai_choice(choice);
    }
    dialogue
}
