//! Parses requests for OpenAI's `/v1/chat/completions`.

mod reply;

use super::{
    Reply, RequestContext, constraints, content,
    dialogue::{Dialogue, Turn},
    fields::{Field, Object},
    openai::{self, StreamOptions},
    settings::{self, ZeroTokens},
    tools::custom_arguments,
};
use crate::{generation::Job, limits};
use lowbeam::{GenerateOptions, Model};
use reply::ChatReply;
use serde_json::{Value, json};

pub fn parse(mut request: Object, context: &RequestContext) -> (Job, Box<dyn Reply>) {
    let mut job = settings::read(&mut request, ZeroTokens::Refused);
    job.answers_per_input = request.take_count("n", 1..=limits::ANSWERS).unwrap_or(1);
    let top_logprobs = request.take_count("top_logprobs", 0..=limits::TOP_LOGPROBS).unwrap_or(0);
    let wants_logprobs = request.take_flag("logprobs") || top_logprobs > 0;
    job.set_option(wants_logprobs.then_some(top_logprobs), GenerateOptions::logprobs);

    read_conversation(&mut request, context, &mut job);
    let format = request.take("response_format");
    constraints::apply(&mut request, format, &mut job);
    request.accept_only("modalities", ["text"], "this model writes only text; leave it out");
    request.accept_only("functions", json!([]), "the answer would have no `function_call`; give them as `tools`");
    openai::accept_defaults(&mut request);
    let stream_options = StreamOptions::read(&mut request);
    (job, Box::new(ChatReply { wants_logprobs, stream_options }))
}

/// Reads all that goes into the prompt, and makes it the job's input.
pub(super) fn read_conversation(request: &mut Object, context: &RequestContext, job: &mut Job) {
    let mut dialogue = Dialogue { parallel_tool_calls: request.take_as("parallel_tool_calls"), ..Dialogue::default() };
    // OpenRouter's clients have the effort where Responses has it.
    let effort = request.take_as("reasoning_effort").or_else(|| request.take_object("reasoning").take_as("effort"));
    dialogue.set_openai_effort(effort);
    dialogue.tools.add_openai(request.take_list("tools", limits::TOOLS));
    if let Some(choice) = request.take("tool_choice") {
        dialogue.tools.read_openai_choice(choice);
    }
    let messages = request.require_non_empty_list("messages", limits::MESSAGES);
    for mut message in messages.into_iter().filter_map(Field::into_object) {
        // This is Mistral's and DeepSeek's way to have the last message continued.
        dialogue.continue_final_message = message.take_flag("prefix");
        if let Some(turn) = read_turn(message, &context.target.model) {
            dialogue.turns.push(turn);
        }
    }

    // vLLM's way is `add_generation_prompt: false`, which makes sense only after the assistant's message.
    request.accept_if("add_generation_prompt", true);
    if dialogue.turns.last().is_some_and(|last| last.role == "assistant") {
        dialogue.continue_final_message |= request.take_as("add_generation_prompt") == Some(false);
    }
    request.accept_only("add_generation_prompt", true, "can be false only after a message of the assistant's");
    dialogue.finish(request, context, "messages", job);
}

fn read_turn(mut message: Object, model: &Model) -> Option<Turn> {
    let role = message.require("role")?.one_of(&["system", "developer", "user", "assistant", "tool", "function"])?;
    let mut turn = match role {
        "tool" | "function" => {
            let tool_call_id = message.take_as("tool_call_id");
            Turn { tool_call_id, ..Turn::new("tool", content::tool_result(message.take("content"), model)) }
        }
        "assistant" => {
            let said = message.take_first(&["content", "refusal"]).map(|field| content::read(field, model));
            Turn::new(role, said.unwrap_or_default())
        }
        _ => Turn::new(role, content::read(message.require("content")?, model)),
    };
    turn.name = message.take_as("name");
    if role == "assistant" {
        if let Some(reasoning) = message.take_first(&["reasoning_content", "reasoning"]) {
            turn.reasoning = content::text(reasoning, model);
        }
        let mut calls = message.take_list("tool_calls", limits::MESSAGES);
        calls.extend(message.take("function_call"));
        for call in calls.into_iter().filter_map(Field::into_object) {
            add_tool_call(call, &mut turn);
        }
        message.accept(&["annotations", "parsed"]);
    }
    Some(turn)
}

fn add_tool_call(mut call: Object, turn: &mut Turn) -> Option<()> {
    let id = call.take_as("id");
    let is_custom = call.take_as::<String>("type").as_deref() == Some("custom");
    call.accept(&["index"]);
    let mut tool = call.nested_or_self(if is_custom { "custom" } else { "function" })?;
    tool.accept(&["parsed_arguments"]);
    let arguments = if is_custom {
        custom_arguments(tool.require_string("input")?)
    } else {
        tool.take("arguments").map_or(Value::Null, |arguments| arguments.value)
    };
    turn.add_tool_call(id, tool.require_string("name")?, arguments);
    Some(())
}
