//! A syntax, and what the model writes. If the grammar allows all of it, every call's arguments must be JSON.
#![no_main]

use lowbeam_fuzz::*;
use lowbeam_text::{ChatTemplate, Form, Piece, Reader, Tokenizer};
use std::sync::{Arc, LazyLock};

static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(Tokenizer::new(&LLAMA.text).unwrap()));
static BYTES: LazyLock<[Option<u32>; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| (0..TOKENIZER.vocab_size() as u32).find(|&id| TOKENIZER.bytes(id) == [byte as u8]))
});
/// Each syntax with tools, and without.
static FORMS: LazyLock<Vec<Form>> = LazyLock::new(|| {
    let messages = [serde_json::json!({ "role": "user", "content": "Hi" })];
    let forms = CALLS.iter().flat_map(|(call, _)| {
        let mut tokenizer = Tokenizer::new(&LLAMA.text).unwrap();
        let template = ChatTemplate::new(&with_template(&template(call)), &mut tokenizer).unwrap().unwrap();
        [tools(), Default::default()].map(|tools| template.converse(&tokenizer, &messages, &tools, &for_an_answer()))
    });
    forms.map(|rendered| rendered.unwrap().1).collect()
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&form, text)) = data.split_first() else { return };
    let (form, stops) = (FORMS[form as usize % FORMS.len()].clone(), ["STOP", "é\n"].map(String::from));
    let (mut reader, mut pieces) = (Reader::new(TOKENIZER.clone(), &[], &stops, form, None).unwrap(), Vec::new());
    for id in text.iter().filter_map(|&byte| BYTES[byte as usize]) {
        let mut logits = vec![0.0; TOKENIZER.vocab_size()];
        if reader.mask(&mut logits).is_ok() && logits[id as usize] == 0.0 {
            // A call that no grammar has guided may break its schema.
            let Ok(more) = reader.push(id) else { return };
            pieces.extend(more);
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
            Piece::Arguments(more) => *calls.last_mut().unwrap() += &more,
            _ => {}
        }
    }
    for arguments in calls {
        assert!(serde_json::from_str::<serde::de::IgnoredAny>(&arguments).is_ok(), "{arguments:?}");
    }
});
