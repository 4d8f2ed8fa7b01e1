//! OpenAI's `/v1/embeddings`, and Ollama's `/api/embed` and its older `/api/embeddings`.

use super::{EncoderJob, EncoderRoute, refusal, take_truncate};
use crate::{
    error::Result,
    limits,
    protocol::{
        context::RequestContext,
        fields::{Field, Object},
    },
};
use base64::{Engine, prelude::BASE64_STANDARD};
use lowbeam::{EmbedOptions, Task};
use serde::Serialize;
use serde_json::{Value, json};
use std::time::Instant;

pub const OPENAI: EncoderRoute = EncoderRoute { task: Task::Embed, takes_keep_alive: false, start: start_openai };
pub const OLLAMA: EncoderRoute = EncoderRoute { task: Task::Embed, takes_keep_alive: true, start: start_ollama };
pub const OLLAMA_SINGLE: EncoderRoute =
    EncoderRoute { task: Task::Embed, takes_keep_alive: true, start: start_ollama_single };

// The replies are structs since a `Value` would widen each f32, and write it with twice the digits.

#[derive(Serialize)]
struct OpenAiReply {
    object: &'static str,
    data: Vec<OpenAiItem>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
struct OpenAiItem {
    object: &'static str,
    index: usize,
    embedding: WrittenVector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum WrittenVector {
    Floats(Vec<f32>),
    /// The bytes of the little-endian floats.
    Base64(String),
}

#[derive(Serialize)]
struct OllamaReply {
    model: String,
    embeddings: Vec<Vec<f32>>,
    /// In nanoseconds.
    total_duration: u64,
    prompt_eval_count: usize,
}

#[derive(Serialize)]
struct OllamaSingleReply {
    embedding: Vec<f32>,
}

fn start_openai(mut request: Object, context: &RequestContext) -> Result<EncoderJob> {
    let texts = request.require("input").map(read_openai_input).unwrap_or_default();
    let format = request.take("encoding_format").and_then(|field| field.one_of(&["float", "base64"]));
    let truncate = take_truncate(&mut request, context).unwrap_or(false);
    let mut options = read_options(&mut request).truncate(truncate);
    if let Some(normalize) = request.take_as("normalize") {
        options = options.normalize(normalize);
    }
    request.accept(&["user"]);
    request.findings.check()?;

    let encoding = context.target.model.start_embedding(&texts, &options).map_err(|error| refusal(error, "input"))?;
    let usage = json!({ "prompt_tokens": encoding.tokens(), "total_tokens": encoding.tokens() });
    let to_item = move |(index, vector): (usize, Vec<f32>)| {
        let embedding = if format == Some("base64") {
            let bytes: Vec<u8> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
            WrittenVector::Base64(BASE64_STANDARD.encode(bytes))
        } else {
            WrittenVector::Floats(vector)
        };
        OpenAiItem { object: "embedding", index, embedding }
    };
    let model = context.target.name.clone();
    let write_reply = Box::new(move |vectors: Vec<Vec<f32>>| {
        let data = vectors.into_iter().enumerate().map(to_item).collect();
        serde_json::to_string(&OpenAiReply { object: "list", data, model, usage })
    });
    Ok(EncoderJob { encoding, write_reply })
}

/// As in Ollama, the vectors have unit length, a long text is cut by default, and no input only loads the model.
fn start_ollama(mut request: Object, context: &RequestContext) -> Result<EncoderJob> {
    let began = Instant::now();
    let texts: Vec<String> = match request.take("input").filter(|field| field.value != "") {
        Some(field) if field.value.is_array() => {
            field.into_list(limits::ENCODED_TEXTS).iter().filter_map(Field::read).collect()
        }
        field => field.iter().filter_map(Field::read).collect(),
    };
    let truncate = request.take_as("truncate").unwrap_or(true);
    let options = read_options(&mut request).truncate(truncate).normalize(true);
    // This names each of the options as ignored.
    request.take_object("options");
    request.findings.check()?;

    let encoding = context.target.model.start_embedding(&texts, &options).map_err(|error| refusal(error, "input"))?;
    let prompt_eval_count = encoding.tokens();
    let model = context.target.name.clone();
    let write_reply = Box::new(move |embeddings| {
        let total_duration = began.elapsed().as_nanos() as u64;
        serde_json::to_string(&OllamaReply { model, embeddings, total_duration, prompt_eval_count })
    });
    Ok(EncoderJob { encoding, write_reply })
}

/// Ollama does not normalise on this route.
fn start_ollama_single(mut request: Object, context: &RequestContext) -> Result<EncoderJob> {
    let texts = Vec::from_iter(request.take_as::<String>("prompt").filter(|text| !text.is_empty()));
    request.take_object("options");
    request.findings.check()?;
    let options = EmbedOptions::new().normalize(false);
    let encoding = context.target.model.start_embedding(&texts, &options).map_err(|error| refusal(error, "prompt"))?;
    let write_reply =
        Box::new(|vectors: Vec<Vec<f32>>| serde_json::to_string(&OllamaSingleReply { embedding: vectors.concat() }));
    Ok(EncoderJob { encoding, write_reply })
}

fn read_options(request: &mut Object) -> EmbedOptions {
    let mut options = EmbedOptions::new();
    if let Some(count) = request.take_count("dimensions", 1..=usize::MAX) {
        options = options.dimensions(count);
    }
    if let Some(name) = request.take_as::<String>("prompt_name") {
        options = options.prompt_name(name);
    }
    options
}

/// The input is a text, a list of token ids, or a list of either.
fn read_openai_input(field: Field) -> Vec<String> {
    let is_one_text = !field.value.is_array() || field.value[0].is_number();
    let items = if is_one_text { vec![field] } else { field.into_non_empty_list(limits::ENCODED_TEXTS) };
    let mut room = limits::DECODED_TEXT_BYTES;
    let read = |item: &Field| if item.value.is_array() { decode_cl100k(item, &mut room) } else { item.read() };
    items.iter().filter_map(read).collect()
}

/// Token ids on this route are those of OpenAI's own embedding models, which LangChain sends by default. `room` is the
/// bytes of text that the request may still decode to.
fn decode_cl100k(field: &Field, room: &mut usize) -> Option<String> {
    let ids: Vec<u32> = field.read()?;
    let mut bytes = Vec::new();
    for id in ids {
        let Ok(token) = tiktoken_rs::cl100k_base_singleton().decode_bytes(&[id]) else {
            return field
                .refuse(format!("{id} is no token of OpenAI's cl100k_base, as ids must be; send text instead"));
        };
        if token.len() > *room {
            return field.refuse(format!("the ids spell over {} MiB; send fewer", limits::DECODED_TEXT_BYTES >> 20));
        }
        *room -= token.len();
        bytes.extend(token);
    }
    // A client that cuts a text into chunks of tokens may cut within a character.
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
