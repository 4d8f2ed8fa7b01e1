//! Finds the pre-tokenizer of a GGUF that names none. Old files lack the key, and Ollama's converter writes `default`
//! for any pre-tokenizer that it does not know.

use crate::GgufVocabulary;

/// llama.cpp's pre-tokenizer for such files. It is that of no model.
const DEFAULT: &str = "default";
/// A token that only Llama 3's vocabulary has at this id.
const LLAMA3_TOKEN: (usize, &str) = (128_009, "<|eot_id|>");

/// Names the pre-tokenizer of a byte-level vocabulary. If it can only be guessed, this returns a note for the user.
pub(super) fn name_if_unnamed(vocabulary: &mut GgufVocabulary, architecture: &str) -> Option<String> {
    let is_named = vocabulary.pre.as_deref().is_some_and(|name| !name.is_empty() && name != DEFAULT);
    if vocabulary.model != "gpt2" || is_named {
        return None;
    }
    let (llama3_id, llama3_text) = LLAMA3_TOKEN;
    let name = match architecture {
        _ if vocabulary.tokens.get(llama3_id).is_some_and(|token| token == llama3_text) => "llama-bpe",
        "qwen2" | "qwen3" | "qwen3moe" => "qwen2",
        "qwen35" | "qwen35moe" => "qwen35",
        "gpt2" => "gpt-2",
        _ => DEFAULT,
    };
    vocabulary.pre = Some(name.into());
    (name == DEFAULT).then(|| {
        "the file does not name its pre-tokenizer, so text is split by llama.cpp's default, and the answers may \
         suffer; get a newer conversion of the model"
            .into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_guess_gets_a_note() {
        let mut llama3_tokens = vec![String::new(); LLAMA3_TOKEN.0];
        llama3_tokens.push(LLAMA3_TOKEN.1.into());
        for (pre, architecture, tokens, expected) in [
            (None, "llama", llama3_tokens.clone(), "llama-bpe"),
            (Some("smaug-bpe"), "llama", llama3_tokens, "smaug-bpe"),
            (Some("default"), "qwen3", Vec::new(), "qwen2"),
            (Some(""), "qwen35", Vec::new(), "qwen35"),
            (None, "llama", Vec::new(), "default"),
        ] {
            let pre = pre.map(String::from);
            let mut vocabulary = GgufVocabulary { model: "gpt2".into(), pre, tokens, ..GgufVocabulary::default() };
            let note = name_if_unnamed(&mut vocabulary, architecture);
            assert_eq!(vocabulary.pre.as_deref(), Some(expected));
            assert_eq!(note.is_some(), expected == DEFAULT);
        }
    }
}
