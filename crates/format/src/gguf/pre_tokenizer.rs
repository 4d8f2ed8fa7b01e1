//! Finds the pre-tokenizer of a GGUF that names none. Old files lack the key, and Ollama's converter writes `default`
//! for any pre-tokenizer that it does not know.

use crate::GgufVocabulary;

/// The name of a pre-tokenizer of llama.cpp's that no model was trained with.
const DEFAULT: &str = "default";
const DEFAULT_NOTE: &str = "the file names llama.cpp's default pre-tokenizer, which is seldom the model's own, so the \
                            answers may suffer; get a newer conversion of the model";
/// A token that only Llama 3's vocabulary has at this id.
const LLAMA3_TOKEN: (usize, &str) = (128_009, "<|eot_id|>");

/// Names the pre-tokenizer of a byte-level vocabulary, if the model shows which it is. Otherwise a file that asks for
/// the default gets that, with the note that this returns, and one that names none is later refused.
pub(super) fn name_if_unnamed(vocabulary: &mut GgufVocabulary, architecture: &str) -> Option<String> {
    let is_named = vocabulary.pre.as_deref().is_some_and(|name| !name.is_empty() && name != DEFAULT);
    if vocabulary.model != "gpt2" || is_named {
        return None;
    }
    let (llama3_id, llama3_text) = LLAMA3_TOKEN;
    let name = match architecture {
        _ if vocabulary.tokens.get(llama3_id).is_some_and(|token| token == llama3_text) => "llama-bpe",
        "qwen2" | "qwen3" | "qwen3moe" | "qwen3next" | "qwen2vl" | "qwen25vl" | "qwen3vl" | "qwen3vlmoe" => "qwen2",
        "qwen35" | "qwen35moe" => "qwen35",
        "gpt2" => "gpt-2",
        "gpt-oss" | "gptoss" => "gpt-4o",
        "glm4moelite" => "glm4",
        "lfm2" | "lfm2moe" => "lfm2",
        "mistral3" | "nemotron_h" | "nemotron_h_moe" | "nemotron_h_omni" => "tekken",
        _ => return vocabulary.pre.as_deref().is_some_and(|name| name == DEFAULT).then(|| DEFAULT_NOTE.into()),
    };
    vocabulary.pre = Some(name.into());
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_never_guessed() {
        let mut llama3_tokens = vec![String::new(); LLAMA3_TOKEN.0];
        llama3_tokens.push(LLAMA3_TOKEN.1.into());
        for (pre, architecture, tokens, expected) in [
            (None, "llama", llama3_tokens.clone(), Some("llama-bpe")),
            (Some("smaug-bpe"), "llama", llama3_tokens, Some("smaug-bpe")),
            (Some("default"), "qwen3", Vec::new(), Some("qwen2")),
            (Some(""), "qwen35", Vec::new(), Some("qwen35")),
            (Some("default"), "gptoss", Vec::new(), Some("gpt-4o")),
            (Some("default"), "nemotron_h_moe", Vec::new(), Some("tekken")),
            (Some("default"), "llama", Vec::new(), Some("default")),
            (None, "llama", Vec::new(), None),
        ] {
            let pre = pre.map(String::from);
            let mut vocabulary = GgufVocabulary { model: "gpt2".into(), pre, tokens, ..GgufVocabulary::default() };
            let note = name_if_unnamed(&mut vocabulary, architecture);
            assert_eq!(vocabulary.pre.as_deref(), expected);
            assert_eq!(note.is_some(), expected == Some(DEFAULT));
        }
    }
}
