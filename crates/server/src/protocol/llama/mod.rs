//! llama-server's own routes: parses requests for `/completion` and `/infill`, and answers `/props`.

mod reply;

use super::{
    Reply, RequestContext, completions, constraints,
    fields::{Field, Object},
    infill,
    settings::{self, ZeroTokens},
};
use crate::{
    error::Result,
    generation::{Input, Job, LineLimits},
    limits,
};
use lowbeam::{GenerateOptions, Infill};
use reply::LlamaReply;
use serde_json::{Map, Value, json};
use std::time::Duration;

/// The files of `input_extra` leave a quarter of the context for the answer, but no more than this.
const MAX_ANSWER_ROOM: usize = 1024;
/// llama-server's `infill` sampler drops the tokens whose probability is below this. Editors count on it, and set no
/// temperature, so this min-p stands in for it.
const INFILL_MIN_P: f64 = 0.2;

pub fn parse_completion(mut request: Object, context: &RequestContext) -> (Job, Box<dyn Reply>) {
    const NO_IMAGES: &str = "a raw prompt can have no images; send messages to /v1/chat/completions";
    request.accept_only("image_data", json!([]), NO_IMAGES);
    let inputs = match request.require("prompt") {
        Some(prompt) if prompt.value.get("multimodal_data").is_some() => prompt.refuse_unsupported(NO_IMAGES),
        prompt => prompt.map(completions::read_prompts),
    };
    let inputs = inputs.unwrap_or_default();
    read_job(request, context, inputs, "prompt")
}

pub fn parse_infill(mut request: Object, context: &RequestContext) -> (Job, Box<dyn Reply>) {
    let input = read_gap(&mut request, context);
    read_job(request, context, Vec::from_iter(input), "input_prefix")
}

fn read_gap(request: &mut Object, context: &RequestContext) -> Option<Input> {
    let mut prefix = request.require_string("input_prefix").unwrap_or_default();
    // Editors send the start of the cursor's line as the prompt.
    prefix += &request.take_as::<String>("prompt").unwrap_or_default();
    let files = request.take_list("input_extra", limits::INFILL_FILES);
    let suffix = request.require("input_suffix")?;

    let context_tokens = context.served.model.context();
    let answer_room = MAX_ANSWER_ROOM.min(context_tokens / 4);
    let mut gap = Infill::new(prefix, suffix.read::<String>()?).max_prompt_tokens(context_tokens - answer_room);
    for mut file in files.into_iter().filter_map(Field::into_object) {
        let name = file.take_as::<String>("filename").unwrap_or_else(|| "tmp".into());
        gap = gap.file(name, file.require_string("text").unwrap_or_default());
    }
    infill::render(&gap, &suffix, context).map(Input::Infill)
}

/// Reads all but the prompts. `input_param` is the field that those came in.
fn read_job(
    mut request: Object,
    context: &RequestContext,
    inputs: Vec<Input>,
    input_param: &'static str,
) -> (Job, Box<dyn Reply>) {
    if request.peek("samplers").and_then(Value::as_array).is_some_and(|names| names.contains(&json!("infill"))) {
        request.set_default("min_p", INFILL_MIN_P.into());
    }
    // With no new tokens, a request only fills the prefix cache.
    let mut job = Job { inputs, input_param, ..settings::read(&mut request, ZeroTokens::Allowed) };
    let max_answers_per_input = limits::ANSWERS / job.inputs.len().max(1);
    let answer_count = request.take_first(&["n_cmpl", "n"]);
    job.answers_per_input = answer_count.and_then(|count| count.count_in(1..=max_answers_per_input)).unwrap_or(1);
    let top_logprobs = request.take_count("n_probs", 0..=limits::TOP_LOGPROBS).filter(|&count| count > 0);
    job.set_option(top_logprobs, GenerateOptions::logprobs);
    job.line_limits = read_line_limits(&mut request);
    constraints::apply(&mut request, None, &mut job);

    request.accept_if("cache_prompt", true);
    request.accept_only("lora", json!([]), "adapters have no ids or scales here; give a skill's name as `model`");
    if top_logprobs.is_some() {
        request.accept_only("post_sampling_probs", false, "log-probabilities are those of the model's own logits");
    }
    let paths = request.take_list("response_fields", limits::RESPONSE_FIELDS);
    let reply = LlamaReply {
        wants_logprobs: top_logprobs.is_some(),
        wants_tokens: request.take_flag("return_tokens"),
        response_fields: paths.iter().filter_map(Field::read).collect(),
        prompts: job.inputs.clone(),
        answers_per_prompt: job.answers_per_input,
        context_tokens: context.served.model.context(),
    };
    (job, Box::new(reply))
}

fn read_line_limits(request: &mut Object) -> LineLimits {
    let min_indent = request.take_count("n_indent", 0..=usize::MAX).unwrap_or(0);
    // Zero and -1 are no limit.
    request.accept_if("t_max_predict_ms", -1);
    let milliseconds = request.take_count("t_max_predict_ms", 0..=usize::MAX).filter(|&count| count > 0);
    LineLimits::new(min_indent, milliseconds.map(|count| Duration::from_millis(count as u64)))
}

/// What clients ask of a model before they use it, above all its context.
pub fn props(_request: Object, context: &RequestContext) -> Result<Value> {
    let RequestContext { served, target, .. } = context;
    let llama_name = |name: &str| match name {
        "max_tokens" => "n_predict".to_owned(),
        "repetition_penalty" => "repeat_penalty".to_owned(),
        same => same.to_owned(),
    };
    let params: Map<String, Value> =
        served.defaults.parameters.iter().map(|(name, value)| (llama_name(name), value.clone())).collect();
    let template = target.model.tokenizer().ok().and_then(|tokenizer| tokenizer.chat_template());
    Ok(json!({
        "default_generation_settings": { "params": params, "n_ctx": target.model.context() },
        "total_slots": target.model.activity().slots,
        "model_alias": target.name,
        // Clients show this as the model's name. Where its files lie is not their business.
        "model_path": target.name,
        "modalities": { "vision": target.model.takes_images(), "audio": false },
        "chat_template": template.unwrap_or_default(),
        "build_info": concat!("lowbeam-", env!("CARGO_PKG_VERSION")),
        "is_sleeping": false,
    }))
}
