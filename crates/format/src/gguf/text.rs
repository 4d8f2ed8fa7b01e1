//! The tokenizer, chat templates and sampling defaults in a GGUF's metadata.

use super::{metadata::Metadata, pre_tokenizer};
use crate::{Fault, GgufVocabulary, SamplingDefaults, TextAssets, Vocabulary, damaged, json};
use serde_json::Value;

/// GGUF keeps one EOS id where the checkpoint listed several. As in llama.cpp, the others are known by their text.
const END_MARKERS: &[&str] = &[
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|return|>",
    "<|call|>",
];
/// Gemma 4 writes the first of these after its calls, and then waits for their results. Its converter makes that no
/// control token, nor the second in the files whose EOS is `<turn|>`.
const GEMMA4_ENDS: [&str; 2] = ["<|tool_response>", "<eos>"];
/// The tokens of fill-in-the-middle: before the prefix, the suffix and the middle; padding; before a repository's name
/// and before a file's.
const FIM_TOKENS: [&str; 6] =
    ["fim_pre_token", "fim_suf_token", "fim_mid_token", "fim_pad_token", "fim_rep_token", "fim_sep_token"];
const EOS_LIST: &str = "tokenizer.ggml.eos_token_ids";
const SUPPRESS_LIST: &str = "tokenizer.ggml.suppress_tokens";
/// llama.cpp's `LLAMA_TOKEN_TYPE_CONTROL`.
const CONTROL_TOKEN_TYPE: i32 = 3;

pub(super) fn read(metadata: &Metadata) -> Result<TextAssets, Fault> {
    let config = &metadata.config;
    let mut text = TextAssets {
        chat_template: string(config, "tokenizer.chat_template")?,
        bos_id: json::token_id(config, "tokenizer.ggml.bos_token_id")?,
        pad_id: json::token_id(config, "tokenizer.ggml.padding_token_id")?,
        add_bos: flag(config, "tokenizer.ggml.add_bos_token")?,
        sampling: SamplingDefaults::read_renamed(config, sampling_key)?,
        ..TextAssets::default()
    };
    // These end the sequence, a turn and a message.
    for name in ["eos", "eot", "eom"] {
        text.add_eos_ids(config, &format!("tokenizer.ggml.{name}_token_id"))?;
    }
    // Ollama's converter keeps the checkpoint's whole list of ends.
    let lists = serde_json::json!({
        EOS_LIST: metadata.integers(EOS_LIST)?,
        SUPPRESS_LIST: metadata.integers(SUPPRESS_LIST)?,
    });
    text.add_eos_ids(&lists, EOS_LIST)?;
    text.sampling.suppress_tokens = json::token_ids(&lists, SUPPRESS_LIST)?;
    for key in config.as_object().expect("the metadata is an object").keys() {
        if let Some(name) = key.strip_prefix("tokenizer.chat_template.") {
            text.add_template(name, string(config, key)?.unwrap_or_default());
        }
    }
    if let Some(mut vocabulary) = read_vocabulary(metadata)? {
        let architecture = config["general.architecture"].as_str().unwrap_or_default();
        text.notes.extend(pre_tokenizer::name_if_unnamed(&mut vocabulary, architecture));
        add_special_tokens(config, &vocabulary, &mut text)?;
        add_end_markers(&vocabulary, &mut text);
        if architecture == "phi3" {
            complete_phi(&mut vocabulary, &mut text);
        }
        if config[format!("{architecture}.pooling_type")].as_u64().is_some_and(|pooling| pooling > 0) {
            complete_encoder(config, &mut vocabulary, &mut text)?;
        }
        text.vocabulary = Some(Vocabulary::Gguf(vocabulary));
    }
    Ok(text)
}

fn string(config: &Value, key: &str) -> Result<Option<String>, Fault> {
    Ok(json::field(config, key, "text", Value::as_str)?.map(str::to_owned))
}

fn flag(config: &Value, key: &str) -> Result<Option<bool>, Fault> {
    json::field(config, key, "true or false", Value::as_bool)
}

/// GGUF's key for a key of transformers' `generation_config.json`.
pub(super) fn sampling_key(transformers_key: &str) -> String {
    let name = match transformers_key {
        "temperature" => "temp",
        "repetition_penalty" => "penalty_repeat",
        same => same,
    };
    format!("general.sampling.{name}")
}

