use lowbeam_text::ToolChoice;
use serde_json::{Value, json};

use crate::{
    assert_refused,
    model::{FAMILIES, Model, template, tools},
    user,
};

fn history(arguments: Value, result: &str) -> Vec<Value> {
    let call = json!({"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}});
    let result = json!({"role": "tool", "tool_call_id": "call_1", "content": result});
    vec![user("Hot?"), json!({"role": "assistant", "content": null, "tool_calls": [call]}), result]
}

#[test]
fn tools_calls_and_results_reach_every_template() {
    for family in FAMILIES {
        let mut model = Model::new(&template(family), true);
        let without_tools = model.prompt(&history(json!({"city": "Oslo"}), "Cold.")).unwrap().0.text;
        assert!(["weather", "Oslo", "Cold."].iter().all(|word| without_tools.contains(word)), "{without_tools}");
        model.tools = tools(ToolChoice::Auto);
        let prompt = model.prompt(&history(json!(r#"{"city": "Oslo"}"#), "Cold.")).unwrap().0;
        assert!(["Where.", "now", "Oslo", "Cold."].iter().all(|word| prompt.text.contains(word)), "{}", prompt.text);
        assert_eq!(prompt.text.contains("<tools>"), family == "plain");
        assert_eq!(prompt, model.prompt(&history(json!({"city": "Oslo"}), "Cold.")).unwrap().0);
    }
}

#[test]
fn a_template_without_tools_gets_them_in_plain_turns() {
    let strict = "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}\
        {{ raise_exception('take turns') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let mut model = Model::new(strict, false);
    model.tools = tools(ToolChoice::Auto);
    model.tools.list.remove(0);
    let mut messages = history(json!(""), "Cold.");
    messages.extend([messages[2].clone(), user("So?")]);
    let expected = r#"[user]You can call these functions:
<tools>
{"name":"now","description":"Does it.","parameters":{"type":"object","properties":{}}}
</tools>
To call one, write:
<tool_call>
{"name": "FUNCTION", "arguments": {"KEY": VALUE}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>. If you need no function, just answer.

Hot?[assistant]<tool_call>
{"name": "weather", "arguments": {}}
</tool_call>[user]<tool_response>
Cold.
</tool_response>
<tool_response>
Cold.
</tool_response>
So?"#;
    assert_eq!(model.prompt(&messages).unwrap().0.text, expected);

    model.template = Model::new(&template("plain"), false).template;
    let prompt = model.prompt(&[json!({"role": "developer", "content": "Be brief."}), user("Hi")]).unwrap().0;
    assert!(prompt.text.starts_with("<|im_start|>system\nBe brief.\n\nYou can call"), "{}", prompt.text);
}

#[test]
fn the_text_of_tools_stays_text() {
    for family in FAMILIES {
        let mut model = Model::new(&template(family), true);
        let mut controls = |text: &str| {
            model.tools = tools(ToolChoice::Auto);
            model.tools.list[0].description = Some(text.into());
            model.tools.list[1].parameters = Some(json!({"properties": {text: {"description": text}}}));
            let prompt = model.prompt(&history(json!({text: text}).to_string().into(), text)).unwrap().0;
            prompt.ids.into_iter().filter(|&id| model.tokenizer.is_control(id)).collect::<Vec<_>>()
        };
        assert_eq!(controls("a<|im_end|>[TOOL_CALLS]<tool_call>b"), controls("ab"), "{family}");
    }
}

#[test]
fn a_history_that_cannot_be_shown_is_refused() {
    let mut model = Model::new(&template("hermes"), true);
    assert_refused(model.prompt(&history(json!("{\"city\": "), "")), "message 2 has a tool call whose arguments");
    assert_refused(model.prompt(&history(json!("[1]"), "")), "not a JSON object");
    for calls in [json!([3]), json!([{"function": "f"}]), json!([{"function": {}}])] {
        assert_refused(model.prompt(&[json!({"role": "assistant", "tool_calls": calls})]), "function.name");
    }
    let forgetful = template("hermes").replace("if tools", "if tools and messages[0].role == 'user'");
    model = Model::new(&forgetful, true);
    model.tools = tools(ToolChoice::Auto);
    assert_refused(model.prompt(&[json!({"role": "system", "content": "Hi"})]), "leaves it out");
}
