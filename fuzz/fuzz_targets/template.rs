//! The input is a user's message, a zero byte, and a chat template.
#![no_main]

use lowbeam_fuzz::*;
use lowbeam_text::{ChatTemplate, Tokenizer};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (text, source) = split_at_zero(data);
    let mut tokenizer = Tokenizer::new(&LLAMA.text).unwrap();
    let assets = with_template(&String::from_utf8_lossy(source));
    if let Ok(Some(template)) = ChatTemplate::new(&assets, &mut tokenizer) {
        let messages = [serde_json::json!({ "role": "user", "content": String::from_utf8_lossy(text) })];
        let _ = template.converse(&tokenizer, &messages, &tools(), &with_generation_prompt());
    }
});
