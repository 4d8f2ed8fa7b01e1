//! What Ollama's clients ask about models: `/api/tags`, `/api/show`, `/api/ps` and `/api/version`.

use crate::registry::{Abilities, ModelCard, ModelStatus, Residence};
use chrono::{DateTime, SecondsFormat, Utc};
use lowbeam::Task;
use serde_json::{Value, json};
use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

/// The version of Ollama whose routes these follow. Clients compare it with the least that they need.
const PROTOCOL_VERSION: &str = "0.12.11";
/// The protocol has no way to say that a model never expires, and its clients take so late a date for that.
const NEVER: Duration = Duration::from_secs(200 * 365 * 24 * 60 * 60);

/// A model, and what its headers say.
pub struct Described {
    pub status: ModelStatus,
    pub card: Arc<ModelCard>,
}

pub fn version() -> Value {
    json!({ "version": PROTOCOL_VERSION, "lowbeam": env!("CARGO_PKG_VERSION") })
}

/// Each model under each of its names, followed by its skills.
pub fn tags(models: &[Described]) -> Value {
    let mut entries = Vec::new();
    for model in models {
        for name in model.status.names.iter().chain(&model.status.skill_names) {
            entries.push(json!({
                "name": name,
                "model": name,
                "modified_at": modified_at(&model.card),
                "size": model.card.info.bytes,
                "digest": model.card.digest(name),
                "details": details(name, model),
            }));
        }
    }
    json!({ "models": entries })
}

/// The description of a model or a skill. It may build the model's tokenizer.
pub fn show(name: &str, model: &Described) -> Value {
    let Described { status, card } = model;
    let info = &card.info;
    let family = &info.family;
    // Clients fill the context that they are told of, so this is the one that is served.
    let context = status.context().or(status.entry.as_ref().and_then(|entry| entry.context)).unwrap_or(info.context);
    json!({
        "modified_at": modified_at(card),
        "template": template(card.abilities()),
        "parameters": format!("num_ctx {context}"),
        "details": details(name, model),
        "capabilities": capabilities(status, card.abilities()),
        "model_info": {
            "general.architecture": family,
            "general.basename": name,
            "general.parameter_count": info.parameters,
            format!("{family}.block_count"): info.layers,
            format!("{family}.context_length"): context,
            format!("{family}.embedding_length"): info.dimensions.unwrap_or(info.hidden),
            format!("{family}.vocab_size"): info.vocabulary,
        },
    })
}

/// The loaded models. Those on their way are under `loading`, which Ollama does not have.
pub fn ps(models: &[Described]) -> Value {
    let mut loaded = Vec::new();
    let mut loading = Vec::new();
    for model in models {
        let status = &model.status;
        if let Some(residence) = &status.residence {
            loaded.push(process(model, residence));
        } else if status.is_loading {
            loading.push(json!({ "name": status.name(), "waiting": status.waiting }));
        }
    }
    json!({ "models": loaded, "loading": loading })
}

fn process(model: &Described, residence: &Residence) -> Value {
    let name = model.status.name();
    let devices = &residence.memory.devices;
    let gpus = devices.iter().filter(|device| !device.is_cpu);
    let now = SystemTime::now();
    let time_left = residence.expires.map(|expires| expires.duration_since(now).unwrap_or_default());
    json!({
        "name": name,
        "model": name,
        "size": devices.iter().map(|device| device.total_bytes()).sum::<usize>(),
        "size_vram": gpus.map(|device| device.total_bytes()).sum::<usize>(),
        "digest": model.card.digest(name),
        "details": details(name, model),
        "expires_at": timestamp(residence.expires.unwrap_or(now + NEVER)),
        "context_length": residence.memory.context,
        // Ollama does not have the rest.
        "expires_in_seconds": time_left.map(|time| time.as_secs()),
        "devices": devices.iter().map(|device| device.device.as_str()).collect::<Vec<_>>(),
        "running": residence.activity.running,
        "waiting": residence.activity.waiting + model.status.waiting,
    })
}

fn details(name: &str, model: &Described) -> Value {
    let info = &model.card.info;
    let is_skill = model.status.skill_names.iter().any(|skill| skill == name);
    json!({
        "parent_model": if is_skill { model.status.name() } else { "" },
        "format": info.format,
        "family": info.family,
        "families": [info.family],
        "parameter_size": parameter_size(info.parameters),
        "quantization_level": info.codecs.first().map(|share| share.codec.to_uppercase()).unwrap_or_default(),
    })
}

fn template(abilities: &Abilities) -> String {
    // Continue looks for this field of Go's templates to tell whether a model fills in the middle.
    let comment = if abilities.infills { "{# It takes a .Suffix too. #}" } else { "" };
    format!("{}{comment}", abilities.chat_template.as_deref().unwrap_or_default())
}

fn capabilities(status: &ModelStatus, abilities: &Abilities) -> Vec<&'static str> {
    match status.task {
        Task::Embed => return vec!["embedding"],
        // Ollama has no such capability, and its clients pass over a model with none that they know.
        Task::Rerank => return vec!["reranking"],
        _ => {}
    }
    // Tools work with any chat template.
    let all = [
        ("completion", true),
        ("vision", status.takes_images),
        ("tools", abilities.chats),
        ("insert", abilities.infills),
        ("thinking", abilities.reasons),
    ];
    all.into_iter().filter_map(|(name, is_able)| is_able.then_some(name)).collect()
}

/// A count such as `8.2B` or `134.5M`.
fn parameter_size(parameters: u64) -> String {
    match parameters as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count @ 1e6.. => format!("{:.1}M", count / 1e6),
        count => format!("{:.0}K", count / 1e3),
    }
}

fn modified_at(card: &ModelCard) -> String {
    // A file's time may be anything, and clients parse only those of four-digit years.
    timestamp(card.modified.unwrap_or(SystemTime::UNIX_EPOCH).clamp(SystemTime::UNIX_EPOCH, SystemTime::now()))
}

pub(super) fn timestamp(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Micros, true)
}
