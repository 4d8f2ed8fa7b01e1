//! Qwen4's tiktoken vocabulary, against tiktoken by way of `data/make_tiktoken.py`, and its chat format.

use std::sync::LazyLock;

use lowbeam_format::{TextAssets, Vocabulary};
use lowbeam_text::{ChatTemplate, FamilyTemplate, RenderOptions, Result, Tokenizer, portable};
use serde_json::{Value, json};

use crate::{
    assert_refused,
    model::{Answer, MockModel, tool},
    typed, user,
};

static RECORD: LazyLock<Value> = LazyLock::new(|| serde_json::from_str(include_str!("../data/tiktoken.json")).unwrap());

fn assets() -> TextAssets {
    TextAssets {
        vocabulary: Some(Vocabulary::Tiktoken(typed(&RECORD["file"]))),
        model_type: Some("qwen4_moe".into()),
        tokenizer_config: json!({"added_tokens_decoder": RECORD["added_tokens_decoder"]}),
        ..TextAssets::default()
    }
}

/// What a converted file keeps.
fn converted() -> TextAssets {
    TextAssets { model_type: None, ..portable(&assets()).unwrap() }
}

fn prompt(assets: &TextAssets, messages: &[Value], variables: Value) -> Result<String> {
    let mut tokenizer = Tokenizer::new(assets)?;
    let template = ChatTemplate::new(assets, &mut tokenizer)?.unwrap();
    let tools = typed(&variables["tools"]);
    let options =
        RenderOptions { add_generation_prompt: true, tools, variables: typed(&variables), ..Default::default() };
    Ok(template.render(&tokenizer, messages, &options)?.text)
}

#[test]
fn the_ids_are_tiktokens_before_and_after_conversion() {
    for assets in [assets(), converted()] {
        let tokenizer = Tokenizer::new(&assets).unwrap();
        for (text, ids) in typed::<Vec<(String, Vec<u32>)>>(&RECORD["cases"]) {
            assert_eq!(tokenizer.encode_raw(&text).unwrap(), ids, "{text:?}");
            assert_eq!(ids.iter().flat_map(|&id| tokenizer.bytes(id)).collect::<Vec<_>>(), text.as_bytes());
        }
    }
}

#[test]
fn a_vocabulary_that_is_damaged_or_of_another_family_is_refused() {
    let file: String = typed(&RECORD["file"]);
    for (file, words) in [
        (format!("{file}not-base64 600"), "line 508 is not a token"),
        (format!("{file}enp6enp6 7"), "line 508 repeats"),
        (format!("{file}YQ== 600"), "line 508 repeats"),
        (format!("{file}enp6enp6 4000000000"), "past the limit"),
        (file.replacen("AA== 0\n", "", 1), "some bytes have no token"),
    ] {
        assert_refused(Tokenizer::new(&TextAssets { vocabulary: Some(Vocabulary::Tiktoken(file)), ..assets() }), words);
    }
    assert_refused(Tokenizer::new(&TextAssets { model_type: Some("llama".into()), ..assets() }), "splits text");
    assert_refused(Tokenizer::new(&TextAssets { tokenizer_config: Value::Null, ..assets() }), "added_tokens_decoder");
}

#[test]
fn the_prompt_states_the_effort_and_keeps_reasoning_unless_told_not_to() {
    let answer = json!({"role": "assistant", "content": " Noon. ", "reasoning_content": " Look it up. "});
    let messages = [json!({"role": "system", "content": "Be brief."}), user("When?"), answer, user("Where?")];
    for (variables, effort, kept, closing) in [
        (json!({}), "high", "Look it up.", ""),
        (json!({"reasoning_effort": "low", "preserve_thinking": false}), "low", "", ""),
        (json!({"enable_thinking": false}), "off", "Look it up.", "</think>"),
    ] {
        let expected = format!(
            "<|im_start|>system\nReasoning effort is set to {effort}.<|im_end|>\n\
             <|im_start|>system\nBe brief.<|im_end|>\n\
             <|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n<think>{kept}</think>Noon.<|im_end|>\n\
             <|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n<think>{closing}"
        );
        for assets in [assets(), converted()] {
            assert_eq!(prompt(&assets, &messages, variables.clone()).unwrap(), expected);
        }
    }
    assert_refused(prompt(&assets(), &messages, json!({"reasoning_effort": "medium"})), "reasoning effort");
}

#[test]
fn results_follow_the_order_of_their_calls_if_each_names_one() {
    let call = |id: &str, arguments: Value| json!({"id": id, "function": {"name": "tide", "arguments": arguments}});
    let calls = [call("a", json!({"port": "Hull", "days": [1, true]})), call("b", json!({}))];
    let result = |id: &str| json!({"role": "tool", "tool_call_id": id, "content": id});
    let tools = json!({"tools": [{"type": "function", "function": {"name": "tide"}}]});
    for (given, shown) in [(["b", "a"], ["a", "b"]), (["c", "a"], ["c", "a"])] {
        let answer = json!({"role": "assistant", "content": "", "tool_calls": calls});
        let text =
            prompt(&assets(), &[user("When?"), answer, result(given[0]), result(given[1])], tools.clone()).unwrap();
        let [first, second] = shown;
        let ending = format!(
            "<think></think><tool_call>\n<function=tide>\n<parameter=port>\nHull\n</parameter>\n<parameter=days>\n\
             [1, true]\n</parameter>\n</function>\n</tool_call><tool_call>\n<function=tide>\n</function>\n</tool_call>\
             <|im_end|>\n<|im_start|>tool\n{first}\n<|im_end|>\n<|im_start|>tool\n{second}\n<|im_end|>\n\
             <|im_start|>assistant\n<think>"
        );
        assert!(text.ends_with(&ending), "{text}");
        assert!(
            text.contains("<tools>\n{\"type\": \"function\", \"function\": {\"name\": \"tide\"}}\n</tools>"),
            "{text}"
        );
    }
}

#[test]
fn an_answer_begins_within_its_reasoning_and_its_calls_are_read() {
    let mut model = MockModel::new(FamilyTemplate::in_place_of_python(&assets()).unwrap().source, true);
    model.tools.list = vec![tool("tide", Some(json!({"properties": {"days": {"type": "integer"}}})))];
    let call = "<tool_call>\n<function=tide>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>";
    let answer = model.say(&format!("Look it up.</think>Wait.{call}{call}"));
    assert_eq!(answer, Some(Answer::of("Look it up.", "Wait.", &[("tide", r#"{"days": 2}"#); 2])));
}
