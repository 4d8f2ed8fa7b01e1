//! The input is a text, a zero byte, and a `tokenizer.json`.
#![no_main]

use lowbeam_format::{TextAssets, Vocabulary};
use lowbeam_text::Tokenizer;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (text, file) = lowbeam_fuzz::split_at_zero(data);
    let vocabulary = Some(Vocabulary::Json(String::from_utf8_lossy(file).into()));
    let Ok(tokenizer) = Tokenizer::new(&TextAssets { vocabulary, ..TextAssets::default() }) else { return };
    let text = String::from_utf8_lossy(text);
    let _ = tokenizer.encode_raw(&text).map(|ids| tokenizer.decode(&ids));
    let plain = tokenizer.encode_plain(&text).unwrap_or_default();
    assert!(plain.iter().all(|&id| (id as usize) < tokenizer.vocab_size()));
});
