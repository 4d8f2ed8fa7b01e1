//! `/v1/responses`.

mod items;
mod reply;
pub mod stored;

use super::{
    Context, Reply, constraints, content,
    dialogue::{Dialogue, Turn},
    fields::{Field, Object},
    openai, settings,
};
use crate::{job::Job, limits, relay};
use lowbeam::GenerateOptions;
use serde_json::{Value, json};

const LOGPROBS: &str = "message.output_text.logprobs";
/// It asks for reasoning that can be sent back, which ours always can.
const REASONING: &str = "reasoning.encrypted_content";

pub fn parse(mut request: Object, context: &Context) -> (Job, Box<dyn Reply>) {
    let echo = echo(&request);
    let route = relay::route(request.fields());
    let keeper = stored::resume(&mut request, context);
    let mut job = Job { route, ..settings::read(&mut request, 1) };

    let top = request.count("top_logprobs", 0..=limits::TOP_LOGPROBS).unwrap_or(0);
    let mut logprobs = top > 0;
    for include in request.list("include", limits::MESSAGES) {
        logprobs |= include.value == LOGPROBS;
        if include.value != LOGPROBS && include.value != REASONING {
            include.ignore();
        }
    }
    job.set(logprobs.then_some(top), GenerateOptions::logprobs);

    dialogue(&mut request).finish(&mut request, context, "input", &mut job);
    let format = request.object("text").take("format");
    constraints::apply(&mut request, format, &mut job);
    request.only("conversation", Value::Null, "this server has no conversations; use `previous_response_id`");
    request.only("prompt", Value::Null, "this server has no stored prompts; give their text as `instructions`");
    request.skip(&["metadata"]);
    request.skip_if("background", false);
    request.skip_if("truncation", "disabled");
    openai::skip_defaults(&mut request);
    openai::stream_usage(&mut request);
    (job, Box::new(reply::Responses::new(echo, logprobs, keeper)))
}

/// The settings that a response repeats.
fn echo(request: &Object) -> Value {
    let mut echo = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
        "previous_response_id": null, "reasoning": null, "store": true, "temperature": null,
        "text": { "format": { "type": "text" } }, "tool_choice": "auto", "tools": [], "top_p": null,
    });
    for (name, value) in echo.as_object_mut().into_iter().flatten() {
        request.peek(name).into_iter().for_each(|given| value.clone_from(given));
    }
    echo["truncation"] = "disabled".into();
    echo
}

fn dialogue(request: &mut Object) -> Dialogue {
    let mut dialogue = Dialogue { parallel: request.get("parallel_tool_calls"), ..Dialogue::default() };
    dialogue.set_effort(request.object("reasoning").get("effort"));
    dialogue.tools.add_openai(request.list("tools", limits::TOOLS), None);
    dialogue.turns.extend(request.take("instructions").map(|text| Turn::new("system", content::text(text))));
    let items = request.need("input").map_or_else(Vec::new, |input| input.filled_list(limits::MESSAGES));
    for item in items.into_iter().filter_map(Field::object) {
        items::add(item, &mut dialogue);
    }
    request.take("tool_choice").and_then(|choice| dialogue.tools.choose_openai(choice));
    dialogue
}
