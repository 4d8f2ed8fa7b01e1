//! Speculative decoding changes no token.

use crate::{all_tokens, fixture, warm};
use lowbeam::{Constraint, Draft, ErrorKind, GenerateOptions, Model};
use std::path::Path;

const PROMPT: &str = "The ferry leaves at seven. The ferry leaves at nine. The ferry";

fn load(path: &Path, draft: Draft) -> Model {
    Model::builder().deterministic(true).draft(draft).load(path).unwrap()
}

/// The tokens of answers with several kinds of options. They are made together, and then one by one.
fn answers(model: &Model) -> Vec<Vec<u32>> {
    let greedy = GenerateOptions::greedy().max_tokens(120).ignore_eos(true);
    let pattern = greedy.clone().ignore_eos(false).constraint(Constraint::regex("(ferry [0-3]{2} )+"));
    let options = [greedy.clone(), warm(60).temperature(0.3), greedy.repetition_penalty(1.1).logprobs(2), pattern];
    let start = |options| model.complete(PROMPT, options).unwrap();
    let together = options.each_ref().map(start);
    together.into_iter().chain(options.iter().map(start)).map(all_tokens).collect()
}

#[test]
fn each_kind_of_draft_leaves_the_answers_as_they_are() {
    let hybrid = fixture("draft_head/qwen3_5_mtp");
    let llama = fixture("hf/llama");
    let cases = [
        (&hybrid, Draft::Auto, None),
        (&fixture("draft_head/qwen4_mtp"), Draft::Auto, None),
        (&fixture("draft_head/glm4_moe_mtp"), Draft::Auto, None),
        (&fixture("draft_head/glm4_moe_lite_mtp"), Draft::Auto, None),
        (&llama, Draft::Lookup, Some("lora/llama-plain")),
        (&llama, Draft::Model(hybrid.clone()), None),
        (&fixture("hf/gemma4"), Draft::Lookup, Some("lora/gemma4-plain")),
        (&fixture("hf/gpt_oss"), Draft::Lookup, None),
        (&fixture("hf/nemotron_h"), Draft::Lookup, Some("lora/nemotron_h-plain")),
        (&fixture("hf/deepseek_v3"), Draft::Lookup, Some("lora/deepseek_v3-plain")),
        (&fixture("hf/qwen3_5"), Draft::Model(hybrid.clone()), Some("lora/qwen3_5-plain")),
    ];
    for (path, draft, skill) in cases {
        let plain = load(path, Draft::Off);
        let drafted = load(path, draft.clone());
        let with_skill = |model: &Model| skill.map_or(model.clone(), |skill| model.skill(fixture(skill)).unwrap());
        assert_eq!(answers(&with_skill(&drafted)), answers(&with_skill(&plain)), "{draft:?}");
        assert_eq!(plain.activity().drafted_tokens, 0);
        assert!(drafted.activity().drafted_tokens > 0, "{draft:?}");
    }
}

#[test]
fn a_head_that_is_not_there_is_refused() {
    let error = Model::builder().draft(Draft::Mtp).load(fixture("hf/llama")).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidOption && error.to_string().contains("no multi-token"), "{error}");
}
