use lowbeam_text::{Constraint, Reader, RenderOptions, ToolChoice};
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
<tools>[{"type": "function", "function": {"name": "now", "description": "Does it.", "parameters": {"type": "object", "properties": {}}}}]</tools>

To call them, reply with nothing but a JSON list, in this format:
<tool_call>[{"name": "function_name", "arguments": {"key": "value"}}]</tool_call>
If you need no function, or have the results already, answer in plain words.

Hot?[assistant]<tool_call>[{"name": "weather", "arguments": {}}]</tool_call>[user]<tool_response>
Cold.
</tool_response>
<tool_response>
Cold.
</tool_response>
Now answer in plain words, or make a different call if one is needed.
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
    for calls in [json!([3]), json!([{"function": "f"}]), json!([{"function": {}}])] {
        assert_refused(model.prompt(&[json!({"role": "assistant", "tool_calls": calls})]), "function.name");
    }
    let forgetful = template("hermes").replace("if tools", "if tools and messages[0].role == 'user'");
    model = Model::new(&forgetful, true);
    model.tools = tools(ToolChoice::Auto);
    assert_refused(model.prompt(&[json!({"role": "system", "content": "Hi"})]), "leaves it out");
}

#[test]
fn broken_arguments_are_rendered_as_they_are() {
    for family in FAMILIES {
        let mut model = Model::new(&template(family), true);
        model.tools = tools(ToolChoice::Auto);
        for broken in [r#"{"city": "Os"#, "[1]"] {
            let prompt = model.prompt(&history(broken.into(), "No.")).unwrap().0.text;
            assert!(prompt.contains(broken), "{prompt}");
            assert_eq!(prompt.contains("unparsed"), family == "xml", "{prompt}");
        }
    }
}

/// Each message's text is its role's first letter and its place.
fn folded(refusal: &str, roles: &[&str]) -> String {
    let template = format!(
        "{{% for m in messages %}}{{% if {refusal} %}}{{{{ raise_exception('no') }}}}{{% endif %}}\
         [{{{{ m.role }}}}]{{{{ m.content }}}}{{% endfor %}}"
    );
    let message = |(at, role): (usize, &&str)| json!({"role": role, "content": format!("{}{at}", &role[..1])});
    let messages: Vec<Value> = roles.iter().enumerate().map(message).collect();
    Model::new(&template, true).prompt(&messages).unwrap().0.text.replace("\n\n", "+")
}

#[test]
fn messages_are_folded_only_where_the_template_needs_it() {
    let roles = ["system", "developer", "user", "user", "system", "assistant", "assistant", "system", "user"];
    let all = "[system]s0[system]d1[user]u2[user]u3[system]s4[assistant]a5[assistant]a6[system]s7[user]u8";
    assert_eq!(folded("false", &roles), all);
    let one_system = "m.role == 'system' and not loop.first";
    assert_eq!(folded(one_system, &roles), "[system]s0+d1[user]u2[user]u3+s4[assistant]a5[assistant]a6[user]s7+u8");
    let in_turn = "m.role != ['user', 'assistant'][loop.index0 % 2]";
    assert_eq!(folded(in_turn, &roles), "[user]s0+d1+u2+u3+s4[assistant]a5+a6[user]s7+u8");
    assert_eq!(folded(in_turn, &["assistant", "user"]), "[user][assistant]a0[user]u1");
}

#[test]
fn a_system_message_that_the_template_would_drop_is_kept_in_its_place() {
    let dropping = template("xml").replace("in messages", "in messages if m.role != 'system' or m == messages[0]");
    let mut model = Model::new(&dropping, true);
    model.tools = tools(ToolChoice::Auto);
    let mut messages = history(json!({"city": "Oslo"}), "Cold.");
    let before = model.prompt(&messages[..1]).unwrap().0.text;
    messages.push(json!({"role": "system", "content": "Be brief."}));
    let after = model.prompt(&messages).unwrap().0.text;
    assert!(after.starts_with(&before) && after.contains("Cold.\n\nBe brief."), "{after}");
}

#[test]
fn a_system_prompt_that_the_template_shows_only_with_a_question_outlasts_a_call() {
    let forgetful =
        template("hermes").replace("in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'");
    let model = Model::new(&forgetful, true);
    let messages = [vec![json!({"role": "system", "content": "Be brief."})], history(json!({}), "Cold.")].concat();
    assert!(model.prompt(&messages[..2]).unwrap().0.text.contains("system\nBe brief."));
    assert!(model.prompt(&messages).unwrap().0.text.contains("user\nBe brief.\n\nHot?"));
}

#[test]
fn an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes() {
    let picky = "{% if reasoning_effort is defined and reasoning_effort not in ['low', 'high'] %}\
        {{ raise_exception('no') }}{% endif %}({{ reasoning_effort }})";
    let model = Model::new(picky, true);
    for (asked, given) in [("high", "(high)"), ("max", "(high)"), ("minimal", "(low)"), ("unheard of", "()")] {
        let variables = [("reasoning_effort".into(), asked.into())].into_iter().collect();
        let options = RenderOptions { variables, ..RenderOptions::default() };
        let prompt = model.template.converse(&model.tokenizer, &[user("Hi")], &model.tools, &options).unwrap().0;
        assert_eq!(prompt.text, given);
    }
}

#[test]
fn a_prefilled_answer_goes_on_from_its_last_character() {
    let model = Model::new(&(template("plain").replace("m.content", "m.content | trim") + "{# <think> #}"), true);
    let options = RenderOptions { add_generation_prompt: true, continue_final_message: true, ..Default::default() };
    let continued =
        |last: Value| model.template.converse(&model.tokenizer, &[user("Hi"), last], &model.tools, &options);
    let assistant = |text: &str| json!({"role": "assistant", "content": text});
    let opening = model.prompt(&[user("Hi")]).unwrap().0.text;
    for text in ["", "It is ", "{\"a\": \"<|im_end|>"] {
        let prompt = continued(assistant(text)).unwrap().0;
        assert_eq!(prompt.text, format!("{opening}{text}"));
        assert_eq!(prompt.ids.iter().filter(|&&id| model.tokenizer.is_control(id)).count(), 3);
    }
    assert_refused(continued(user("So?")), "the assistant's");

    let object = Constraint::Schema(json!({"type": "object", "required": ["a"]}));
    let reader = |text| Reader::new(model.tokenizer.clone(), &[], &[], continued(assistant(text))?.1, Some(&object));
    let mut begun = reader("{\"a\": ").unwrap();
    "1}".bytes().for_each(|byte| drop(begun.push(model.token_of(byte)).unwrap()));
    begun.end().unwrap();
    assert_refused(reader("Sure"), "not the start");
}
