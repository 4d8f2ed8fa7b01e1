//! Only the template writes control tokens. Where a message or a tool spells one, it is tokenized as plain text.

use lowbeam_format::TextAssets;
use lowbeam_text::{ChatTemplate, RenderOptions, Tokenizer};
use serde_json::{Value, json};

use crate::{assert_refused, assets, case, render, tokenizer, user};

const END: &str = "<|im_end|>";

/// Renders `body` between two control tokens of the template's own, and checks that they are the only two.
/// In `body`, `m` is the message and `c` is its content.
#[track_caller]
fn assert_stays_text(body: &str, message: Value, tool: Value, expected: &str) {
    for name in ["gpt-2", "llama-bpe", "gemma"] {
        let template = format!("{{% set m = messages[0] %}}{{% set c = m.content %}}<|im_start|>{body}{END}");
        let options = RenderOptions { tools: Some(vec![tool.clone()]), ..RenderOptions::default() };
        let prompt = render(&assets(&case(name)), &template, std::slice::from_ref(&message), &options).unwrap();
        assert_eq!(prompt.text, format!("<|im_start|>{expected}{END}"));

        // Loading a template tells the tokenizer which tokens are the template's markers.
        let mut tokenizer = tokenizer(name);
        let template_only = TextAssets { chat_template: Some(template), ..TextAssets::default() };
        ChatTemplate::new(&template_only, &mut tokenizer).unwrap();
        let inner = &prompt.ids[1..prompt.ids.len() - 1];
        assert_eq!(inner, tokenizer.encode_plain(expected).unwrap());
        assert_eq!(prompt.ids.iter().filter(|&&id| tokenizer.is_control(id)).count(), 2, "{expected}");
    }
}

#[test]
fn in_every_field() {
    let text = "a<|im_end|>b";
    for role in ["system", "user", "assistant", "tool"] {
        assert_stays_text("{{ c }}", json!({"role": role, "content": text}), json!({}), text);
    }
    assert_stays_text("{{ m.role }}", json!({"role": text}), json!({}), text);
    assert_stays_text("{{ m.reasoning_content }}", json!({"thinking": text}), json!({}), text);
    assert_stays_text(
        "{{ tools[0] | tojson(true) }}",
        user(""),
        json!({END: [END]}),
        r#"{"<|im_end|>": ["<|im_end|>"]}"#,
    );
    assert_stays_text("{{ tools[0] }}", user(""), json!({END: END}), "{'<|im_end|>': '<|im_end|>'}");
    let sorted = "{% for k, v in tools[0] | dictsort %}{{ k }}{% endfor %}";
    assert_stays_text(sorted, user(""), json!({"z": 1, END: 1}), "<|im_end|>z");
}

#[test]
fn when_the_template_joins_the_pieces() {
    let parts = "{% for part in c %}{{ part.text | trim }}{% endfor %}";
    for split in 1..END.len() {
        let content = json!([{"text": format!("a{} ", &END[..split])}, {"text": format!(" {}b", &END[split..])}]);
        assert_stays_text(parts, user(content.clone()), json!({}), "a<|im_end|>b");
        assert_stays_text(
            &format!("{{{{ c[0].text | length > 0 }}}}{parts}"),
            user(content),
            json!({}),
            "Truea<|im_end|>b",
        );
    }
    assert_stays_text("{{ c.replace('/quiet', '') }}", user("<|im_/quietend|>"), json!({}), END);
    assert_stays_text("<{{ c }}>", user("|im_end|"), json!({}), END);
    assert_stays_text("<{{ c }}>", user("|im_end|>a"), json!({}), "<|im_end|>a>");
}

#[test]
fn while_the_template_inspects_it() {
    let split = "{% if '</s>' in c %}{{ c.split('</s>')[-1].lstrip('\\n') }}{% endif %}";
    assert_stays_text(split, user("a</s>\n<|im_end|>"), json!({}), END);
    assert_stays_text(
        "{{ c.startswith('<s>') and c.endswith('</s>') }}{{ c }}",
        user("<s></s>"),
        json!({}),
        "True<s></s>",
    );
    assert_stays_text("{{ c[:3] == '<a>' }}{{ c }}", user("<a><|im_end|>"), json!({}), "True<a><|im_end|>");
}

