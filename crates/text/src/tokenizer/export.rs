//! Writing a GGUF's tokenizer as a `tokenizer.json`, which is what a CMF file holds.

use lowbeam_error::ensure;
use lowbeam_format::{GgufVocabulary, TextAssets, Vocabulary};
use serde_json::{Map, Value as Json, json};

use super::{
    METASPACE, Tokenizer,
    gguf::{has_merged_pieces, named_pre_tokenizer},
    vocab::{TokenKind, Vocab},
};
use crate::Result;

/// Converts the assets to a form that needs nothing but a `tokenizer.json` and token ids.
pub fn portable(assets: &TextAssets) -> Result<TextAssets> {
    let mut portable = assets.clone();
    let Some(vocabulary) = &assets.vocabulary else { return Ok(portable) };
    let tokenizer = Tokenizer::new(assets)?;
    // The configuration may name an EOS token only by its text.
    portable.eos_ids.extend(tokenizer.eos_ids.iter().filter(|id| !assets.eos_ids.contains(id)));
    if let Vocabulary::Gguf(source) = vocabulary {
        portable.vocabulary = Some(Vocabulary::Json(tokenizer_json(source, &tokenizer)?.to_string()));
    }
    Ok(portable)
}

/// The fields of `tokenizer.json` in which byte-level BPE and SentencePiece differ. An absent component is null.
struct FamilyFields {
    normalizer: Json,
    pre_tokenizer: Json,
    decoder: Json,
    merges: Json,
}

/// `tokenizer` is the one that was read from `source`.
fn tokenizer_json(source: &GgufVocabulary, tokenizer: &Tokenizer) -> Result<Json> {
    let Tokenizer { vocab, bpe, .. } = tokenizer;
    let fields =
        if bpe.byte_level { byte_level_fields(source, tokenizer)? } else { sentencepiece_fields(source, tokenizer) };
    let ids_by_text: Map<String, Json> = used_ids(vocab).map(|id| (vocab.text(id).to_owned(), json!(id))).collect();
    Ok(json!({
        "version": "1.0",
        "added_tokens": added_tokens(source, vocab),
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
    }))
}

fn byte_level_fields(source: &GgufVocabulary, tokenizer: &Tokenizer) -> Result<FamilyFields> {
    ensure!(
        !tokenizer.has_space_prefix,
        "tokenizer.json cannot describe this GGUF's leading space; convert the safetensors"
    );
    let named = named_pre_tokenizer(source)?;
    let mut steps = Vec::new();
    for pattern in named.patterns {
        steps.push(json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}));
    }
    steps.push(json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}));
    Ok(FamilyFields {
        normalizer: if named.nfc { json!({"type": "NFC"}) } else { Json::Null },
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
        decoder: json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": false, "use_regex": false}),
        merges: json!(source.merges),
    })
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

fn added_tokens(source: &GgufVocabulary, vocab: &Vocab) -> Vec<Json> {
    let entry = |id: u32| {
        json!({
            "id": id,
            "content": vocab.text(id),
            "special": vocab.kind(id) == TokenKind::Control,
            "single_word": false,
            "lstrip": false,
            "rstrip": source.rstrip_ids.binary_search(&id).is_ok(),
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
