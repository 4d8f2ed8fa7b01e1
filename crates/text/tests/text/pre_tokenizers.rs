//! GGUF's named pre-tokenizers against llama.cpp, by way of `data/make_pre_tokenizers.py`.

use lowbeam_format::{GgufVocabulary, TextAssets, Vocabulary};
use lowbeam_text::Tokenizer;
use serde::Deserialize;

#[derive(Deserialize)]
struct Record {
    texts: Vec<String>,
    /// The names that got the texts with ASCII in lower case.
    blind_to_case: Vec<String>,
    tokens: Vec<String>,
    merges: Vec<String>,
    cases: Vec<Case>,
}

/// The names under which llama.cpp gives the same ids, and those ids for each text.
#[derive(Deserialize)]
struct Case {
    names: Vec<String>,
    ids: Vec<Vec<u32>>,
}

impl Record {
    fn assets(&self, name: &str) -> TextAssets {
        let vocabulary = GgufVocabulary {
            model: "gpt2".into(),
            pre: Some(name.into()),
            tokens: self.tokens.clone(),
            merges: self.merges.clone(),
            ..GgufVocabulary::default()
        };
        TextAssets { vocabulary: Some(Vocabulary::Gguf(vocabulary)), bos_id: Some(0), ..TextAssets::default() }
    }

    fn assert_gives(&self, assets: &TextAssets, case: &Case, name: &str) {
        let tokenizer = Tokenizer::new(assets).unwrap_or_else(|error| panic!("{name}: {error}"));
        let spelled = |ids: &[u32]| ids.iter().map(|&id| &*self.tokens[id as usize]).collect::<Vec<_>>().join(" ");
        for (text, ids) in self.texts.iter().zip(&case.ids) {
            let is_lower_case = self.blind_to_case.iter().any(|blind| blind == name);
            let text = if is_lower_case { text.to_ascii_lowercase() } else { text.clone() };
            assert_eq!(spelled(&tokenizer.encode_raw(&text).unwrap()), spelled(ids), "{name}");
        }
    }
}

#[test]
fn every_name_gives_the_ids_of_llama_cpp_also_after_a_conversion() {
    let record: Record = serde_json::from_str(include_str!("../data/pre_tokenizers.json")).unwrap();
    assert!(record.cases.len() >= 31, "the texts no longer tell the pre-tokenizers apart");
    for case in &record.cases {
        for name in &case.names {
            record.assert_gives(&record.assets(name), case, name);
        }
        let name = &case.names[0];
        record.assert_gives(&lowbeam_text::portable(&record.assets(name)).unwrap(), case, name);
    }
}
