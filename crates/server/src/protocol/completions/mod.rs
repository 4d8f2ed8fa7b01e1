//! Parses requests for OpenAI's `/v1/completions`.

mod reply;

use super::{
    Reply, RequestContext, constraints,
    fields::{Field, Object},
    infill,
    openai::{self, StreamOptions},
    settings::{self, ZeroTokens},
};
use crate::{
    generation::{Input, Job},
    limits,
};
use lowbeam::{GenerateOptions, Infill};
use reply::{CompletionReply, Cursor};
use serde_json::Value;

/// OpenAI's default on this route.
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn parse(mut request: Object, context: &RequestContext) -> (Job, Box<dyn Reply>) {
    if !settings::has_max_tokens(&request) {
        request.set_default("max_tokens", DEFAULT_MAX_TOKENS.into());
    }
    let echo = request.take_flag("echo");
    // With no new tokens, an echo scores its prompt.
    let zero_tokens = if echo { ZeroTokens::Allowed } else { ZeroTokens::Refused };
    let mut job = settings::read(&mut request, zero_tokens);
    job.inputs = request.require("prompt").map_or_else(Vec::new, read_prompts);
    job.input_param = "prompt";
    if let Some(suffix) = request.take("suffix") {
        add_suffix(&suffix, echo, context, &mut job.inputs);
    }
    let max_answers_per_input = limits::ANSWERS / job.inputs.len().max(1);
    job.answers_per_input = request.take_count("n", 1..=max_answers_per_input).unwrap_or(1);
    let top_logprobs = request.take_count("logprobs", 0..=limits::TOP_LOGPROBS);
    job.set_option(top_logprobs, GenerateOptions::logprobs);
    if echo {
        job.set_option(top_logprobs, GenerateOptions::prompt_logprobs);
    }

    let format = request.take("response_format");
    constraints::apply(&mut request, format, &mut job);
    openai::accept_defaults(&mut request);
    request.accept_if("best_of", 1);
    let no_ranking = "answers are not ranked here; ask for `n` with `logprobs`, and choose among them";
    request.accept_only("best_of", job.answers_per_input, no_ranking);
    let reply = CompletionReply {
        wants_logprobs: top_logprobs.is_some(),
        wants_token_ids: request.take_flag("return_token_ids"),
        stream_options: StreamOptions::read(&mut request),
        echoed_prompts: echo.then(|| job.inputs.clone()),
        answers_per_prompt: job.answers_per_input,
        cursors: vec![Cursor::default(); job.answer_count()],
    };
    (job, Box::new(reply))
}

/// Makes each prompt the text before a gap, and `suffix` the text after it.
fn add_suffix(suffix: &Field, echo: bool, context: &RequestContext, inputs: &mut [Input]) -> Option<()> {
    // Clients that fill no gaps send an empty one.
    let text = suffix.read::<String>().filter(|text| !text.is_empty())?;
    if echo {
        return suffix.refuse("cannot go with `echo`; leave one of them out");
    }
    // Each prompt gets its own copy of the suffix's tokens.
    if text.len() * inputs.len() > limits::JSON_BYTES {
        return suffix.refuse(format!("would add over {} MiB to the prompts; send fewer", limits::JSON_BYTES >> 20));
    }
    for input in inputs {
        let Input::Text(prefix) = input else { return suffix.refuse("needs the prompt as text, not as token ids") };
        *input = Input::Infill(infill::render(&Infill::new(prefix.as_str(), &text), suffix, context)?);
    }
    Some(())
}

/// The field is a text, a list of token ids, or a list of either.
pub(super) fn read_prompts(field: Field) -> Vec<Input> {
    let is_one_prompt = field.value.is_string() || field.value[0].is_number();
    let prompts = if is_one_prompt { vec![field] } else { field.into_non_empty_list(limits::ANSWERS) };
    let read_one = |field: Field| match field.value {
        Value::String(text) => Some(Input::Text(text)),
        _ => field.read().map(Input::Ids),
    };
    prompts.into_iter().filter_map(read_one).collect()
}
