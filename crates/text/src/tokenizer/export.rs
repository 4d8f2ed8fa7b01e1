//! Writing a GGUF's or tiktoken's tokenizer as a `tokenizer.json`, which is what a CMF file holds.

use std::collections::HashMap;

use lowbeam_error::ensure;
use lowbeam_format::{GgufVocabulary, TextAssets, Vocabulary};
use serde_json::{Map, Value as Json, json};

use super::{
    METASPACE, Tokenizer, WordModel,
    bpe::Bpe,
    gguf::{has_merged_pieces, named_pre_tokenizer},
    named_pre_tokenizers::NamedPreTokenizer,
    tiktoken,
    vocab::{TokenKind, Vocab},
};
use crate::{Error, FamilyTemplate, Result};

/// Converts the assets to a form that needs nothing but a `tokenizer.json` and token ids.
pub fn portable(assets: &TextAssets) -> Result<TextAssets> {
    let mut portable = assets.clone();
    if let Some(template) = FamilyTemplate::in_place_of_python(assets) {
        portable.chat_template = Some(template.source.into());
    }
    let Some(vocabulary) = &assets.vocabulary else { return Ok(portable) };
    let tokenizer = Tokenizer::new(assets)?;
    // The configuration may name an EOS token only by its text.
    portable.eos_ids.extend(tokenizer.eos_ids.iter().filter(|id| !assets.eos_ids.contains(id)));
    let WordModel::Bpe(bpe) = &tokenizer.model else { return Err(Error::new("only BPE tokenizers can be converted")) };
    let fields = match vocabulary {
        Vocabulary::Json(_) => return Ok(portable),
        Vocabulary::Gguf(source) if bpe.byte_level => {
            ensure!(
                !tokenizer.has_space_prefix,
                "tokenizer.json cannot describe this GGUF's leading space; convert the safetensors"
            );
            byte_level_fields(&named_pre_tokenizer(source)?, json!(source.merges))
        }
        Vocabulary::Gguf(source) => sentencepiece_fields(source, &tokenizer),
        Vocabulary::Tiktoken(_) => {
            let merges = merges_from_scores(&tokenizer.vocab, &tiktoken::scores(&tokenizer.vocab));
            byte_level_fields(&tiktoken::pre_tokenizer(assets)?, json!(merges))
        }
    };
    portable.vocabulary = Some(Vocabulary::Json(tokenizer_json(fields, &tokenizer, bpe).to_string()));
    Ok(portable)
}

/// The fields of `tokenizer.json` in which byte-level BPE and SentencePiece differ. An absent component is null.
struct FamilyFields {
    normalizer: Json,
    pre_tokenizer: Json,
    decoder: Json,
    merges: Json,
}

fn tokenizer_json(fields: FamilyFields, tokenizer: &Tokenizer, bpe: &Bpe) -> Json {
    let vocab = &tokenizer.vocab;
    let ids_by_text: Map<String, Json> = used_ids(vocab).map(|id| (vocab.text(id).to_owned(), json!(id))).collect();
    json!({
        "version": "1.0",
        "added_tokens": added_tokens(tokenizer),
        "normalizer": fields.normalizer,
        "pre_tokenizer": fields.pre_tokenizer,
        "post_processor": tokenizer.bos().map(|bos_id| bos_post_processor(bos_id, vocab.text(bos_id))),
        "decoder": fields.decoder,
        "model": {
            "type": "BPE",
            "unk_token": bpe.unk_id.map(|id| vocab.text(id)),
            "fuse_unk": bpe.fuse_unk,
            "byte_fallback": !bpe.byte_level,
            "ignore_merges": bpe.ignore_merges,
            "vocab": ids_by_text,
            "merges": fields.merges,
        },
    })
}

fn byte_level_fields(named: &NamedPreTokenizer, merges: Json) -> FamilyFields {
    let mut steps = Vec::new();
    for pattern in named.patterns {
        steps.push(json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}));
    }
    steps.push(json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}));
    FamilyFields {
        normalizer: if named.nfc { json!({"type": "NFC"}) } else { Json::Null },
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
        decoder: json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": false, "use_regex": false}),
        merges,
    }
}

fn sentencepiece_fields(source: &GgufVocabulary, tokenizer: &Tokenizer) -> FamilyFields {
    let mut normalizers = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": METASPACE})];
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": METASPACE}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if tokenizer.has_space_prefix {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": METASPACE}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    FamilyFields {
        normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
        pre_tokenizer: Json::Null,
        decoder: json!({"type": "Sequence", "decoders": decoders}),
        merges: if has_merged_pieces(source) {
            json!(source.merges)
        } else {
            json!(merges_from_scores(&tokenizer.vocab, &source.scores))
        },
    }
}

/// Every way to make a token of two others is a merge, and the token's score ranks it.
fn merges_from_scores<'a>(vocab: &'a Vocab, scores: &[f32]) -> Vec<[&'a str; 2]> {
    let mut ids: Vec<u32> =
        used_ids(vocab).filter(|&id| matches!(vocab.kind(id), TokenKind::Normal | TokenKind::Added)).collect();
    ids.sort_by(|&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
    let mut merges = Vec::new();
    for id in ids {
        let text = vocab.text(id);
        for (offset, _) in text.char_indices().skip(1) {
            let (left, right) = text.split_at(offset);
            if vocab.plain_id(left).is_some() && vocab.plain_id(right).is_some() {
                merges.push([left, right]);
            }
        }
    }
    merges
}

fn added_tokens(tokenizer: &Tokenizer) -> Vec<Json> {
    let vocab = &tokenizer.vocab;
    let by_id: HashMap<u32, _> = tokenizer.added_tokens.to_vec().into_iter().map(|token| (token.id, token)).collect();
    let entry = |id: u32| {
        let token = by_id.get(&id);
        json!({
            "id": id,
            "content": vocab.text(id),
            "special": vocab.kind(id) == TokenKind::Control,
            "single_word": token.is_some_and(|token| token.single_word),
            "lstrip": token.is_some_and(|token| token.lstrip),
            "rstrip": token.is_some_and(|token| token.rstrip),
            "normalized": false,
        })
    };
    used_ids(vocab).filter(|&id| matches!(vocab.kind(id), TokenKind::Added | TokenKind::Control)).map(entry).collect()
}

/// A post-processor that puts BOS before each text.
fn bos_post_processor(bos_id: u32, bos_text: &str) -> Json {
    let bos = |type_id: u32| json!({"SpecialToken": {"id": bos_text, "type_id": type_id}});
    let text = |name: &str, type_id: u32| json!({"Sequence": {"id": name, "type_id": type_id}});
    json!({
        "type": "TemplateProcessing",
        "single": [bos(0), text("A", 0)],
        "pair": [bos(0), text("A", 0), bos(1), text("B", 1)],
        "special_tokens": {bos_text: {"id": bos_text, "ids": [bos_id], "tokens": [bos_text]}},
    })
}

fn used_ids(vocab: &Vocab) -> impl Iterator<Item = u32> {
    (0..vocab.len() as u32).filter(|&id| vocab.kind(id) != TokenKind::Unused)
}
