//! What a checkpoint says about text and sampling, in the same terms for every format.

use crate::{Fault, json};
use serde_json::{Map, Value};
use std::collections::BTreeMap;

/// Among named templates, this is the name of the ordinary chat template.
pub(crate) const DEFAULT_TEMPLATE: &str = "default";
/// What transformers samples with where a model gives no `top_k`.
const TRANSFORMERS_TOP_K: usize = 50;

/// A checkpoint's tokenizer, chat templates, special tokens and sampling defaults.
#[derive(Clone, Debug, Default)]
pub struct TextAssets {
    pub vocabulary: Option<Vocabulary>,
    /// The `model_type` of a folder's config. It stands for what some families publish only as Python code: the pattern
    /// of a tiktoken vocabulary, and the chat format.
    pub model_type: Option<String>,
    /// The source of the Jinja template.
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
    pub tokenizer_config: Value,
    pub sampling: SamplingDefaults,
    /// What the user should be told of guesses that the file forced.
    pub notes: Vec<String>,
    /// Another such note, which holds only for as long as `chat_template` is not replaced.
    pub template_note: Option<String>,
}

/// A tokenizer as its file describes it.
#[derive(Clone, Debug)]
pub enum Vocabulary {
    /// The text of a `tokenizer.json`.
    Json(String),
    Gguf(GgufVocabulary),
    /// The text of a tiktoken file, in which each line is a token in Base64 and its rank.
    Tiktoken(String),
}

/// The `tokenizer.ggml.*` metadata.
#[derive(Clone, Debug, Default)]
pub struct GgufVocabulary {
    /// `gpt2` for byte-level BPE, `llama` for SentencePiece, `gemma4` for its pieces with a list of merges, `bert` for
    /// WordPiece and `t5` for Unigram.
    pub model: String,
    /// llama.cpp's name for the pre-tokenizer.
    pub pre: Option<String>,
    /// The text of each token, by its id.
    pub tokens: Vec<String>,
    /// llama.cpp's type of each token. It is empty if the file has none, as is `scores`.
    pub token_types: Vec<i32>,
    pub scores: Vec<f32>,
    /// BPE's merges by priority, each two tokens with a space between them.
    pub merges: Vec<String>,
    pub unknown_id: Option<u32>,
    pub add_space_prefix: Option<bool>,
    /// The ids of the added tokens that take in the white space after them, in order. No key lists these.
    pub rstrip_ids: Vec<u32>,
    /// The token that ends each text of a model of embeddings.
    pub suffix_id: Option<u32>,
    /// SentencePiece's precompiled normalizer, or nothing.
    pub charsmap: Vec<u8>,
    /// What BERT's normalizer does, which only newer files record.
    pub lowercase: Option<bool>,
    pub strip_accents: Option<bool>,
}

/// The model's own recommendations. `do_sample: false` is a temperature of 0, and `true` brings transformers' defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    /// 0 turns it off.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    /// These are never sampled.
    pub suppress_tokens: Vec<u32>,
}

impl TextAssets {
    /// Adds the token id or the list of them in `object[key]`, keeping the order and dropping repeats.
    pub(crate) fn add_eos_ids(&mut self, object: &Value, key: &str) -> Result<(), Fault> {
        for id in json::token_ids(object, key)? {
            self.add_eos_id(id);
        }
        Ok(())
    }

    pub(crate) fn add_eos_id(&mut self, id: u32) {
        if !self.eos_ids.contains(&id) {
            self.eos_ids.push(id);
        }
    }

    pub(crate) fn add_template(&mut self, name: &str, source: String) {
        if name == DEFAULT_TEMPLATE {
            self.chat_template = Some(source);
        } else {
            self.named_templates.insert(name.into(), source);
        }
    }

    pub(crate) fn has_templates(&self) -> bool {
        self.chat_template.is_some() || !self.named_templates.is_empty()
    }
}

impl SamplingDefaults {
    /// Reads an object with the keys of transformers' `generation_config.json`.
    pub(crate) fn read(object: &Value) -> Result<Self, Fault> {
        Self::read_renamed(object, str::to_owned)
    }

    /// Reads an object with other keys. `rename` gives its key for each of transformers'.
    pub(crate) fn read_renamed(object: &Value, rename: impl Fn(&str) -> String) -> Result<Self, Fault> {
        let number = |key| json::field(object, &rename(key), "a number", |value| Some(value.as_f64()? as f32));
        let do_sample = json::field(object, &rename("do_sample"), "true or false", Value::as_bool)?;
        let temperature = match do_sample {
            Some(false) => Some(0.0),
            Some(true) => number("temperature")?.or(Some(1.0)),
            None => number("temperature")?,
        };
        // Files write 0 or −1 to turn it off, and the cast makes 0 of both.
        let mut top_k = number("top_k")?.map(|k| k as usize);
        if do_sample == Some(true) {
            top_k = top_k.or(Some(TRANSFORMERS_TOP_K));
        }
        Ok(SamplingDefaults {
            temperature,
            top_k,
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repetition_penalty: number("repetition_penalty")?,
            presence_penalty: number("presence_penalty")?,
            frequency_penalty: number("frequency_penalty")?,
            suppress_tokens: json::token_ids(object, &rename("suppress_tokens"))?,
        })
    }

    /// An object of those that are set, under transformers' keys.
    pub(crate) fn to_json(&self) -> Value {
        let mut object = Map::new();
        for (key, number) in [
            ("temperature", self.temperature),
            ("top_p", self.top_p),
            ("min_p", self.min_p),
            ("repetition_penalty", self.repetition_penalty),
            ("presence_penalty", self.presence_penalty),
            ("frequency_penalty", self.frequency_penalty),
        ] {
            // Going by way of its text keeps an f32 of 0.6 from becoming 0.6000000238418579.
            if let Some(value) = number.and_then(|number| number.to_string().parse::<Value>().ok()) {
                object.insert(key.into(), value);
            }
        }
        if let Some(top_k) = self.top_k {
            object.insert("top_k".into(), top_k.into());
        }
        if !self.suppress_tokens.is_empty() {
            object.insert("suppress_tokens".into(), self.suppress_tokens.clone().into());
        }
        object.into()
    }
}
