//! `/v1/chat/completions`.

mod reply;

use super::{
    Context, Reply, constraints, content,
    dialogue::{Dialogue, Turn},
    fields::{Field, Object},
    openai, settings,
    tools::custom_arguments,
};
use crate::{job::Job, limits};
use lowbeam::GenerateOptions;
use serde_json::{Value, json};

pub fn parse(mut request: Object, context: &Context) -> (Job, Box<dyn Reply>) {
    let mut job = settings::read(&mut request, 1);
    job.n = request.count("n", 1..=limits::ANSWERS).unwrap_or(1);
    let top = request.count("top_logprobs", 0..=limits::TOP_LOGPROBS).unwrap_or(0);
    let logprobs = request.flag("logprobs") || top > 0;
    job.set(logprobs.then_some(top), GenerateOptions::logprobs);

    conversation(&mut request, context, &mut job);
    let format = request.take("response_format");
    constraints::apply(&mut request, format, &mut job);
    request.only("modalities", ["text"], "this model writes only text; leave it out");
    request.only("functions", json!([]), "the answer would have no `function_call`; give them as `tools`");
    openai::skip_defaults(&mut request);
    (job, Box::new(reply::Chat { logprobs, usage: openai::stream_usage(&mut request) }))
}

/// Reads all that goes into the prompt.
pub(super) fn conversation(request: &mut Object, context: &Context, job: &mut Job) {
    let mut dialogue = Dialogue { parallel: request.get("parallel_tool_calls"), ..Dialogue::default() };
    // OpenRouter's clients have the effort where Responses has it.
    dialogue.set_effort(request.get("reasoning_effort").or_else(|| request.object("reasoning").get("effort")));
    dialogue.tools.add_openai(request.list("tools", limits::TOOLS), None);
    request.take("tool_choice").and_then(|choice| dialogue.tools.choose_openai(choice));
    let messages = request.need("messages").map_or_else(Vec::new, |list| list.filled_list(limits::MESSAGES));
    for mut message in messages.into_iter().filter_map(Field::object) {
        // Mistral's and DeepSeek's way to ask for a prefill.
        dialogue.prefill = message.flag("prefix");
        dialogue.turns.extend(turn(message));
    }
    let ends_with_assistant = dialogue.turns.last().is_some_and(|last| last.role == "assistant");
    request.skip_if("add_generation_prompt", true);
    if ends_with_assistant {
        dialogue.prefill |= request.get("add_generation_prompt") == Some(false);
    }
    request.only("add_generation_prompt", true, "can be false only after a message of the assistant's");
    dialogue.finish(request, context, "messages", job);
}

fn turn(mut message: Object) -> Option<Turn> {
    let role = message.need("role")?.one_of(&["system", "developer", "user", "assistant", "tool", "function"])?;
    let mut turn = match role {
        "tool" | "function" => {
            Turn { call_id: message.get("tool_call_id"), ..Turn::new("tool", content::result(message.take("content"))) }
        }
        "assistant" => {
            Turn::new(role, message.take_any(&["content", "refusal"]).map(content::text).unwrap_or_default())
        }
        _ => Turn::new(role, content::text(message.need("content")?)),
    };
    turn.name = message.get("name");
    if role == "assistant" {
        let reasoning = message.take_any(&["reasoning_content", "reasoning"]);
        turn.reasoning = reasoning.map(content::text).unwrap_or_default();
        let mut calls = message.list("tool_calls", limits::MESSAGES);
        calls.extend(message.take("function_call"));
        for call in calls.into_iter().filter_map(Field::object) {
            add_call(call, &mut turn);
        }
        message.skip(&["annotations", "parsed"]);
    }
    Some(turn)
}

fn add_call(mut call: Object, turn: &mut Turn) -> Option<()> {
    let id = call.get("id");
    let is_custom = call.get::<String>("type").is_some_and(|kind| kind == "custom");
    call.skip(&["index"]);
    let mut tool = call.unwrap(if is_custom { "custom" } else { "function" })?;
    tool.skip(&["parsed_arguments"]);
    let arguments = match is_custom {
        true => custom_arguments(tool.string("input")?),
        false => tool.take("arguments").map_or(Value::Null, |arguments| arguments.value),
    };
    turn.call(id, tool.string("name")?, arguments);
    Some(())
}
