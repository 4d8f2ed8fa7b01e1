//! `/v1/completions`.

mod reply;

use super::{
    Context, Reply, constraints,
    fields::{Field, Object},
    openai, settings,
};
use crate::{
    job::{Input, Job},
    limits,
};
use lowbeam::GenerateOptions;
use serde_json::Value;

const DEFAULT_MAX_TOKENS: usize = 16;

pub fn parse(mut request: Object, _: &Context) -> (Job, Box<dyn Reply>) {
    if !settings::has_max_tokens(&request) {
        request.fill("max_tokens", DEFAULT_MAX_TOKENS.into());
    }
    // With no new tokens, an echo scores its prompt.
    let echo = request.flag("echo");
    let mut job = settings::read(&mut request, if echo { 0 } else { 1 });
    job.inputs = request.need("prompt").map_or_else(Vec::new, prompts);
    job.param = "prompt";
    job.n = request.count("n", 1..=limits::ANSWERS / job.inputs.len().max(1)).unwrap_or(1);
    let logprobs = request.count("logprobs", 0..=limits::TOP_LOGPROBS);
    job.set(logprobs, GenerateOptions::logprobs);
    job.set(logprobs.filter(|_| echo), GenerateOptions::prompt_logprobs);

    let format = request.take("response_format");
    constraints::apply(&mut request, format, &mut job);
    openai::skip_defaults(&mut request);
    request.skip_if("best_of", 1);
    request.only("best_of", job.n, "answers are not ranked here; ask for `n` with `logprobs`, and choose among them");
    request.only("suffix", "", "filling in the middle is not supported; leave it out");
    let reply = reply::Completions {
        logprobs: logprobs.is_some(),
        ids: request.flag("return_token_ids"),
        usage: openai::stream_usage(&mut request),
        echoes: if echo { job.inputs.clone() } else { Vec::new() },
        cursors: vec![reply::Cursor::default(); job.n * job.inputs.len()],
    };
    (job, Box::new(reply))
}

/// A text, token ids, or a list of either.
fn prompts(field: Field) -> Vec<Input> {
    let is_one = field.value.is_string() || field.value[0].is_number();
    let read = |field: Field| match field.value {
        Value::String(text) => Some(Input::Text(text)),
        _ => field.read().map(Input::Ids),
    };
    let prompts = if is_one { vec![field] } else { field.filled_list(limits::ANSWERS) };
    prompts.into_iter().filter_map(read).collect()
}
