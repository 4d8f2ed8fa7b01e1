//! The parameters that mean the same on every route, and the server's defaults for them.

use super::fields::{Field, Object};
use crate::{job::Job, limits};
use lowbeam::GenerateOptions;
use serde_json::{Map, Value};

type Setter = fn(GenerateOptions, f32) -> GenerateOptions;

/// The names that the protocols and llama-server have for one setting. Every route takes them all.
const MAX_TOKENS: &[&str] = &["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"];
const STOP: &[&str] = &["stop", "stop_sequences"];
const REPETITION_PENALTY: &[&str] = &["repetition_penalty", "repeat_penalty"];

const NUMBERS: [(&[&str], Setter); 6] = [
    (&["temperature"], GenerateOptions::temperature),
    (&["top_p"], GenerateOptions::top_p),
    (&["min_p"], GenerateOptions::min_p),
    (REPETITION_PENALTY, GenerateOptions::repetition_penalty),
    (&["presence_penalty"], GenerateOptions::presence_penalty),
    (&["frequency_penalty"], GenerateOptions::frequency_penalty),
];

/// What a request gets for the things that it leaves out.
#[derive(Clone, Default)]
pub struct Defaults {
    /// As the fields of a request.
    pub parameters: Map<String, Value>,
    /// For the conversations that do not begin with their own.
    pub system: Option<String>,
}

impl Defaults {
    pub(super) fn fill(&self, request: &mut Object) {
        for (name, value) in &self.parameters {
            let synonyms = [MAX_TOKENS, STOP, REPETITION_PENALTY].into_iter().find(|names| names.contains(&&**name));
            if !synonyms.unwrap_or_default().iter().any(|name| request.peek(name).is_some()) {
                request.fill(name, value.clone());
            }
        }
    }
}

pub fn has_max_tokens(request: &Object) -> bool {
    MAX_TOKENS.iter().any(|name| request.peek(name).is_some())
}

/// A job for one answer, with no inputs yet. `least_tokens` is the lowest limit of tokens that the route takes.
pub fn read(request: &mut Object, least_tokens: usize) -> Job {
    let mut job = Job { model: request.get("model"), n: 1, stream: request.flag("stream"), ..Job::default() };
    job.set(Some(request.flag("ignore_eos")), GenerateOptions::ignore_eos);
    for (names, set) in NUMBERS {
        let Some(field) = request.take_any(names) else { continue };
        job.set(field.read().filter(|&number| is_valid(set(GenerateOptions::new(), number), &field)), set);
    }
    // In vLLM and llama-server, -1 turns top-k off, lifts the limit of tokens, and asks for a random seed.
    let top_k = request.take("top_k");
    let top_k = top_k.and_then(|field| if field.integer() == Some(-1) { Some(0) } else { field.count(0..=usize::MAX) });
    job.set(top_k, GenerateOptions::top_k);
    let limits = MAX_TOKENS.iter().filter_map(|name| request.take(name)).filter(|field| field.integer() != Some(-1));
    job.set(limits.filter_map(|field| field.count(least_tokens..=usize::MAX)).min(), GenerateOptions::max_tokens);
    job.seed = request.take("seed").filter(|field| field.integer() != Some(-1)).and_then(seed);

    job.stops = request.take_any(STOP).map_or_else(Vec::new, stops);
    for bias in request.take("logit_bias").and_then(biases).unwrap_or_default() {
        job.set(Some(bias), |options, (token, bias)| options.logit_bias(token, bias));
    }
    job
}

/// The library knows the ranges. Asking it of each field alone tells which field is at fault.
fn is_valid(options: GenerateOptions, field: &Field) -> bool {
    options.check().map_err(|error| field.refuse::<()>(error)).is_ok()
}

fn seed(field: Field) -> Option<u64> {
    let seed = field.integer().filter(|seed| (i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(seed));
    seed.map(|seed| seed as u64).or_else(|| field.refuse("must be a whole number of at most 64 bits"))
}

/// An empty one stops nothing.
fn stops(field: Field) -> Vec<String> {
    let fields = if field.value.is_string() { vec![field] } else { field.list(limits::STOPS) };
    let read = |field: Field| {
        let stop = field.read::<String>().filter(|stop| !stop.is_empty())?;
        is_valid(GenerateOptions::new().stop(&stop), &field).then_some(stop)
    };
    fields.into_iter().filter_map(read).collect()
}

/// A map from token ids, or llama-server's list of pairs, in which `false` bans a token.
fn biases(field: Field) -> Option<Vec<(u32, f32)>> {
    let pairs: Vec<(Value, Value)> = match &field.value {
        Value::Object(map) => map.iter().map(|(token, bias)| (token.as_str().into(), bias.clone())).collect(),
        _ => field.read()?,
    };
    if pairs.len() > limits::BIASES {
        return field.refuse(format!("has {} tokens, and the limit is {}", pairs.len(), limits::BIASES));
    }
    let read = |(token, bias): (Value, Value)| {
        let id = token.as_str().map_or_else(|| token.to_string().parse(), str::parse).ok();
        let id = id.or_else(|| field.refuse(format!("{token} is not a token id")))?;
        let bias = if bias == false { Some(-100.0) } else { bias.as_f64() };
        let bias = bias.or_else(|| field.refuse("a bias must be a number"))? as f32;
        is_valid(GenerateOptions::new().logit_bias(id, bias), &field).then_some((id, bias))
    };
    pairs.into_iter().map(read).collect()
}
