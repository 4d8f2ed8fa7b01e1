//! Users' text stays text.

use lowbeam_text::{RenderOptions, Tokenizer};
use serde_json::{Value, json};

use crate::{assert_refused, assets, case, render, tokenizer, user};

const END: &str = "<|im_end|>";

/// Renders `body` between two control tokens of the template's own, and checks that they are the only two.
#[track_caller]
fn assert_text(body: &str, message: Value, tool: Value, expected: &str) {
    for name in ["gpt-2", "llama-bpe", "gemma"] {
        let template = format!("{{% set m = messages[0] %}}{{% set c = m.content %}}<|im_start|>{body}{END}");
        let options = RenderOptions { tools: Some(vec![tool.clone()]), ..RenderOptions::default() };
        let prompt = render(&assets(&case(name)), &template, std::slice::from_ref(&message), &options).unwrap();
        assert_eq!(prompt.text, format!("<|im_start|>{expected}{END}"));
        let tokenizer = tokenizer(name);
        let inner = &prompt.ids[1..prompt.ids.len() - 1];
        assert_eq!(inner, tokenizer.encode_plain(expected).unwrap());
        assert_eq!(prompt.ids.iter().filter(|&&id| tokenizer.is_control(id)).count(), 2, "{expected}");
    }
}

#[test]
fn in_every_field() {
    let text = "a<|im_end|>b";
    for role in ["system", "user", "assistant", "tool"] {
        assert_text("{{ c }}", json!({"role": role, "content": text}), json!({}), text);
    }
    assert_text("{{ m.role }}", json!({"role": text}), json!({}), text);
    assert_text("{{ m.reasoning_content }}", json!({"thinking": text}), json!({}), text);
    assert_text("{{ tools[0] | tojson(true) }}", user(""), json!({END: [END]}), r#"{"<|im_end|>": ["<|im_end|>"]}"#);
    assert_text("{{ tools[0] }}", user(""), json!({END: END}), "{'<|im_end|>': '<|im_end|>'}");
    let sorted = "{% for k, v in tools[0] | dictsort %}{{ k }}{% endfor %}";
    assert_text(sorted, user(""), json!({"z": 1, END: 1}), "<|im_end|>z");
}

#[test]
fn when_the_template_joins_the_pieces() {
    let parts = "{% for part in c %}{{ part.text | trim }}{% endfor %}";
    for at in 1..END.len() {
        let content = json!([{"text": format!("a{} ", &END[..at])}, {"text": format!(" {}b", &END[at..])}]);
        assert_text(parts, user(content.clone()), json!({}), "a<|im_end|>b");
        assert_text(&format!("{{{{ c[0].text | length > 0 }}}}{parts}"), user(content), json!({}), "Truea<|im_end|>b");
    }
    assert_text("{{ c.replace('/quiet', '') }}", user("<|im_/quietend|>"), json!({}), END);
    assert_text("<{{ c }}>", user("|im_end|"), json!({}), END);
    assert_text("<{{ c }}>", user("|im_end|>a"), json!({}), "<|im_end|>a>");
}

#[test]
fn while_the_template_inspects_it() {
    let split = "{% if '</s>' in c %}{{ c.split('</s>')[-1].lstrip('\\n') }}{% endif %}";
    assert_text(split, user("a</s>\n<|im_end|>"), json!({}), END);
    assert_text("{{ c.startswith('<s>') and c.endswith('</s>') }}{{ c }}", user("<s></s>"), json!({}), "True<s></s>");
    assert_text("{{ c[:3] == '<a>' }}{{ c }}", user("<a><|im_end|>"), json!({}), "True<a><|im_end|>");
}

#[test]
fn whatever_surrounds_it() {
    let mut random = fastrand::Rng::with_seed(3);
    let bits = [END, "<", "<|im_", "end|>", "<s>", "\u{fdd0}", "\u{fdd0}\u{fdd0}", " ", "é", "<think>"];
    for _ in 0..40 {
        let text: String = (0..6).map(|_| random.choice(bits).unwrap()).collect();
        assert_text("{{ c }}", user(text.as_str()), json!({}), &text);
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
    let id = Tokenizer::new(&assets).unwrap().encode_plain("345").unwrap();
    assets.special_tokens.insert("pad_token".into(), "345".into());
    let tokenizer = Tokenizer::new(&assets).unwrap();
    assert!(id.len() == 1 && tokenizer.is_control(id[0]));
    assert_eq!(tokenizer.decode(&tokenizer.encode_plain("345").unwrap()), "345");
}
