//! Tokenizers from `tokenizer.json` and from GGUF, against transformers and sentencepiece.

use std::collections::BTreeSet;

use lowbeam_format::{GgufVocabulary, TextAssets, Vocabulary};
use lowbeam_text::Tokenizer;
use serde_json::{Value, json};

use crate::{CASES, assert_refused, assets, case, tokenizer, typed};

/// GGUF's token types.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

fn texts() -> Vec<String> {
    typed(&CASES["texts"])
}

fn assert_as_recorded(tokenizer: &Tokenizer, case: &Value) {
    for (index, text) in texts().iter().enumerate() {
        let name = &case["name"];
        let raw: Vec<u32> = typed(&case["raw"][index]);
        // transformers doubles a BOS that the text spells; we do not.
        let bos_is_doubled = tokenizer.bos().is_some() && text.starts_with("<s>");
        let expected = if bos_is_doubled { &raw[1..] } else { &raw[..] };
        assert_eq!(tokenizer.encode_raw(text).unwrap(), expected, "{name} {text:?}");
        assert_eq!(json!(tokenizer.encode_plain(text).unwrap()), case["plain"][index], "{name} {text:?}");
        assert_eq!(tokenizer.decode(&raw), case["decoded"][index], "{name} {text:?}");
    }
}

/// Returns the vocabulary of a case as a GGUF file would hold it.
fn as_gguf(case: &Value) -> GgufVocabulary {
    let model = &case["file"]["model"];
    let mut tokens = Vec::new();
    for (text, id) in model["vocab"].as_object().unwrap() {
        tokens.push((id.as_u64(), text.clone(), NORMAL));
    }
    for added in case["file"]["added_tokens"].as_array().unwrap() {
        let token_type = if added["special"] == true { CONTROL } else { USER_DEFINED };
        tokens.push((added["id"].as_u64(), typed(&added["content"]), token_type));
    }
    // An added token that the vocabulary lists too keeps the type of the former.
    tokens.sort_by_key(|&(id, _, token_type)| (id, token_type == NORMAL));
    tokens.dedup_by_key(|token| token.0);
    GgufVocabulary {
        model: "gpt2".into(),
        pre: typed(&case["name"]),
        token_types: tokens.iter().map(|&(_, _, token_type)| token_type).collect(),
        tokens: tokens.into_iter().map(|(_, text, _)| text).collect(),
        merges: typed::<Vec<[String; 2]>>(&model["merges"]).iter().map(|pair| pair.join(" ")).collect(),
        ..GgufVocabulary::default()
    }
}

/// Loads a GGUF vocabulary, and checks that it tokenizes the same once it is exported as a `tokenizer.json`.
fn from_gguf(vocabulary: GgufVocabulary) -> lowbeam_text::Result<Tokenizer> {
    let bos_id = vocabulary.tokens.iter().position(|token| token == "<s>").map(|id| id as u32);
    let assets = TextAssets { vocabulary: Some(Vocabulary::Gguf(vocabulary)), bos_id, ..TextAssets::default() };
    let tokenizer = Tokenizer::new(&assets)?;
    let exported = Tokenizer::new(&lowbeam_text::portable(&assets)?)?;
    for text in texts() {
        let ids = tokenizer.encode_raw(&text)?;
        assert_eq!(exported.encode_raw(&text)?, ids, "{text:?}");
        assert_eq!(exported.decode(&ids), tokenizer.decode(&ids), "{text:?}");
    }
    Ok(tokenizer)
}

#[test]
fn json_and_gguf_give_the_ids_of_transformers() {
    for listed in ["byte_level", "pieces"].iter().flat_map(|family| CASES[family]["cases"].as_array().unwrap()) {
        let case = case(listed["name"].as_str().unwrap());
        assert_as_recorded(&Tokenizer::new(&assets(&case)).unwrap(), &case);
        if case["gguf"] == true {
            assert_as_recorded(&from_gguf(as_gguf(&case)).unwrap(), &case);
        }
    }
}

