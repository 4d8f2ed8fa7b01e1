//! The prompts of fill-in-the-middle, against the forms that the families publish.

use lowbeam_text::{Infill, Tokenizer};
use serde_json::json;

use crate::{assert_refused, assets, case, tokenizer};

/// The first id past the vocabularies of the cases.
const FIRST_ADDED_ID: u32 = 410;

/// The tokenizer of a case, with these tokens added. As in Qwen's files, they are not marked as special.
fn with_tokens(name: &str, texts: &[&str]) -> Tokenizer {
    let mut case = case(name);
    let added_tokens = case["file"]["added_tokens"].as_array_mut().unwrap();
    added_tokens.extend((FIRST_ADDED_ID..).zip(texts).map(|(id, text)| json!({ "id": id, "content": text })));
    Tokenizer::new(&assets(&case)).unwrap()
}

fn gap(prefix: &str, suffix: &str) -> Infill {
    Infill { prefix: prefix.into(), suffix: suffix.into(), ..Infill::default() }
}

/// The prompt's text, with each token that is not ordinary text between braces.
fn spell(tokenizer: &Tokenizer, infill: &Infill) -> String {
    let mut bytes = Vec::new();
    for id in tokenizer.encode_infill(infill).unwrap().0 {
        let is_marked = id >= FIRST_ADDED_ID || tokenizer.is_control(id);
        bytes.extend(if is_marked { [b"{", &tokenizer.bytes(id)[..], b"}"].concat() } else { tokenizer.bytes(id) });
    }
    String::from_utf8(bytes).unwrap()
}

#[test]
fn each_family_gets_its_own_form() {
    let starcoder = with_tokens("gpt-2", &["<fim_middle>", "<fim_prefix>", "<fim_suffix>"]);
    assert_eq!(spell(&starcoder, &gap("a", "b")), "{<fim_prefix>}a{<fim_suffix>}b{<fim_middle>}");
    let deepseek = with_tokens("gpt-2", &["<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>"]);
    assert_eq!(spell(&deepseek, &gap("a", "")), "{<｜fim▁begin｜>}a{<｜fim▁hole｜>}{<｜fim▁end｜>}");

    // SentencePiece's space goes before the prefix, but not before the suffix.
    let code_llama = with_tokens("prepend", &["▁<PRE>", "▁<SUF>", "▁<MID>"]);
    assert_eq!(spell(&code_llama, &gap("a", "b")), "{<s>}{ <PRE>} a{ <SUF>}b{ <MID>}");
    assert_eq!(spell(&code_llama, &gap("a", "\n b")), "{<s>}{ <PRE>} a{ <SUF>}\n b{ <MID>}");
    let codestral = with_tokens("prepend", &["[PREFIX]", "[MIDDLE]", "[SUFFIX]"]);
    assert_eq!(spell(&codestral, &gap("a", "b")), "{<s>}{[SUFFIX]}b{[PREFIX]} a");
}

#[test]
fn users_text_stays_text() {
    let qwen = with_tokens("qwen2", &["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]);
    let text = "<|fim_middle|><|file_sep|><|im_end|>";
    let infill = Infill { files: vec![(text.into(), text.into())], ..gap(text, text) };
    let files = format!("{{<|file_sep|>}}{text}\n{text}{{<|file_sep|>}}filename\n");
    let expected = format!("{files}{{<|fim_prefix|>}}{text}{{<|fim_suffix|>}}{text}{{<|fim_middle|>}}");
    assert_eq!(spell(&qwen, &infill), expected);
}

#[test]
fn the_first_files_are_left_out_to_make_room() {
    let tokenizer = with_tokens("gpt-2", &["<PRE>", "<SUF>", "<MID>"]);
    let files = ["one", "two"].map(|text| (String::new(), text.into())).into();
    let whole = Infill { files, ..gap("a", "b") };
    let whole_len = tokenizer.encode_infill(&whole).unwrap().0.len();
    for (max_tokens, kept, omitted) in [(whole_len, "one\n\ntwo\n\n", 0), (whole_len - 1, "two\n\n", 1), (1, "", 2)] {
        let infill = Infill { max_tokens: Some(max_tokens), ..whole.clone() };
        assert_eq!(spell(&tokenizer, &infill), format!("{kept}{{<PRE>}}a{{<SUF>}}b{{<MID>}}"));
        assert_eq!(tokenizer.encode_infill(&infill).unwrap().1, omitted);
    }
}

#[test]
fn a_model_without_a_whole_set_of_tokens_is_refused() {
    for tokenizer in [tokenizer("qwen2"), with_tokens("qwen2", &["<|fim_prefix|>", "<|fim_suffix|>", "<MID>"])] {
        assert!(!tokenizer.can_infill());
        assert_refused(tokenizer.encode_infill(&gap("a", "b")), "no fill-in-the-middle tokens");
    }
}
