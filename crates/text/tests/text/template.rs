//! Chat templates: agreement with transformers, errors, and the limits on an untrusted template.

use std::path::Path;

use lowbeam_format::{Checkpoint, TextAssets};
use lowbeam_text::{ChatTemplate, RenderOptions, Tokenizer};
use serde_json::{Value, json};

use crate::{CASES, assert_refused, assets, case, render, typed, user};

/// Renders `template` with one message from the user.
fn render_text(template: &str) -> lowbeam_text::Result<String> {
    render(&assets(&case("gpt-2")), template, &[user("a")], &RenderOptions::default()).map(|prompt| prompt.text)
}

#[test]
fn text_and_ids_are_those_of_transformers() {
    let recorded = &CASES["templates"];
    let assets = assets(&case("gpt-2"));
    let variables = typed(&json!({"value": recorded["value"]}));
    let options = RenderOptions {
        add_generation_prompt: true,
        tools: typed(&recorded["tools"]),
        variables,
        ..Default::default()
    };
    for case in recorded["cases"].as_array().unwrap() {
        let template = case["template"].as_str().unwrap();
        let prompt = render(&assets, template, recorded["messages"].as_array().unwrap(), &options).expect(template);
        assert_eq!(prompt.text, case["text"], "{template}");
        assert_eq!(json!(prompt.ids), case["ids"], "{template}");
    }
}

#[test]
fn the_fixtures_give_their_recorded_prompts() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    for (model, family) in [("hf/llama", "llama"), ("gguf/llama-f16.gguf", "llama"), ("hf/qwen3_5", "qwen3_5")] {
        let expected = std::fs::read(fixtures.join("hf").join(family).join("expected.json")).unwrap();
        let expected: Value = serde_json::from_slice(&expected).unwrap();
        let assets = Checkpoint::open(&fixtures.join(model)).unwrap().text;
        let options = RenderOptions { add_generation_prompt: true, ..RenderOptions::default() };
        let template = assets.chat_template.as_ref().unwrap();
        let prompt = render(&assets, template, expected["messages"].as_array().unwrap(), &options).unwrap();
        assert_eq!(json!(prompt.text), expected["prompt"]);
        assert_eq!(json!(prompt.ids), expected["input_ids"]);
    }
}

#[test]
fn a_template_that_writes_bos_gives_exactly_one() {
    for (name, add_bos) in ["gpt-2", "llama-bpe", "llama"].into_iter().flat_map(|name| [(name, true), (name, false)]) {
        let assets = TextAssets { add_bos: Some(add_bos), ..assets(&case(name)) };
        let tokenizer = Tokenizer::new(&assets).unwrap();
        let prompt = render(&assets, "{{ bos_token }}{{ messages[0].content }}", &[user("<s>a")], &Default::default());
        let ids = prompt.unwrap().ids;
        assert_eq!(tokenizer.bytes(ids[0]), b"<s>");
        assert!(!ids[1..].contains(&ids[0]));
        assert_eq!(tokenizer.encode_raw("<s>").unwrap(), ids[..1]);
        assert_eq!(tokenizer.bos().is_some(), add_bos || name != "gpt-2");
    }
}

#[test]
fn special_tokens_come_from_their_ids_where_their_text_is_not_stored() {
    let assets =
        TextAssets { bos_id: Some(1), eos_ids: vec![2, 0], special_tokens: [].into(), ..assets(&case("llama")) };
    assert_eq!(render(&assets, "{{ bos_token + eos_token }}", &[user("")], &Default::default()).unwrap().ids, [1, 2]);
}

#[test]
fn tools_choose_the_tool_template() {
    let mut assets = assets(&case("gpt-2"));
    let mut tokenizer = Tokenizer::new(&assets).unwrap();
    assert!(ChatTemplate::new(&assets, &mut tokenizer).unwrap().is_none());
    assets.named_templates.insert("tool_use".into(), "tools".into());
    assert_refused(ChatTemplate::new(&assets, &mut tokenizer), "no default");
    for (tools, expected) in [(None, "plain"), (Some(vec![json!({})]), "tools")] {
        let options = RenderOptions { tools, ..RenderOptions::default() };
        assert_eq!(render(&assets, "plain", &[user("a")], &options).unwrap().text, expected);
    }
}

