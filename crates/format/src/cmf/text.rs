//! The chat templates, special tokens and sampling defaults in a CMF header.
//!
//! What the format has no keys for goes under `tokenizer_config.lowbeam`, which other readers ignore.

use crate::{Fault, SamplingDefaults, TextAssets, json, text::DEFAULT_TEMPLATE};
use serde::Deserialize;
use serde_json::{Value, json};

/// Reads all but the vocabulary, which is a section of its own.
pub(super) fn read(header: &Value) -> Result<TextAssets, Fault> {
    let config = &header["tokenizer_config"];
    let mut text = TextAssets {
        chat_template: json::field(config, "chat_template", "text", Value::as_str)?.map(str::to_owned),
        bos_id: json::token_id(config, "bos_token_id")?,
        pad_id: json::token_id(config, "pad_token_id")?,
        sampling: SamplingDefaults::read(&header["provenance"]["sampling"])?,
        ..TextAssets::default()
    };
    text.add_eos_ids(config, "eos_token_ids")?;

    let extension = &config["lowbeam"];
    if extension.is_object() {
        let texts = |key| json::field(extension, key, "texts by name", |texts| Deserialize::deserialize(texts).ok());
        text.add_bos = json::field(extension, "add_bos", "true or false", Value::as_bool)?;
        text.special_tokens = texts("special_tokens")?.unwrap_or_default();
        text.named_templates = texts("named_templates")?.unwrap_or_default();
        text.tokenizer_config = extension["transformers"].clone();
    } else {
        // The format does not say whether text starts with BOS. Its own runtime, cortiq, goes by the model's name.
        let is_gemma = header["arch"]["arch_name"].as_str().is_some_and(|name| name.contains("gemma"));
        if is_gemma && text.bos_id.is_some() {
            text.add_bos = Some(true);
        }
    }
    Ok(text)
}

/// The `tokenizer_config` of a new header.
pub(super) fn tokenizer_config(text: &TextAssets) -> Value {
    // The templates have keys of their own.
    let mut transformers_config = text.tokenizer_config.clone();
    if let Some(config) = transformers_config.as_object_mut() {
        config.shift_remove("chat_template");
    }
    json!({
        "chat_template": text.chat_template.as_ref().or(text.named_templates.get(DEFAULT_TEMPLATE)),
        "eos_token_ids": text.eos_ids,
        "bos_token_id": text.bos_id,
        "pad_token_id": text.pad_id,
        "lowbeam": {
            "add_bos": text.add_bos,
            "special_tokens": text.special_tokens,
            "named_templates": text.named_templates,
            "transformers": transformers_config,
        },
    })
}
