//! Tests of tokenizers, chat templates, constrained decoding and the parsing of answers.
//!
//! Expected values come from transformers and sentencepiece, by way of `data/make_cases.py`.

mod answer;
mod call_forms;
mod channels;
mod constraint;
mod controls;
mod conversation;
mod family_templates;
mod gbnf;
mod history;
mod images;
mod infill;
mod model;
mod pre_tokenizers;
mod qwen4;
mod spellings;
mod stream;
mod syntaxes;
mod template;
mod tokenizer;

use std::sync::LazyLock;

use lowbeam_format::{TextAssets, Vocabulary};
use lowbeam_text::{ChatTemplate, Prompt, RenderOptions, Result, Tokenizer};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

static CASES: LazyLock<Value> = LazyLock::new(|| serde_json::from_str(include_str!("../data/cases.json")).unwrap());

fn typed<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

/// Returns the recorded tokenizer case of this name. The cases of a family share one vocabulary and one list of merges,
/// which are stored once and are put back into the case's `tokenizer.json` here.
fn case(name: &str) -> Value {
    for family in [&CASES["byte_level"], &CASES["pieces"]] {
        let cases = family["cases"].as_array().unwrap();
        if let Some(case) = cases.iter().find(|case| case["name"] == name) {
            let mut case = case.clone();
            for key in ["vocab", "merges"] {
                case["file"]["model"][key] = family[key].clone();
            }
            return case;
        }
    }
    panic!("no case is named {name}");
}

/// Returns what a checkpoint with the tokenizer of `case` would hold.
fn assets(case: &Value) -> TextAssets {
    TextAssets {
        vocabulary: Some(Vocabulary::Json(case["file"].to_string())),
        special_tokens: ["bos_token", "eos_token"].map(|name| (name.into(), typed(&case["config"][name]))).into(),
        tokenizer_config: case["config"].clone(),
        ..TextAssets::default()
    }
}

fn tokenizer(name: &str) -> Tokenizer {
    Tokenizer::new(&assets(&case(name))).unwrap()
}

fn render(assets: &TextAssets, template: &str, messages: &[Value], options: &RenderOptions) -> Result<Prompt> {
    let mut tokenizer = Tokenizer::new(assets)?;
    let assets = TextAssets { chat_template: Some(template.into()), ..assets.clone() };
    ChatTemplate::new(&assets, &mut tokenizer)?.unwrap().render(&tokenizer, messages, options)
}

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

/// Asserts that `result` is an error of one line that contains `words`.
#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = result.err().unwrap_or_else(|| panic!("no error about {words}")).to_string();
    assert!(message.contains(words) && !message.contains('\n'), "{message:?} does not say {words:?} in one line");
}