/// Gives `None` for a file without a tokenizer.
fn read_vocabulary(metadata: &Metadata) -> Result<Option<GgufVocabulary>, Fault> {
    let config = &metadata.config;
    let Some(model) = string(config, "tokenizer.ggml.model")? else { return Ok(None) };
    if model == "none" || model == "no_vocab" {
        return Ok(None);
    }
    let vocabulary = GgufVocabulary {
        model,
        pre: string(config, "tokenizer.ggml.pre")?,
        tokens: metadata.strings("tokenizer.ggml.tokens")?,
        token_types: metadata.integers("tokenizer.ggml.token_type")?,
        scores: metadata.floats("tokenizer.ggml.scores")?,
        merges: metadata.strings("tokenizer.ggml.merges")?,
        unknown_id: json::token_id(config, "tokenizer.ggml.unknown_token_id")?,
        add_space_prefix: flag(config, "tokenizer.ggml.add_space_prefix")?,
        rstrip_ids: Vec::new(),
        suffix_id: None,
        charsmap: metadata.bytes("tokenizer.ggml.precompiled_charsmap")?,
        lowercase: flag(config, "tokenizer.ggml.normalizer.lowercase")?,
        strip_accents: flag(config, "tokenizer.ggml.normalizer.strip_accents")?,
    };
    let token_count = vocabulary.tokens.len();
    let type_count = vocabulary.token_types.len();
    let score_count = vocabulary.scores.len();
    let is_absent_or_whole = |count: usize| count == 0 || count == token_count;
    if token_count == 0 || !is_absent_or_whole(type_count) || !is_absent_or_whole(score_count) {
        damaged!("the tokenizer has {token_count} tokens, {type_count} types and {score_count} scores");
    }
    Ok(Some(vocabulary))
}

/// Checks the special tokens' ids, and looks up their texts for the chat template.
fn add_special_tokens(config: &Value, vocabulary: &GgufVocabulary, text: &mut TextAssets) -> Result<(), Fault> {
    let tokens = &vocabulary.tokens;
    // Padding is never fed to the model, so its id may be anything.
    let used_ids = text.eos_ids.iter().chain(&text.bos_id).chain(&vocabulary.unknown_id);
    if let Some(&id) = used_ids.max()
        && id as usize >= tokens.len()
    {
        damaged!("the special token {id} is not among the {} tokens", tokens.len());
    }
    for (name, id) in [
        ("bos_token", text.bos_id),
        ("eos_token", json::token_id(config, "tokenizer.ggml.eos_token_id")?),
        ("pad_token", text.pad_id),
        ("unk_token", vocabulary.unknown_id),
    ] {
        if let Some(token) = id.and_then(|id| tokens.get(id as usize)) {
            text.special_tokens.insert(name.into(), token.clone());
        }
    }
    // The older keys, such as `prefix_token_id`, are not read: converters gave Code Llama's ids to other vocabularies.
    for name in FIM_TOKENS {
        let id = json::token_id(config, &format!("tokenizer.ggml.{name}_id"))?;
        if let Some(token) = id.and_then(|id| tokens.get(id as usize)) {
            text.special_tokens.insert(name.into(), token.clone());
        }
    }
    Ok(())
}

/// Makes each of [`END_MARKERS`] that is a control token end an answer, and so do [`GEMMA4_ENDS`].
fn add_end_markers(vocabulary: &GgufVocabulary, text: &mut TextAssets) {
    for &marker in END_MARKERS {
        let mut tokens = vocabulary.tokens.iter().zip(&vocabulary.token_types);
        if let Some(id) = tokens.position(|(token, &token_type)| token_type == CONTROL_TOKEN_TYPE && token == marker) {
            text.add_eos_id(id as u32);
        }
    }
    // Only Gemma 4 has the first.
    for id in GEMMA4_ENDS.iter().map_while(|end| vocabulary.tokens.iter().position(|token| token == end)) {
        text.add_eos_id(id as u32);
    }
}

/// Adds what Phi's files do not record: `<|end|>` ends a turn, and in the SentencePiece vocabulary of Phi-3 the markers
/// of a chat take in the line break after them.
fn complete_phi(vocabulary: &mut GgufVocabulary, text: &mut TextAssets) {
    for (id, token) in (0..).zip(&vocabulary.tokens) {
        if token == "<|end|>" {
            text.add_eos_id(id);
        }
        let is_marker = token.starts_with("<|") && token.ends_with("|>") && token != "<|endoftext|>";
        if vocabulary.model == "llama" && (is_marker || token == "</s>") {
            vocabulary.rstrip_ids.push(id);
        }
    }
}

/// Adds the EOS that ends an encoder's texts. A reranker's template has places in braces, and is respelled as Jinja.
fn complete_encoder(config: &Value, vocabulary: &mut GgufVocabulary, text: &mut TextAssets) -> Result<(), Fault> {
    if flag(config, "tokenizer.ggml.add_eos_token")? == Some(true) {
        vocabulary.suffix_id = json::token_id(config, "tokenizer.ggml.eos_token_id")?;
    }
    text.chat_template = text.named_templates.remove("rerank").map(|template| {
        let template = template.replace("{query}", "{{ messages[-2].content }}");
        // Without the comment, Jinja would drop the last line break.
        template.replace("{document}", "{{ messages[-1].content }}") + "{# #}"
    });
    Ok(())
}
