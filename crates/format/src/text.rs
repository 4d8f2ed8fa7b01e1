//! What a checkpoint says about text and sampling.

use crate::{Fault, json};
use serde_json::Value;
use std::collections::BTreeMap;

/// What a checkpoint says about text.
#[derive(Clone, Debug, Default)]
pub struct TextAssets {
    pub vocabulary: Option<Vocabulary>,
    pub chat_template: Option<String>,
    /// Further templates by name, such as `tool_use`.
    pub named_templates: BTreeMap<String, String>,
    /// `bos_token`, `eos_token`, `pad_token`, `unk_token` and the like, where the file gives their text.
    pub special_tokens: BTreeMap<String, String>,
    pub bos_id: Option<u32>,
    pub pad_id: Option<u32>,
    /// Any of them ends an answer. The first is the template's `eos_token` where the file does not give its text.
    pub eos_ids: Vec<u32>,
    /// Whether raw text starts with BOS; `None` leaves it to the tokenizer's post-processor.
    pub add_bos: Option<bool>,
    /// `tokenizer_config.json` as it is, or null.
    pub tokenizer_config: serde_json::Value,
    pub sampling: SamplingDefaults,
}

#[derive(Clone, Debug)]
pub enum Vocabulary {
    /// The text of a `tokenizer.json`.
    Json(String),
    Gguf(GgufVocabulary),
}

/// The `tokenizer.ggml.*` metadata.
#[derive(Clone, Debug, Default)]
pub struct GgufVocabulary {
    /// `gpt2` for BPE, `llama` for SentencePiece.
    pub model: String,
    pub pre: Option<String>,
    pub tokens: Vec<String>,
    pub token_types: Vec<i32>,
    pub scores: Vec<f32>,
    pub merges: Vec<String>,
    pub unknown_id: Option<u32>,
    pub add_space_prefix: Option<bool>,
}

/// What transformers samples with where a model gives no `top_k`.
const TRANSFORMERS_TOP_K: usize = 50;

/// The model's own recommendations. `do_sample: false` is a temperature of 0, and `true` brings transformers' defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
}

impl TextAssets {
    /// Adds a token id or a list of them, keeping the order and dropping repeats.
    pub(crate) fn add_eos(&mut self, object: &Value, key: &str) -> Result<(), Fault> {
        for id in json::token_ids(object, key)? {
            if !self.eos_ids.contains(&id) {
                self.eos_ids.push(id);
            }
        }
        Ok(())
    }

    /// The template called `default` is the chat template.
    pub(crate) fn add_template(&mut self, name: &str, source: String) {
        match name {
            "default" => self.chat_template = Some(source),
            _ => drop(self.named_templates.insert(name.into(), source)),
        }
    }
}

impl SamplingDefaults {
    /// Those that are set, under transformers' keys.
    pub(crate) fn json(&self) -> Value {
        let numbers = [
            ("temperature", self.temperature),
            ("top_p", self.top_p),
            ("min_p", self.min_p),
            ("repetition_penalty", self.repetition_penalty),
            ("presence_penalty", self.presence_penalty),
            ("frequency_penalty", self.frequency_penalty),
        ];
        // By way of its text, an f32 gains no digits.
        let set = numbers.into_iter().filter_map(|(key, number)| Some((key, number?.to_string().parse().ok()?)));
        set.chain(self.top_k.map(|k| ("top_k", Value::from(k)))).collect()
    }

    /// Reads transformers' keys, after `rename`.
    pub(crate) fn read(object: &Value, rename: impl Fn(&str) -> String) -> Result<Self, Fault> {
        let number = |key| json::field(object, &rename(key), "a number", |value| Some(value.as_f64()? as f32));
        let sample = json::field(object, &rename("do_sample"), "true or false", Value::as_bool)?;
        let is_sampled = sample == Some(true);
        Ok(SamplingDefaults {
            temperature: match sample {
                Some(false) => Some(0.0),
                _ => number("temperature")?.or(is_sampled.then_some(1.0)),
            },
            // Both 0 and −1 turn it off.
            top_k: number("top_k")?.map(|k| k as usize).or(is_sampled.then_some(TRANSFORMERS_TOP_K)),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repetition_penalty: number("repetition_penalty")?,
            presence_penalty: number("presence_penalty")?,
            frequency_penalty: number("frequency_penalty")?,
        })
    }
}