#[test]
fn the_clock_gives_a_date() {
    let date = render_text("{{ strftime_now('%Y %d %b') }}").unwrap();
    assert!(date.len() == 11 && date[..4].parse::<u32>().unwrap() >= 2025, "{date}");
}

#[test]
fn broken_templates_and_conversations_are_errors() {
    assert_refused(render_text("\n{% for m in messages %}{{ m"), "broken at line 2");
    assert_refused(render_text("{% set a = %}{{ 'a }}"), "broken");
    assert_refused(render_text("{% include 'other' %}"), "include");
    assert_refused(render_text("{{ messages | harbour }}"), "harbour");
    assert_refused(
        render_text("{{ raise_exception('Roles must\nalternate') }}"),
        "refuses the conversation: Roles must alternate",
    );
    assert_refused(render_text("{{ strftime_now('%Q') }}"), "%Q");

    let assets = assets(&case("gpt-2"));
    let options = RenderOptions::default();
    assert_refused(render(&assets, "", &[], &options), "no messages");
    assert_refused(render(&assets, "", &[user("a"), json!("b")], &options), "message 2");
    let nested = (0..200).fold(json!(1), |inner, _| json!([inner]));
    assert_refused(render(&assets, "", &[user(nested)], &options), "nest");
}

#[test]
fn runaway_templates_meet_a_limit() {
    let in_loop =
        |step: &str| format!("{{% set n = namespace(x=['a']) %}}{{% for _ in range(999) %}}{step}{{% endfor %}}");
    for (template, words) in [
        ("a".repeat(2_000_000), "KiB"),
        (format!("{{{{ a{} }}}}", ".a".repeat(50_000)), "tag of over"),
        (format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(9999)), "elifs"),
        (format!("{{{{ {} }}}}", "(".repeat(1000)), "recursion"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion"),
        ("{{ 'x' * 2000000000 }}".into(), "limit of work"),
        ("{{ '{:2000000000}'.format(1) }}".into(), "limit of work"),
        ("{{ [[1]] | tojson(indent=2000000000) }}".into(), "indent"),
        (in_loop("{% for _ in range(99999) %}{% endfor %}"), "limit of work"),
        (in_loop("{% set n.x = [n.x] %}"), "nests"),
        (in_loop("{% set n.x = n %}"), "nests"),
        (in_loop("{% set n.x = [n.x, n.x] %}"), "limit of work"),
        ("{% macro f(a, b) %}{{ a == b }}{{ f([a, a], [b, b]) }}{% endmacro %}{{ f(1, 1) }}".into(), "limit of work"),
        ("{% for a in [1] recursive %}{{ loop([[a, a]]) }}{% endfor %}".into(), "limit of work"),
        ("{% for a in [[a, a]] %}".repeat(40) + &"{% endfor %}".repeat(40), "limit of work"),
        ("{% with a = [a, a] %}".repeat(40) + &"{% endwith %}".repeat(40), "limit of work"),
    ] {
        // The probes of a new template ask for the generation prompt, and would each run into the same limit.
        assert_refused(render_text(&format!("{{% if not add_generation_prompt %}}{template}{{% endif %}}")), words);
    }
    // A probe meets the limit too.
    assert_refused(render_text("{{ 'x' * 2000000000 }}"), "limit of work");
    // The longest chains that are allowed fit a thread's stack.
    assert_eq!(render_text(&format!("{{{{ {}1 }}}}", "not ".repeat(1022))).unwrap(), "True");
    assert_eq!(render_text(&format!("{{{{ {}1 }}}}", "- ".repeat(1022))).unwrap(), "1");
    let elifs = "{% elif a %}".repeat(256);
    assert_eq!(render_text(&format!("{{% if a %}}{elifs}{{% else %}}b{{% endif %}}")).unwrap(), "b");
}
