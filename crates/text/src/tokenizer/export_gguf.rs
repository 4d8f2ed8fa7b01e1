//! Writing a `tokenizer.json` in GGUF's terms, as llama.cpp's converter does.
//!
//! GGUF only names a pre-tokenizer. The right name is the one under which a probe gets the same tokens.

use std::collections::HashMap;

use lowbeam_error::ensure;
use lowbeam_format::{GgufVocabulary, TextAssets, Vocabulary};
use serde_json::Value as Json;

use super::{
    METASPACE, Tokenizer, WordModel,
    gguf::{TYPE_BYTE, TYPE_CONTROL, TYPE_NORMAL, TYPE_UNUSED, TYPE_USER_DEFINED},
    portable,
    vocab::TokenKind,
};
use crate::{Error, Result};

/// The pre-tokenizers of the models whose families can be written as GGUF.
const PRE_TOKENIZERS: &[&str] =
    &["gpt-2", "smollm", "llama-bpe", "qwen2", "smaug-bpe", "tekken", "gpt-4o", "deepseek-llm", "deepseek-coder"];
/// This has what those split differently: contractions, cases, numbers, runs of spaces and signs, and combining marks.
const PROBE: &str = "It's HE'LL we'Ve camelCaseWord HTTPServer  1 22   333 4444 1234567 3.14 x2y\n\n \n\t\tif (a) {\r\n\
                     }/\n/ ...!?\n\n $5 +=<> 'quoted' (word) _name cafe\u{301} café Привет 你好，世界 こんにちは 한국어 \
                     नमस्ते ٣٤ 🦙    end  ";
/// The probe goes on with about so many of the vocabulary's own tokens.
const PROBED_TOKENS: usize = 4096;

/// Converts the assets to those of a GGUF whose embedding has so many rows.
pub fn for_gguf(assets: &TextAssets, rows: usize) -> Result<TextAssets> {
    let mut text = portable(assets)?;
    let Some(Vocabulary::Json(json)) = &text.vocabulary else { return Ok(text) };
    let original = Tokenizer::new(&text)?;
    let merges = read_merges(json)?;
    let is_byte_level = matches!(&original.model, WordModel::Bpe(bpe) if bpe.byte_level);
    // Added tokens past the embedding are left out, as is the image token of the Gemma 3 models that take no images.
    let token_count = original.vocab.len();
    let is_needed = |id: usize| matches!(typed_token(&original, id as u32, is_byte_level).1, TYPE_NORMAL | TYPE_BYTE);
    ensure!(
        !(rows..token_count).any(is_needed),
        "GGUF cannot hold a tokenizer of {token_count} tokens for {rows} embeddings"
    );
    let has_row = |id: &u32| (*id as usize) < rows;

    let special_id = |name: &str| original.vocab.id(assets.special_tokens.get(name)?);
    text.add_bos = Some(original.bos().filter(has_row).is_some());
    text.bos_id = original.bos().or(special_id("bos_token")).or(text.bos_id).filter(has_row);
    text.pad_id = special_id("pad_token").or(text.pad_id).filter(has_row);
    // The first is the chat template's `eos_token`.
    if let Some(eos_id) = special_id("eos_token") {
        text.eos_ids.retain(|&id| id != eos_id);
        text.eos_ids.insert(0, eos_id);
    }
    text.eos_ids.retain(has_row);

    let (tokens, token_types) = (0..rows as u32).map(|id| typed_token(&original, id, is_byte_level)).unzip();
    let unknown_id = special_id("unk_token").filter(has_row);
    let mut vocabulary = GgufVocabulary { tokens, token_types, unknown_id, ..GgufVocabulary::default() };
    if is_byte_level {
        vocabulary.model = "gpt2".into();
        vocabulary.merges = merges.iter().map(|[left, right]| format!("{left} {right}")).collect();
    } else {
        vocabulary.model = "llama".into();
        vocabulary.scores = scores_from_merges(&vocabulary.tokens, &merges);
        vocabulary.add_space_prefix = Some(original.has_space_prefix);
    }

    let probe = probe(&original);
    let expected = original.encode_plain(&probe)?;
    for &name in if is_byte_level { PRE_TOKENIZERS } else { &["default"] } {
        text.vocabulary = Some(Vocabulary::Gguf(GgufVocabulary { pre: Some(name.into()), ..vocabulary.clone() }));
        if Tokenizer::new(&text)?.encode_plain(&probe)? == expected {
            return Ok(text);
        }
    }
    Err(Error::new(
        "this tokenizer splits text unlike any that lowbeam can name in a GGUF: write CMF, or convert the GGUF that \
         llama.cpp's convert_hf_to_gguf.py makes",
    ))
}

/// Files spell a merge as a pair, or as one text with a space in it.
fn read_merges(tokenizer_json: &str) -> Result<Vec<[String; 2]>> {
    let json: Json = serde_json::from_str(tokenizer_json).map_err(|error| Error::new(error.to_string()))?;
    let pair = |merge: &Json| match merge.as_str() {
        Some(line) => line.split_once(' ').map(|(left, right)| [left.into(), right.into()]),
        None => Some([merge[0].as_str()?.into(), merge[1].as_str()?.into()]),
    };
    Ok(json["model"]["merges"].as_array().into_iter().flatten().filter_map(pair).collect())
}

/// The text and llama.cpp's type of the token with this id, which the tokenizer may lack.
fn typed_token(tokenizer: &Tokenizer, id: u32, is_byte_level: bool) -> (String, i32) {
    let vocab = &tokenizer.vocab;
    if id as usize >= vocab.len() || vocab.kind(id) == TokenKind::Unused {
        return (format!("[PAD{id}]"), TYPE_UNUSED);
    }
    let text = vocab.text(id);
    let is_between = |start: &str, end: &str| text.starts_with(start) && text.ends_with(end);
    let looks_special = is_between("<|", "|>") || is_between("<｜", "｜>") || is_between("<unused", ">");
    let token_type = match vocab.kind(id) {
        TokenKind::Control => TYPE_CONTROL,
        TokenKind::Added if looks_special => TYPE_CONTROL,
        // llama.cpp prints a user-defined token as it is, so Gemma's runs of metaspaces must be normal ones.
        TokenKind::Added if is_byte_level || !text.contains(METASPACE) => TYPE_USER_DEFINED,
        _ if !is_byte_level && text.len() == "<0x00>".len() && is_between("<0x", ">") => TYPE_BYTE,
        _ => TYPE_NORMAL,
    };
    (text.into(), token_type)
}

/// SentencePiece first makes the token of the highest score. So a token's score falls with its first merge's rank.
fn scores_from_merges(tokens: &[String], merges: &[[String; 2]]) -> Vec<f32> {
    let mut ranks = HashMap::new();
    for (rank, merge) in merges.iter().enumerate() {
        ranks.entry(merge.concat()).or_insert(rank);
    }
    tokens.iter().map(|token| -(ranks.get(token).copied().unwrap_or(merges.len()) as f32)).collect()
}

fn probe(tokenizer: &Tokenizer) -> String {
    let vocab = &tokenizer.vocab;
    let sample = (0..vocab.len() as u32).step_by(vocab.len().div_ceil(PROBED_TOKENS).max(1));
    let ids: Vec<u32> = sample.filter(|&id| vocab.kind(id) == TokenKind::Normal).collect();
    format!("{PROBE}{}", tokenizer.decode(&ids))
}
