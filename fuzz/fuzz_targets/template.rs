//! A user's message, a zero byte, and a chat template.
#![no_main]

use lowbeam_fuzz::*;
use lowbeam_text::{ChatTemplate, Tokenizer};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (text, source) = halves(data);
    let mut tokenizer = Tokenizer::new(&LLAMA.text).unwrap();
    if let Ok(Some(template)) = ChatTemplate::new(&with_template(&String::from_utf8_lossy(source)), &mut tokenizer) {
        let messages = [serde_json::json!({ "role": "user", "content": String::from_utf8_lossy(text) })];
        let _ = template.converse(&tokenizer, &messages, &tools(), &for_an_answer());
    }
});
