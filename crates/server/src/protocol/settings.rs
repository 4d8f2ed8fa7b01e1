//! The parameters that mean the same on every route.

use super::fields::{Field, Object};
use crate::{error::Result, job::Job, limits};
use lowbeam::GenerateOptions;
use std::collections::BTreeMap;

type Setter = fn(GenerateOptions, f32) -> GenerateOptions;

const NUMBERS: [(&str, Setter); 6] = [
    ("temperature", GenerateOptions::temperature),
    ("top_p", GenerateOptions::top_p),
    ("min_p", GenerateOptions::min_p),
    ("repetition_penalty", GenerateOptions::repetition_penalty),
    ("presence_penalty", GenerateOptions::presence_penalty),
    ("frequency_penalty", GenerateOptions::frequency_penalty),
];

/// A job for one answer, with no inputs yet. `stop` is the route's name for the stop strings.
pub fn read(request: &mut Object, stop: &str) -> Result<Job> {
    let mut options = GenerateOptions::new().ignore_eos(request.flag("ignore_eos")?);
    for (name, set) in NUMBERS {
        if let Some(field) = request.take(name) {
            options = checked(set(options, field.read()?), &field)?;
        }
    }
    // -1 turns top-k off in vLLM, and asks for a random seed there and in llama-server.
    if let Some(field) = request.take("top_k") {
        options = options.top_k(if field.value == -1 { 0 } else { field.count(0..=usize::MAX)? });
    }
    let seed = request.take("seed").filter(|field| field.value != -1);
    let seed = seed.map(|field| field.value.as_i64().map_or_else(|| field.read(), |seed| Ok(seed as u64)));
    if let Some(field) = request.take("logit_bias") {
        options = biases(options, &field)?;
    }
    Ok(Job {
        model: request.get("model")?,
        n: 1,
        options,
        seed: seed.transpose()?,
        stops: request.take(stop).map_or(Ok(Vec::new()), stops)?,
        stream: request.flag("stream")?,
        ..Job::default()
    })
}

/// Applies a setting if it was given.
pub fn set<T>(job: &mut Job, value: Option<T>, method: impl FnOnce(GenerateOptions, T) -> GenerateOptions) {
    if let Some(value) = value {
        job.options = method(std::mem::take(&mut job.options), value);
    }
}

pub fn max_tokens(request: &mut Object, name: &str) -> Result<Option<usize>> {
    request.count(name, 1..=usize::MAX)
}

/// The library knows the ranges. Asking it after each field tells which field is at fault.
fn checked(options: GenerateOptions, field: &Field) -> Result<GenerateOptions> {
    options.check().map_err(|error| field.refuse(error))?;
    Ok(options)
}

fn stops(field: Field) -> Result<Vec<String>> {
    let fields = if field.value.is_string() { vec![field] } else { field.list(limits::STOPS)? };
    let read = |field: &Field| {
        let stop: String = field.read()?;
        checked(GenerateOptions::new().stop(&stop), field).map(|_| stop)
    };
    fields.iter().map(read).collect()
}

fn biases(mut options: GenerateOptions, field: &Field) -> Result<GenerateOptions> {
    let biases: BTreeMap<String, f32> = field.read()?;
    if biases.len() > limits::BIASES {
        return Err(field.refuse(format!("has {} tokens, and the limit is {}", biases.len(), limits::BIASES)));
    }
    for (token, bias) in biases {
        let id = token.parse().map_err(|_| field.refuse(format!("{token:?} is not a token id")))?;
        options = options.logit_bias(id, bias);
    }
    checked(options, field)
}