#[test]
fn a_gguf_token_may_take_in_the_space_after_it() {
    let vocabulary = as_gguf(&case("gpt-2"));
    let id = vocabulary.token_types.iter().position(|&token_type| token_type == CONTROL).unwrap();
    let marker = vocabulary.tokens[id].clone();
    let plain = from_gguf(vocabulary.clone()).unwrap();
    let vocabulary = Some(Vocabulary::Gguf(GgufVocabulary { rstrip_ids: vec![id as u32], ..vocabulary }));
    let assets = TextAssets { vocabulary, ..TextAssets::default() };
    for assets in [lowbeam_text::portable(&assets).unwrap(), assets] {
        let ids = Tokenizer::new(&assets).unwrap().encode_raw(&format!("{marker}\n ferry")).unwrap();
        assert_eq!(ids, plain.encode_raw(&format!("{marker}ferry")).unwrap());
    }
}

#[test]
fn the_texts_tell_the_pre_tokenizers_apart() {
    let cases = CASES["byte_level"]["cases"].as_array().unwrap();
    let distinct: BTreeSet<_> = cases.iter().map(|case| case["plain"].to_string()).collect();
    assert_eq!(distinct.len(), cases.len());
}

#[test]
fn scored_gguf_gives_the_ids_of_sentencepiece() {
    for case in CASES["pieces_gguf"].as_array().unwrap() {
        let vocabulary = GgufVocabulary {
            model: "llama".into(),
            tokens: typed(&case["tokens"]),
            token_types: typed(&case["types"]),
            scores: typed(&case["scores"]),
            add_space_prefix: typed(&case["prefix"]),
            ..GgufVocabulary::default()
        };
        let tokenizer = from_gguf(vocabulary).unwrap();
        assert_eq!(tokenizer.encode_raw("").unwrap(), [1]);
        for (index, text) in texts().iter().enumerate() {
            let ids = tokenizer.encode_plain(text).unwrap();
            assert_eq!(json!(ids), case["plain"][index], "{text:?}");
            assert_eq!(&tokenizer.decode(&ids), text);
        }
    }
}

#[test]
fn gemma4s_gguf_ranks_its_pieces_by_their_merges() {
    let case = case("gemma");
    for (model, pre) in [("gemma4", None), ("llama", Some("gemma4".into()))] {
        let tokenizer = from_gguf(GgufVocabulary { model: model.into(), pre, ..as_gguf(&case) }).unwrap();
        assert_eq!(tokenizer.encode_raw("").unwrap(), [1]);
        for (index, text) in texts().iter().enumerate() {
            assert_eq!(json!(tokenizer.encode_plain(text).unwrap()), case["plain"][index], "{model}: {text:?}");
        }
    }
}

#[test]
fn older_spellings_a_bom_and_crlf_change_nothing() {
    let mut case = case("gpt-2");
    case["file"]["model"]["merges"] = json!(as_gguf(&case).merges);
    case["file"]["model"].as_object_mut().unwrap().remove("type");
    let text = format!("\u{feff}{:#}\n\n", case["file"]).replace('\n', "\r\n");
    let assets = TextAssets { vocabulary: Some(Vocabulary::Json(text)), ..assets(&case) };
    assert_as_recorded(&Tokenizer::new(&assets).unwrap(), &case);
}

#[test]
fn any_text_comes_back() {
    let mut random = fastrand::Rng::with_seed(1);
    for tokenizer in ["gpt-2", "tekken", "prepend", "gemma"].map(tokenizer) {
        for _ in 0..200 {
            let character = |_| if random.bool() { random.char('\0'..'\u{180}') } else { random.char('\u{2600}'..) };
            let text: String = (0..20).map(character).collect();
            assert_eq!(tokenizer.decode(&tokenizer.encode_plain(&text).unwrap()), text);
        }
        assert_eq!(tokenizer.decode(&[tokenizer.vocab_size() as u32, u32::MAX]), "");
    }
}

