//! A GGUF's tokenizer as a `tokenizer.json`, which is what a CMF file holds.

use lowbeam_format::{GgufVocabulary, TextAssets, Vocabulary};
use serde_json::{Map, Value, json};

use super::{SPACE_MARK, Tokenizer, gguf::pre_tokenizer, vocab::Kind};
use crate::Result;

/// The same assets, in a form that needs nothing but a `tokenizer.json` and token ids.
pub fn portable(assets: &TextAssets) -> Result<TextAssets> {
    let mut portable = assets.clone();
    let Some(vocabulary) = &assets.vocabulary else { return Ok(portable) };
    let tokenizer = Tokenizer::new(assets)?;
    let named = tokenizer.eos.iter().filter(|id| !assets.eos_ids.contains(id));
    portable.eos_ids.extend(named);
    if let Vocabulary::Gguf(source) = vocabulary {
        portable.vocabulary = Some(Vocabulary::Json(describe(source, &tokenizer)?.to_string()));
    }
    Ok(portable)
}

fn describe(source: &GgufVocabulary, tokenizer: &Tokenizer) -> Result<Value> {
    let Tokenizer { vocab, bpe, space_prefix, .. } = tokenizer;
    let ids = || (0..vocab.len() as u32).filter(|&id| vocab.kind(id) != Kind::Unused);
    let added = ids().filter(|&id| matches!(vocab.kind(id), Kind::Added | Kind::Control)).map(|id| {
        json!({
            "id": id, "content": vocab.text(id), "special": vocab.kind(id) == Kind::Control,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let sequence = |key: &str, steps: Vec<Option<Value>>| {
        let steps: Vec<_> = steps.into_iter().flatten().collect();
        (!steps.is_empty()).then(|| json!({"type": "Sequence", key: steps}))
    };
    let replace = |from: String, to: String| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let bytes =
        |prefix| json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": false, "use_regex": false});

    let (normalizer, pre_tokenizer, decoder, merges);
    if bpe.byte_level {
        ensure!(!space_prefix, "tokenizer.json cannot describe this GGUF's leading space; convert the safetensors");
        let pre = self::pre_tokenizer(source.pre.as_deref())?;
        let split =
            |&regex| json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false});
        normalizer = pre.nfc.then(|| json!({"type": "NFC"}));
        pre_tokenizer =
            sequence("pretokenizers", pre.patterns.iter().map(split).chain([bytes(false)]).map(Some).collect());
        decoder = Some(bytes(true));
        merges = json!(source.merges);
    } else {
        let prepend = space_prefix.then(|| json!({"type": "Prepend", "prepend": SPACE_MARK}));
        normalizer = sequence("normalizers", vec![prepend, Some(replace(" ".into(), SPACE_MARK.into()))]);
        pre_tokenizer = None;
        let strip = space_prefix.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        let steps = [replace(SPACE_MARK.into(), " ".into()), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        decoder = sequence("decoders", steps.into_iter().map(Some).chain([strip]).collect());
        // Every way to make a token of two others is a merge, and the token's score ranks it.
        let mut ranked: Vec<u32> = ids().filter(|&id| matches!(vocab.kind(id), Kind::Normal | Kind::Added)).collect();
        ranked.sort_by(|&a, &b| source.scores[b as usize].total_cmp(&source.scores[a as usize]));
        let splits = ranked.iter().map(|&id| vocab.text(id)).flat_map(|text| {
            let halves = text.char_indices().skip(1).map(|(at, _)| <[&str; 2]>::from(text.split_at(at)));
            halves.filter(|halves| halves.iter().all(|half| vocab.plain_id(half).is_some()))
        });
        merges = json!(splits.collect::<Vec<_>>());
    }
    let post_processor = tokenizer.bos().map(|id| {
        let bos = vocab.text(id);
        let text = |name, side| {
            [json!({"SpecialToken": {"id": bos, "type_id": side}}), json!({"Sequence": {"id": name, "type_id": side}})]
        };
        json!({
            "type": "TemplateProcessing",
            "single": text("A", 0),
            "pair": ([text("A", 0), text("B", 1)].concat()),
            "special_tokens": {bos: {"id": bos, "ids": [id], "tokens": [bos]}},
        })
    });
    Ok(json!({
        "version": "1.0",
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": post_processor,
        "decoder": decoder,
        "model": {
            "type": "BPE",
            "unk_token": bpe.unknown.map(|id| vocab.text(id)),
            "fuse_unk": bpe.fuse_unknown,
            "byte_fallback": !bpe.byte_level,
            "ignore_merges": bpe.whole_words,
            "vocab": ids().map(|id| (vocab.text(id).to_owned(), json!(id))).collect::<Map<_, _>>(),
            "merges": merges,
        },
    }))
}
