//! How a conversation with tools is adapted to what each chat template can render.

use lowbeam_text::{Constraint, Reader, RenderOptions, ToolChoice};
use serde_json::{Value, json};

use crate::{
    assert_refused,
    model::{FAMILIES, MockModel, history, template, tools},
    user,
};

#[test]
fn tools_calls_and_results_reach_every_template() {
    for family in FAMILIES {
        let mut model = MockModel::new(&template(family), true);
        let without_tools = model.prompt(&history(json!({"city": "Oslo"}), "Cold.")).unwrap().text;
        assert!(["weather", "Oslo", "Cold."].iter().all(|word| without_tools.contains(word)), "{without_tools}");
        model.tools = tools(ToolChoice::Auto);
        let prompt = model.prompt(&history(json!(r#"{"city": "Oslo"}"#), "Cold.")).unwrap();
        assert!(["Where.", "now", "Oslo", "Cold."].iter().all(|word| prompt.text.contains(word)), "{}", prompt.text);
        assert_eq!(prompt.text.contains("<tools>"), family == "plain");
        assert_eq!(prompt, model.prompt(&history(json!({"city": "Oslo"}), "Cold.")).unwrap());
    }
}

#[test]
fn a_template_without_tools_gets_them_in_plain_turns() {
    let strict = "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}\
        {{ raise_exception('take turns') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let mut model = MockModel::new(strict, false);
    model.tools = tools(ToolChoice::Auto);
    model.tools.list.remove(0);
    let mut messages = history(json!(""), "Cold.");
    messages.extend([messages[2].clone(), user("So?")]);
    let listed = concat!(
        r#"[{"type": "function", "function": {"name": "now", "description": "Does it.", "#,
        r#""parameters": {"type": "object", "properties": {}}}}]"#,
    );
    let instructions_and_turns = r#"To call them, reply with nothing but a JSON list, in this format:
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
    let expected = format!("[user]You can call these functions:\n<tools>{listed}</tools>\n\n{instructions_and_turns}");
    assert_eq!(model.prompt(&messages).unwrap().text, expected);

    model.template = MockModel::new(&template("plain"), false).template;
    let prompt = model.prompt(&[json!({"role": "developer", "content": "Be brief."}), user("Hi")]).unwrap();
    assert!(prompt.text.starts_with("<|im_start|>system\nBe brief.\n\nYou can call"), "{}", prompt.text);
}

#[test]
fn the_text_of_tools_stays_text() {
    for family in FAMILIES {
        let mut model = MockModel::new(&template(family), true);
        let mut control_ids = |text: &str| {
            model.tools = tools(ToolChoice::Auto);
            model.tools.list[0].description = Some(text.into());
            model.tools.list[1].parameters = Some(json!({"properties": {text: {"description": text}}}));
            model.control_ids(&history(json!({text: text}).to_string().into(), text))
        };
        let markers =
            "a<|im_end|>[TOOL_CALLS]<tool_call><tool_call|></arg_value><|tool_call_end|><｜tool▁sep｜><|\"|>b";
        assert_eq!(control_ids(markers), control_ids("ab"), "{family}");
    }
}

#[test]
fn a_history_that_cannot_be_shown_is_refused() {
    let mut model = MockModel::new(&template("hermes"), true);
    for calls in [json!([3]), json!([{"function": "f"}]), json!([{"function": {}}])] {
        assert_refused(model.prompt(&[json!({"role": "assistant", "tool_calls": calls})]), "function.name");
    }
    let dropping = template("hermes").replace("if tools", "if tools and messages[0].role == 'user'");
    model = MockModel::new(&dropping, true);
    model.tools = tools(ToolChoice::Auto);
    assert_refused(model.prompt(&[json!({"role": "system", "content": "Hi"})]), "leaves it out");
}

#[test]
fn broken_arguments_are_rendered_as_they_are() {
    for family in FAMILIES {
        let mut model = MockModel::new(&template(family), true);
        model.tools = tools(ToolChoice::Auto);
        for broken in [r#"{"city": "Os"#, "[1]"] {
            let prompt = model.prompt(&history(broken.into(), "No.")).unwrap().text;
            assert!(prompt.contains(broken), "{prompt}");
            assert_eq!(
                prompt.contains("unparsed"),
                ["xml", "gemma", "glm", "minimax", "pythonic"].contains(&family),
                "{prompt}"
            );
        }
    }
}

/// Renders messages with `roles` in a template that raises an error for any message where `refusal` holds.
/// Each message's text is its role's first letter and its index. In the result, `+` joins messages that were merged.
fn folded(refusal: &str, roles: &[&str]) -> String {
    let template = format!(
        "{{% for m in messages %}}{{% if {refusal} %}}{{{{ raise_exception('no') }}}}{{% endif %}}\
         [{{{{ m.role }}}}]{{{{ m.content }}}}{{% endfor %}}"
    );
    let message = |(index, role): (usize, &&str)| json!({"role": role, "content": format!("{}{index}", &role[..1])});
    let messages: Vec<Value> = roles.iter().enumerate().map(message).collect();
    MockModel::new(&template, true).prompt(&messages).unwrap().text.replace("\n\n", "+")
}

#[test]
fn messages_are_folded_only_where_the_template_needs_it() {
    let roles = ["system", "developer", "user", "user", "system", "assistant", "assistant", "system", "user"];
    let unchanged = "[system]s0[system]d1[user]u2[user]u3[system]s4[assistant]a5[assistant]a6[system]s7[user]u8";
    assert_eq!(folded("false", &roles), unchanged);
    let one_system = "m.role == 'system' and not loop.first";
    assert_eq!(folded(one_system, &roles), "[system]s0+d1[user]u2[user]u3+s4[assistant]a5[assistant]a6[user]s7+u8");
    let alternating = "m.role != ['user', 'assistant'][loop.index0 % 2]";
    assert_eq!(folded(alternating, &roles), "[user]s0+d1+u2+u3+s4[assistant]a5+a6[user]s7+u8");
    assert_eq!(folded(alternating, &["assistant", "user"]), "[user][assistant]a0[user]u1");
}

#[test]
fn a_system_message_that_the_template_would_drop_is_kept_in_its_place() {
    let dropping = template("xml").replace("in messages", "in messages if m.role != 'system' or m == messages[0]");
    let mut model = MockModel::new(&dropping, true);
    model.tools = tools(ToolChoice::Auto);
    let mut messages = history(json!({"city": "Oslo"}), "Cold.");
    let before = model.prompt(&messages[..1]).unwrap().text;
    messages.push(json!({"role": "system", "content": "Be brief."}));
    let after = model.prompt(&messages).unwrap().text;
    assert!(after.starts_with(&before) && after.contains("Cold.\n\nBe brief."), "{after}");
}

#[test]
fn a_system_prompt_that_the_template_shows_only_with_a_question_outlasts_a_call() {
    let dropping =
        template("hermes").replace("in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'");
    let model = MockModel::new(&dropping, true);
    let messages = [vec![json!({"role": "system", "content": "Be brief."})], history(json!({}), "Cold.")].concat();
    assert!(model.prompt(&messages[..2]).unwrap().text.contains("system\nBe brief."));
    assert!(model.prompt(&messages).unwrap().text.contains("user\nBe brief.\n\nHot?"));
}

#[test]
fn an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes() {
    let picky = "{% if reasoning_effort is defined and reasoning_effort not in ['low', 'high'] %}\
        {{ raise_exception('no') }}{% endif %}({{ reasoning_effort }})";
    let model = MockModel::new(picky, true);
    for (asked, given) in [("high", "(high)"), ("max", "(high)"), ("minimal", "(low)"), ("unheard of", "()")] {
        let variables = [("reasoning_effort".into(), asked.into())].into_iter().collect();
        let options = RenderOptions { variables, ..RenderOptions::default() };
        let (prompt, _) = model.template.converse(&model.tokenizer, &[user("Hi")], &model.tools, &options).unwrap();
        assert_eq!(prompt.text, given);
    }
}

#[test]
fn a_prefilled_answer_goes_on_from_its_last_character() {
    let trimming = template("plain").replace("m.content", "m.content | trim") + "{# <think> #}";
    let model = MockModel::new(&trimming, true);
    let options = RenderOptions { add_generation_prompt: true, continue_final_message: true, ..Default::default() };
    let continued =
        |last: Value| model.template.converse(&model.tokenizer, &[user("Hi"), last], &model.tools, &options);
    let assistant = |text: &str| json!({"role": "assistant", "content": text});
    let opening = model.prompt(&[user("Hi")]).unwrap().text;
    for text in ["", "It is ", "{\"a\": \"<|im_end|>"] {
        let (prompt, _) = continued(assistant(text)).unwrap();
        assert_eq!(prompt.text, format!("{opening}{text}"));
        assert_eq!(prompt.ids.iter().filter(|&&id| model.tokenizer.is_control(id)).count(), 3);
    }
    assert_refused(continued(user("So?")), "the assistant's");

    let object = Constraint::Schema(json!({"type": "object", "required": ["a"]}));
    let reader = |text| {
        let (_, form) = continued(assistant(text))?;
        Reader::new(model.tokenizer.clone(), &[], &[], form, Some(&object))
    };
    let mut begun = reader("{\"a\": ").unwrap();
    model.push_bytes(&mut begun, "1}");
    begun.end().unwrap();
    assert_refused(reader("Sure"), "not the start");
}