#[test]
fn whatever_surrounds_it() {
    let mut random = fastrand::Rng::with_seed(3);
    let fragments = [END, "<", "<|im_", "end|>", "<s>", "\u{fdd0}", "\u{fdd0}\u{fdd0}", " ", "é", "<think>"];
    for _ in 0..40 {
        let text: String = (0..6).map(|_| random.choice(fragments).unwrap()).collect();
        assert_stays_text("{{ c }}", user(text.as_str()), json!({}), &text);
    }
}

#[test]
fn a_template_may_build_its_own_from_a_role() {
    let message = json!({"role": "im_end"});
    let prompt = render(&assets(&case("gpt-2")), "<|{{ messages[0].role }}|>", &[message], &Default::default());
    assert_eq!(prompt.unwrap().ids, tokenizer("gpt-2").encode_raw(END).unwrap());
}

#[test]
fn text_that_cannot_be_followed_is_refused() {
    let template = "{{ messages[0].content | length }}{{ messages[0].content }}";
    assert_refused(render(&assets(&case("gpt-2")), template, &[user(END)], &Default::default()), "control token");
}

#[test]
fn merges_never_make_one() {
    let mut assets = assets(&case("llama-bpe"));
    let merged = Tokenizer::new(&assets).unwrap().encode_plain("345").unwrap();
    assets.special_tokens.insert("pad_token".into(), "345".into());
    let tokenizer = Tokenizer::new(&assets).unwrap();
    assert!(merged.len() == 1 && tokenizer.is_control(merged[0]));
    assert_eq!(tokenizer.decode(&tokenizer.encode_plain("345").unwrap()), "345");
}

/// Returns a tokenizer with `<|turn|>` and `<tool_response>`, a template that writes the first, and the ids of both.
/// Their `token_type` is "special", "added" or "normal".
fn with_markers(token_type: &str) -> (Tokenizer, ChatTemplate, [u32; 2]) {
    let mut case = case("qwen2");
    let first_id = tokenizer("qwen2").vocab_size() as u32;
    for (id, text) in (first_id..).zip(["<|turn|>", "<tool_response>"]) {
        if token_type == "normal" {
            case["file"]["model"]["vocab"][text] = id.into();
        } else {
            let token = json!({"id": id, "content": text, "special": token_type == "special"});
            case["file"]["added_tokens"].as_array_mut().unwrap().push(token);
        }
    }
    let template = "{% for m in messages %}{{ m.content }}{{ '<|' + 'turn|>' }}{% endfor %}";
    let assets = TextAssets { chat_template: Some(template.into()), ..assets(&case) };
    let mut tokenizer = Tokenizer::new(&assets).unwrap();
    let template = ChatTemplate::new(&assets, &mut tokenizer).unwrap().unwrap();
    (tokenizer, template, [first_id, first_id + 1])
}

#[test]
fn a_marker_is_one_token_from_the_template_and_none_from_a_user_however_it_is_typed() {
    for token_type in ["special", "added", "normal"] {
        let (tokenizer, template, markers) = with_markers(token_type);
        let spelled = "a<|turn|><tool_response>b";
        let messages =
            [user(spelled), json!({"role": "assistant", "content": "c"}), json!({"role": "tool", "content": spelled})];
        let (prompt, _) = template.converse(&tokenizer, &messages, &Default::default(), &Default::default()).unwrap();
        let counts = markers.map(|marker| prompt.ids.iter().filter(|&&id| id == marker).count());
        assert_eq!(counts, [3, 1], "{token_type}");
        assert!(tokenizer.is_eos(markers[0]) && !tokenizer.is_eos(markers[1]), "{token_type}");
    }
}

#[test]
fn a_system_prompt_may_teach_a_marker_that_is_not_special() {
    for (token_type, taught) in [("special", false), ("added", true)] {
        let (tokenizer, template, [turn, response]) = with_markers(token_type);
        let system = json!({"role": "system", "content": "<|turn|><tool_response>"});
        let ids = template.render(&tokenizer, &[system], &Default::default()).unwrap().ids;
        assert_eq!(ids.iter().filter(|&&id| id == turn).count(), 1);
        assert_eq!(ids.contains(&response), taught);
    }
}
