//! Every file in `tests/fixtures` gives its recorded results.

use crate::common::{Fixture, json, list};

#[test]
fn hugging_face_folders_in_both_spellings() {
    for name in list("hf", "") {
        let mut fixture = Fixture::open(&name);
        fixture.assert_results();
        fixture.name = format!("{name}/config.v5.json");
        fixture.checkpoint.config = json(&fixture.name);
        fixture.assert_results();
    }
}

#[test]
fn gguf_files() {
    for name in list("gguf", ".gguf") {
        Fixture::open(name.trim_end_matches(".gguf")).assert_results();
    }
}

#[test]
fn cmf_files() {
    for name in list("cmf", ".json") {
        let fixture = Fixture::open(name.trim_end_matches(".json"));
        match fixture.expected.get("base") {
            Some(_) => fixture.assert_refused(&["a skill, not a model"]),
            None => fixture.assert_results(),
        }
    }
}

#[test]
fn formats_agree_on_the_description() {
    for name in ["hf/qwen3_5", "gguf/qwen3_5-bf16", "cmf/qwen3_5-q4tp"] {
        let model = Fixture::open(name).model();
        assert_eq!((&*model.family, model.layers, model.hidden, model.context), ("qwen3_5", 4, 96, 512), "{name}");
    }
}

#[test]
fn what_is_skipped_is_reported() {
    let vision = "the vision tower";
    let mtp = "the multi-token prediction head";
    let cases: [(_, &[_]); _] = [
        ("hf/glm4_moe", &[mtp]),
        ("hf/muse_glimmer", &[vision]),
        ("hf/llama", &[]),
        ("hf/qwen3_5_moe", &[vision, mtp]),
        ("gguf/qwen3_5_moe-bf16", &[mtp]),
        ("hf/gemma3_wrapped", &[vision]),
        ("hf/gemma4", &[vision, "the audio tower"]),
        ("hf/gpt2", &["the attention masks"]),
        ("cmf/qwen3-skills", &[]),
    ];
    for (name, expected) in cases {
        let skipped = Fixture::open(name).model().skipped;
        assert_eq!(skipped.iter().map(|what| what.split(" (").next().unwrap()).collect::<Vec<_>>(), expected, "{name}");
    }
}