#[test]
fn a_byte_without_a_token_is_dropped_before_merging() {
    let model = json!({"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]});
    let file = json!({"model": model, "pre_tokenizer": {"type": "ByteLevel", "use_regex": false}});
    let assets = TextAssets { vocabulary: Some(Vocabulary::Json(file.to_string())), ..TextAssets::default() };
    assert_eq!(Tokenizer::new(&assets).unwrap().encode_plain("\x04a\x04b\x04").unwrap(), [2]);
}

#[test]
fn every_listed_end_ends_an_answer() {
    let tokenizer = Tokenizer::new(&TextAssets { eos_ids: vec![5, 7], ..assets(&case("llama")) }).unwrap();
    assert_eq!((0..400).filter(|&id| tokenizer.is_eos(id)).collect::<Vec<_>>(), [2, 5, 7]);
}

#[test]
fn what_is_unsupported_or_damaged_is_refused_by_name() {
    assert_refused(Tokenizer::new(&TextAssets::default()), "no tokenizer");
    assert_refused(tokenizer("gpt-2").encode_raw(&"a".repeat((16 << 20) + 1)), "16 MiB");
    for (pointer, value, words) in [
        ("/model/type", json!("Unigram"), "Unigram"),
        ("/model/end_of_word_suffix", json!("</w>"), "affixes"),
        ("/model/vocab/a", json!(4_000_000_000u32), "limit"),
        ("/model/merges/0", json!(["no\nsuch", "a"]), "no such"),
        ("/model/merges/0", json!("é"), "not a pair"),
        ("/normalizer", json!({"type": "Precompiled"}), "character map is damaged"),
        ("/normalizer", json!({"type": "Nmt"}), "Nmt"),
        ("/normalizer", json!({"normalizers": vec![json!({"type": "NFC"}); 99]}), "over 32"),
        ("/pre_tokenizer", json!({"type": "Whitespace"}), "Whitespace"),
        ("/pre_tokenizer/pretokenizers/0/pattern/Regex", json!("(a"), "(a"),
        ("/decoder", json!({"type": "WordPiece"}), "WordPiece"),
        ("/post_processor/special_tokens/<s>/ids", json!([9999]), "9999"),
    ] {
        let mut case = case("llama-bpe");
        *case["file"].pointer_mut(pointer).unwrap() = value;
        assert_refused(Tokenizer::new(&assets(&case)), words);
    }
    let good = as_gguf(&case("qwen2"));
    assert_refused(from_gguf(GgufVocabulary { pre: Some("harbour".into()), ..good.clone() }), "harbour");
    assert_refused(from_gguf(GgufVocabulary { pre: None, ..good.clone() }), "pre-tokenizer");
    assert_refused(from_gguf(GgufVocabulary { model: "rwkv".into(), ..good.clone() }), "rwkv");
    assert_refused(from_gguf(GgufVocabulary { model: "llama".into(), ..good.clone() }), "0 scores");
    assert_refused(from_gguf(GgufVocabulary { token_types: vec![1], ..good.clone() }), "1 types");
    assert_refused(from_gguf(GgufVocabulary { merges: Vec::new(), ..good }), "no merges");
}

#[test]
fn a_changed_byte_never_panics() {
    let mut random = fastrand::Rng::with_seed(2);
    let case = case("prepend");
    let mut refused = 0;
    for _ in 0..400 {
        let mut bytes = case["file"].to_string().into_bytes();
        let offset = random.usize(..bytes.len());
        bytes[offset] = random.choice(*b"09\"a {").unwrap();
        let vocabulary = Some(Vocabulary::Json(String::from_utf8_lossy(&bytes).into()));
        match Tokenizer::new(&TextAssets { vocabulary, ..TextAssets::default() }) {
            Ok(tokenizer) => assert!(!tokenizer.decode(&tokenizer.encode_raw(&texts().concat()).unwrap()).is_empty()),
            Err(_) => refused += 1,
        }
    }
    assert!((1..400).contains(&refused));
}
