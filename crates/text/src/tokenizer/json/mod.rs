//! Reading `tokenizer.json`, with what `tokenizer_config.json` adds to it.

mod encoders;
mod pipeline;
mod tables;

use std::fmt::Display;

use lowbeam_error::ensure;
use lowbeam_format::TextAssets;
use serde::Deserialize;
use serde_json::{Value as Json, value::RawValue};

use super::{
    Components, METASPACE, WordModel,
    added_tokens::AddedToken,
    bpe::{Bpe, Ranking},
    pre_tokenizer::Stage,
    vocab::{TokenKind, Vocab},
};
use crate::{Error, Result, excerpt};
use pipeline::PreTokenizer;

#[derive(Deserialize)]
struct File<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedEntry>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
    #[serde(default)]
    decoder: Json,
    #[serde(borrow)]
    model: Model<'a>,
}

/// An item of `added_tokens`, or of the configuration's `added_tokens_decoder`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct AddedEntry {
    id: u32,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
}

/// The file's `model`. Its two large tables stay unparsed until [`tables`] reads them.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Model<'a> {
    /// Old files have no type.
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    vocab: Option<&'a RawValue>,
    #[serde(borrow)]
    merges: Option<&'a RawValue>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: bool,
    byte_fallback: bool,
    ignore_merges: bool,
    max_input_chars_per_word: Option<usize>,
    unk_id: Option<u32>,
}

pub(super) fn read(text: &str, assets: &TextAssets) -> Result<Components> {
    let file: File = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(damaged)?;
    let model = &file.model;
    // Without a type, the model is known by the fields that only it has.
    match (model.kind.as_deref(), model.vocab) {
        (Some("WordPiece") | None, Some(vocab)) if model.max_input_chars_per_word.is_some() => {
            return encoders::read_word_piece(file, vocab, assets);
        }
        (Some("Unigram") | None, Some(vocab)) if model.unk_id.is_some() => {
            return encoders::read_unigram(file, vocab, assets);
        }
        _ => {}
    }
    let not_bpe = || unsupported("model", model.kind.as_deref().unwrap_or("without merges"));
    ensure!(matches!(model.kind.as_deref(), None | Some("BPE")), not_bpe());
    let raw_vocab = model.vocab.ok_or_else(not_bpe)?;
    let raw_merges = model.merges.ok_or_else(not_bpe)?;
    for affix in [&model.continuing_subword_prefix, &model.end_of_word_suffix] {
        ensure!(affix.as_deref().is_none_or(str::is_empty), unsupported("model", "BPE with word affixes"));
    }

    let mut vocab = tables::read_vocab(raw_vocab).map_err(damaged)?;
    let merges = tables::read_merges(raw_merges, &vocab).map_err(damaged)?;
    let added_tokens = read_added_tokens(file.added_tokens, assets, &mut vocab)?;

    let PreTokenizer { stages, byte_level } =
        pipeline::read_pre_tokenizer(&file.normalizer, &file.pre_tokenizer, &assets.tokenizer_config)?;
    let adds_space =
        |stage: &Stage| matches!(stage, Stage::Prepend(_) | Stage::AddPrefixSpace { space: METASPACE, .. });
    let has_space_prefix = pipeline::decoder_strips_space(&file.decoder, byte_level)? && stages.iter().any(adds_space);
    let bpe = Bpe {
        ranking: Ranking::Merges(merges),
        byte_level,
        ignore_merges: model.ignore_merges,
        byte_fallback: if model.byte_fallback { vocab.enable_byte_fallback() } else { Vec::new() },
        unk_id: model.unk_token.as_ref().and_then(|text| vocab.id(text)),
        fuse_unk: model.fuse_unk,
    };

    let mut post_processor = pipeline::read_post_processor(&file.post_processor)?;
    if assets.add_bos == Some(true) && post_processor.prefix.is_empty() {
        let named_bos = assets.special_tokens.get("bos_token").and_then(|text| vocab.id(text));
        post_processor.prefix.extend(named_bos.or(assets.bos_id));
    }
    Ok(Components { vocab, added_tokens, stages, model: WordModel::Bpe(bpe), post_processor, has_space_prefix })
}

/// Puts the added tokens into the vocabulary: first the file's `entries`, and then those that only the configuration
/// lists or names as special.
pub(super) fn read_added_tokens(
    mut entries: Vec<AddedEntry>,
    assets: &TextAssets,
    vocab: &mut Vocab,
) -> Result<Vec<AddedToken>> {
    if let Some(configured) = assets.tokenizer_config["added_tokens_decoder"].as_object() {
        for (id, entry) in configured {
            if let Ok(id) = id.parse()
                && let Ok(entry) = AddedEntry::deserialize(entry)
            {
                entries.push(AddedEntry { id, ..entry });
            }
        }
    }

    let mut added_tokens = Vec::new();
    for AddedEntry { id, content, special, lstrip, rstrip, single_word } in entries {
        let is_added_already = matches!(vocab.kind(id), TokenKind::Added | TokenKind::Control);
        if !is_added_already {
            vocab.insert(id, &content, if special { TokenKind::Control } else { TokenKind::Added })?;
            added_tokens.push(AddedToken { id, lstrip, rstrip, single_word });
        }
    }
    for text in special_token_texts(assets) {
        let Some(id) = vocab.id(text) else { continue };
        if vocab.kind(id) == TokenKind::Normal {
            added_tokens.push(AddedToken::new(id));
        }
        vocab.set_kind(id, TokenKind::Control);
    }
    Ok(added_tokens)
}

/// The tokens that the configuration names, such as `eos_token`, or lists as special.
fn special_token_texts(assets: &TextAssets) -> Vec<&str> {
    let mut texts: Vec<&str> = assets.special_tokens.values().map(String::as_str).collect();
    for key in ["additional_special_tokens", "extra_special_tokens"] {
        if let Some(list) = assets.tokenizer_config[key].as_array() {
            texts.extend(list.iter().filter_map(Json::as_str));
        }
    }
    texts
}

fn damaged(error: serde_json::Error) -> Error {
    Error::new(format!("tokenizer.json is damaged: {}; download the model again", excerpt(error)))
}

/// The error for a `component`, such as "normalizer", whose `definition` lowbeam cannot run.
fn unsupported(component: &str, definition: impl Display) -> Error {
    Error::new(format!(
        "tokenizer.json has the {component} {}, which is not supported; lowbeam reads byte-level and SentencePiece \
         BPE, BERT's WordPiece and XLM-R's Unigram",
        excerpt(definition)
    ))
}
