//! A user's message, a zero byte, and a chat template.
#![no_main]

use lowbeam_fuzz::*;
use lowbeam_text::{ChatTemplate, Tokenizer};
use std::sync::LazyLock;

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| Tokenizer::new(&LLAMA.text).unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (text, source) = halves(data);
    if let Ok(Some(template)) = ChatTemplate::new(&with_template(&String::from_utf8_lossy(source)), &TOKENIZER) {
        let messages = [serde_json::json!({ "role": "user", "content": String::from_utf8_lossy(text) })];
        let _ = template.converse(&TOKENIZER, &messages, &tools(), &for_an_answer());
    }
});
