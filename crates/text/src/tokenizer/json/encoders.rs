//! The `tokenizer.json` of an encoder, whose model is WordPiece or Unigram.

use base64::{Engine, prelude::BASE64_STANDARD};
use lowbeam_error::ensure;
use lowbeam_format::TextAssets;
use serde_json::{Value as Json, value::RawValue};

use super::{File, damaged, pipeline, read_added_tokens, tables, unsupported};
use crate::{
    Error, Result,
    tokenizer::{
        Components, WordModel,
        charsmap::CharsMap,
        pre_tokenizer::Stage,
        unigram::{Unigram, xlm_roberta_stages},
        vocab::{TokenKind, Vocab},
        word_piece::{BertNormalizer, CONTINUATION, MAX_WORD_CHARS, WordPiece},
    },
};

pub(super) fn read_word_piece(mut file: File, raw_vocab: &RawValue, assets: &TextAssets) -> Result<Components> {
    let is_usual = file.model.continuing_subword_prefix.as_deref() == Some(CONTINUATION)
        && file.model.max_input_chars_per_word == Some(MAX_WORD_CHARS);
    ensure!(is_usual, unsupported("model", "WordPiece with other settings than BERT's"));
    let vocab = tables::read_vocab(raw_vocab).map_err(damaged)?;
    let unk_id = file.model.unk_token.as_ref().and_then(|text| vocab.id(text));
    let unk_id = unk_id.ok_or_else(|| Error::new("the WordPiece tokenizer has no unknown token; download it again"))?;

    // For this class transformers takes the normalizer's settings from the configuration, whatever the file says.
    let config = &assets.tokenizer_config;
    if has_class(config, "BertTokenizer") && file.normalizer["type"] == "BertNormalizer" {
        for (config_key, key) in [
            ("do_lower_case", "lowercase"),
            ("strip_accents", "strip_accents"),
            ("tokenize_chinese_chars", "handle_chinese_chars"),
        ] {
            if let Some(value) = config.get(config_key) {
                file.normalizer[key] = value.clone();
            }
        }
    }
    let stages = read_stages(&file, config)?;
    finish(file, assets, vocab, stages, WordModel::WordPiece(WordPiece { unk_id }))
}

pub(super) fn read_unigram(file: File, raw_vocab: &RawValue, assets: &TextAssets) -> Result<Components> {
    ensure!(!file.model.byte_fallback, unsupported("model", "Unigram with byte fallback"));
    let pieces: Vec<(tables::Text, f64)> = serde_json::from_str(raw_vocab.get()).map_err(damaged)?;
    let mut vocab = Vocab::default();
    for (id, (text, _)) in (0..).zip(&pieces) {
        vocab.insert(id, &text.0, TokenKind::Normal)?;
    }
    let unigram = Unigram::new(&vocab, pieces.iter().map(|&(_, score)| score).collect(), file.model.unk_id)?;

    // For this class transformers keeps only the character map of what the file says.
    let config = &assets.tokenizer_config;
    let stages = if has_class(config, "XLMRobertaTokenizer") && config["add_prefix_space"] != false {
        let steps = pipeline::flatten_steps(&file.normalizer, "normalizers")?;
        xlm_roberta_stages(steps.into_iter().find(|step| step["type"] == "Precompiled").map(charsmap).transpose()?)?
    } else {
        read_stages(&file, config)?
    };
    finish(file, assets, vocab, stages, WordModel::Unigram(unigram))
}

pub(super) fn bert_normalizer(step: &Json) -> BertNormalizer {
    let lowercases = step["lowercase"] != false;
    BertNormalizer {
        cleans: step["clean_text"] != false,
        splits_ideographs: step["handle_chinese_chars"] != false,
        strips_accents: step["strip_accents"].as_bool().unwrap_or(lowercases),
        lowercases,
    }
}

/// Reads a `Precompiled` normalizer.
pub(super) fn charsmap(step: &Json) -> Result<CharsMap> {
    let encoded = step["precompiled_charsmap"].as_str().unwrap_or_default();
    CharsMap::new(&BASE64_STANDARD.decode(encoded).unwrap_or_default())
}

fn has_class(config: &Json, class: &str) -> bool {
    config["tokenizer_class"].as_str().is_some_and(|name| name.trim_end_matches("Fast") == class)
}

fn read_stages(file: &File, config: &Json) -> Result<Vec<Stage>> {
    let pre_tokenizer = pipeline::read_pre_tokenizer(&file.normalizer, &file.pre_tokenizer, config)?;
    ensure!(!pre_tokenizer.byte_level, unsupported("pre-tokenizer", "ByteLevel without BPE"));
    Ok(pre_tokenizer.stages)
}

fn finish(
    file: File,
    assets: &TextAssets,
    mut vocab: Vocab,
    stages: Vec<Stage>,
    model: WordModel,
) -> Result<Components> {
    let added_tokens = read_added_tokens(file.added_tokens, assets, &mut vocab)?;
    let post_processor = pipeline::read_post_processor(&file.post_processor)?;
    Ok(Components { vocab, added_tokens, stages, model, post_processor, has_space_prefix: true })
}
