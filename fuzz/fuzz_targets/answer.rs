//! The input is a byte that chooses a tool-call syntax, and then what the model writes. Bytes that the masks forbid are
//! skipped. If the answer can end there, every call's arguments must be JSON.
#![no_main]

use lowbeam_fuzz::*;
use lowbeam_text::{ChatTemplate, Form, Piece, Reader, Tokenizer};
use std::sync::{Arc, LazyLock};

static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(Tokenizer::new(&LLAMA.text).unwrap()));
/// The token for each single byte, where the vocabulary has one.
static BYTE_TOKENS: LazyLock<[Option<u32>; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| (0..TOKENIZER.vocab_size() as u32).find(|&id| TOKENIZER.bytes(id) == [byte as u8]))
});
/// The form of an answer in each syntax, first with tools and then without.
static FORMS: LazyLock<Vec<Form>> = LazyLock::new(|| {
    let messages = [serde_json::json!({ "role": "user", "content": "Hi" })];
    let mut forms = Vec::new();
    for (call, _) in CALLS {
        let mut tokenizer = Tokenizer::new(&LLAMA.text).unwrap();
        let template = ChatTemplate::new(&with_template(&template(call)), &mut tokenizer).unwrap().unwrap();
        for tools in [tools(), Default::default()] {
            let (_, form) = template.converse(&tokenizer, &messages, &tools, &with_generation_prompt()).unwrap();
            forms.push(form);
        }
    }
    forms
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&form, text)) = data.split_first() else { return };
    let form = FORMS[form as usize % FORMS.len()].clone();
    let stops = ["STOP", "é\n"].map(String::from);
    let mut reader = Reader::new(TOKENIZER.clone(), &[], &stops, form, None).unwrap();
    let mut pieces = Vec::new();
    for id in text.iter().filter_map(|&byte| BYTE_TOKENS[byte as usize]) {
        let mut logits = vec![0.0; TOKENIZER.vocab_size()];
        if reader.mask(&mut logits).is_ok() && logits[id as usize] == 0.0 {
            // A call that no grammar has guided may break its schema.
            let Ok(released) = reader.push(id) else { return };
            pieces.extend(released);
        }
        if reader.stopped() {
            return;
        }
    }
    let Ok(last) = reader.end() else { return };

    let mut calls = Vec::new();
    for piece in pieces.into_iter().chain(last) {
        match piece {
            Piece::Call(_) => calls.push(String::new()),
            Piece::Arguments(delta) => *calls.last_mut().unwrap() += &delta,
            _ => {}
        }
    }
    for arguments in calls {
        assert!(serde_json::from_str::<serde::de::IgnoredAny>(&arguments).is_ok(), "{arguments:?}");
    }
});
