//! The sampling parameters, which mean the same on every route, and the server's defaults for them.

use super::fields::{Field, Object};
use crate::{generation::Job, limits, served::Defaults};
use lowbeam::GenerateOptions;
use serde_json::Value;

// The names that the protocols and llama-server have for one setting. Every route takes them all.
const MAX_TOKENS_NAMES: &[&str] = &["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"];
const STOP_NAMES: &[&str] = &["stop", "stop_sequences"];
const REPETITION_PENALTY_NAMES: &[&str] = &["repetition_penalty", "repeat_penalty"];

type FloatSetter = fn(GenerateOptions, f32) -> GenerateOptions;

/// Each setting that is a real number, with its names.
const FLOAT_SETTINGS: [(&[&str], FloatSetter); 6] = [
    (&["temperature"], GenerateOptions::temperature),
    (&["top_p"], GenerateOptions::top_p),
    (&["min_p"], GenerateOptions::min_p),
    (REPETITION_PENALTY_NAMES, GenerateOptions::repetition_penalty),
    (&["presence_penalty"], GenerateOptions::presence_penalty),
    (&["frequency_penalty"], GenerateOptions::frequency_penalty),
];

/// The logit bias that bans a token.
const BANNING_BIAS: f64 = -100.0;

/// Whether a request may set its limit of new tokens to 0.
#[derive(Clone, Copy)]
pub enum ZeroTokens {
    Refused,
    Allowed,
}

/// Gives the request each of the server's defaults that it has under none of that setting's names.
pub fn apply_defaults(request: &mut Object, defaults: &Defaults) {
    for (name, value) in &defaults.parameters {
        let synonyms = [MAX_TOKENS_NAMES, STOP_NAMES, REPETITION_PENALTY_NAMES]
            .into_iter()
            .find(|names| names.contains(&name.as_str()))
            .unwrap_or_default();
        if !has_any(request, synonyms) {
            request.set_default(name, value.clone());
        }
    }
}

pub fn has_max_tokens(request: &Object) -> bool {
    has_any(request, MAX_TOKENS_NAMES)
}

fn has_any(request: &Object, names: &[&str]) -> bool {
    names.iter().any(|name| request.peek(name).is_some())
}

/// Makes a job for one answer with the request's settings, and with no inputs yet.
pub fn read(request: &mut Object, zero_tokens: ZeroTokens) -> Job {
    let stream = request.take_flag("stream");
    let mut job = Job { stream, answers_per_input: 1, ..Job::default() };
    job.options = job.options.ignore_eos(request.take_flag("ignore_eos"));
    for (names, setter) in FLOAT_SETTINGS {
        let value = request.take_first(names).and_then(|field| read_float(&field, setter));
        job.set_option(value, setter);
    }
    job.set_option(request.take("top_k").and_then(read_top_k), GenerateOptions::top_k);
    job.set_option(read_max_tokens(request, zero_tokens), GenerateOptions::max_tokens);
    job.seed = request.take("seed").and_then(read_seed);
    job.stop_strings = request.take_first(STOP_NAMES).map_or_else(Vec::new, read_stop_strings);
    for (token, bias) in request.take("logit_bias").and_then(read_logit_biases).unwrap_or_default() {
        job.options = job.options.logit_bias(token, bias);
    }
    job
}

/// In vLLM and llama-server, -1 turns top-k off, lifts the limit of tokens, and asks for a random seed.
fn is_turned_off(field: &Field) -> bool {
    field.as_integer() == Some(-1)
}

/// Refuses `field` if `options`, which have only its setting, are out of range. The library knows the ranges, and
/// asking it of each field alone tells which field is at fault.
fn check_range(options: GenerateOptions, field: &Field) -> Option<()> {
    match options.check() {
        Ok(()) => Some(()),
        Err(error) => field.refuse(error),
    }
}

fn read_float(field: &Field, setter: FloatSetter) -> Option<f32> {
    let value = field.read()?;
    check_range(setter(GenerateOptions::new(), value), field)?;
    Some(value)
}

/// For the library, a top-k of 0 is none.
fn read_top_k(field: Field) -> Option<usize> {
    if is_turned_off(&field) { Some(0) } else { field.count_in(0..=usize::MAX) }
}

/// If the request has the limit under several names, the lowest counts.
fn read_max_tokens(request: &mut Object, zero_tokens: ZeroTokens) -> Option<usize> {
    let lowest_allowed = match zero_tokens {
        ZeroTokens::Allowed => 0,
        ZeroTokens::Refused => 1,
    };
    let fields = MAX_TOKENS_NAMES.iter().filter_map(|name| request.take(name)).filter(|field| !is_turned_off(field));
    fields.filter_map(|field| field.count_in(lowest_allowed..=usize::MAX)).min()
}

/// A seed may be signed or unsigned.
fn read_seed(field: Field) -> Option<u64> {
    if is_turned_off(&field) {
        return None;
    }
    match field.as_integer() {
        Some(seed) if (i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(&seed) => Some(seed as u64),
        _ => field.refuse("must be a whole number of at most 64 bits"),
    }
}

/// The field is one string or a list. An empty string stops nothing.
fn read_stop_strings(field: Field) -> Vec<String> {
    let fields = if field.value.is_string() { vec![field] } else { field.into_list(limits::STOP_STRINGS) };
    let read_one = |field: Field| {
        let stop = field.read::<String>().filter(|stop| !stop.is_empty())?;
        check_range(GenerateOptions::new().stop(&stop), &field)?;
        Some(stop)
    };
    fields.into_iter().filter_map(read_one).collect()
}

/// The field is a map from token ids, or llama-server's list of pairs, in which `false` bans a token.
fn read_logit_biases(field: Field) -> Option<Vec<(u32, f32)>> {
    let pairs: Vec<(Value, Value)> = match &field.value {
        Value::Object(map) => map.iter().map(|(token, bias)| (token.as_str().into(), bias.clone())).collect(),
        _ => field.read()?,
    };
    if pairs.len() > limits::LOGIT_BIASES {
        return field.refuse(format!("has {} tokens, and the limit is {}", pairs.len(), limits::LOGIT_BIASES));
    }
    let mut biases = Vec::new();
    for (token, bias) in pairs {
        let parsed_id = match token.as_str() {
            Some(digits) => digits.parse(),
            None => token.to_string().parse(),
        };
        let Ok(id) = parsed_id else { return field.refuse(format!("{token} is not a token id")) };
        let bias = if bias == false { Some(BANNING_BIAS) } else { bias.as_f64() };
        let Some(bias) = bias else { return field.refuse("a bias must be a number") };
        check_range(GenerateOptions::new().logit_bias(id, bias as f32), &field)?;
        biases.push((id, bias as f32));
    }
    Some(biases)
}
