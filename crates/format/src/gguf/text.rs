//! The tokenizer, templates and sampling defaults in a GGUF's metadata.

use super::metadata::Metadata;
use crate::{Fault, GgufVocabulary, SamplingDefaults, TextAssets, Vocabulary, damaged, json};
use serde_json::Value;

/// GGUF keeps one EOS id where the checkpoint listed several. Like llama.cpp, we know the others by their text.
const END_MARKERS: [&str; 7] =
    ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<eos>", "<|endoftext|>", "<|end_of_text|>"];
const CONTROL_TOKEN: i32 = 3;

pub(super) fn read(metadata: &Metadata) -> Result<TextAssets, Fault> {
    let config = &metadata.config;
    let id = |name: &str| json::token_id(config, &format!("tokenizer.ggml.{name}_token_id"));
    let flag = |key| json::field(config, key, "true or false", Value::as_bool);
    let string = |key| Ok::<_, Fault>(json::field(config, key, "text", Value::as_str)?.map(str::to_owned));
    let sampling_key = |key: &str| {
        let key = match key {
            "temperature" => "temp",
            "repetition_penalty" => "penalty_repeat",
            _ => key,
        };
        format!("general.sampling.{key}")
    };
    let mut text = TextAssets {
        chat_template: string("tokenizer.chat_template")?,
        bos_id: id("bos")?,
        pad_id: id("padding")?,
        add_bos: flag("tokenizer.ggml.add_bos_token")?,
        sampling: SamplingDefaults::read(config, sampling_key)?,
        ..TextAssets::default()
    };
    for name in ["eos", "eot", "eom"] {
        text.add_eos(config, &format!("tokenizer.ggml.{name}_token_id"))?;
    }
    for key in config.as_object().into_iter().flat_map(|object| object.keys()) {
        if let Some(name) = key.strip_prefix("tokenizer.chat_template.") {
            text.add_template(name, string(key)?.unwrap_or_default());
        }
    }
    let Some(model) = string("tokenizer.ggml.model")?.filter(|model| model != "none" && model != "no_vocab") else {
        return Ok(text);
    };

    let vocabulary = GgufVocabulary {
        model,
        pre: string("tokenizer.ggml.pre")?,
        tokens: metadata.strings("tokenizer.ggml.tokens")?,
        token_types: metadata.integers("tokenizer.ggml.token_type")?,
        scores: metadata.floats("tokenizer.ggml.scores")?,
        merges: metadata.strings("tokenizer.ggml.merges")?,
        unknown_id: id("unknown")?,
        add_space_prefix: flag("tokenizer.ggml.add_space_prefix")?,
    };
    let GgufVocabulary { tokens, token_types, scores, .. } = &vocabulary;
    if tokens.is_empty() || [token_types.len(), scores.len()].iter().any(|&len| len != 0 && len != tokens.len()) {
        damaged!("the tokenizer has {} tokens, {} types and {} scores", tokens.len(), token_types.len(), scores.len());
    }
    let needed = text.eos_ids.iter().chain(&text.bos_id).chain(&vocabulary.unknown_id);
    if let Some(id) = needed.max().filter(|&&id| id as usize >= tokens.len()) {
        damaged!("the special token {id} is not among the {} tokens", tokens.len());
    }
    for (name, id) in [("bos", text.bos_id), ("eos", id("eos")?), ("pad", text.pad_id), ("unk", vocabulary.unknown_id)]
    {
        if let Some(token) = id.and_then(|id| tokens.get(id as usize)) {
            text.special_tokens.insert(format!("{name}_token"), token.clone());
        }
    }
    for marker in END_MARKERS {
        let id = tokens.iter().zip(token_types).position(|(token, &kind)| kind == CONTROL_TOKEN && token == marker);
        let id = id.map(|id| id as u32).filter(|id| !text.eos_ids.contains(id));
        text.eos_ids.extend(id);
    }
    text.vocabulary = Some(Vocabulary::Gguf(vocabulary));
    Ok(text)
}
