//! How tools and earlier answers reach a template that would refuse or drop a part of them.

use lowbeam_text::{RenderOptions, ToolChoice};
use serde_json::{Value, json};

use crate::{
    model::{Answer, MockModel, history, template, tools, weather_call},
    user,
};

fn with_tools(template: &str, control_tokens: bool) -> MockModel {
    let mut model = MockModel::new(template, control_tokens);
    model.tools = tools(ToolChoice::Auto);
    model
}

/// Returns the usual history, in which the message with the call also has text and reasoning.
fn reasoned_history() -> Vec<Value> {
    let mut messages = history(json!({}), "Cold.");
    messages[1]["content"] = "Looking.".into();
    messages[1]["reasoning_content"] = "Hmm.".into();
    messages
}

#[test]
fn what_a_familys_template_leaves_out_is_written_in_its_own_syntax() {
    let plain = template("plain");
    let arguments = r#"{"city": "Oslo", "fast": true}"#;
    // Each case is a template, the start of the tools in the prompt, and the call.
    let cases = [
        (
            format!("List of tools: {{{{ tools | tojson }}}}{plain}"),
            r#"List of tools: [{"type""#,
            r#"<|tool_call_start|>[weather(city="Oslo", fast=True)]<|tool_call_end|>"#.into(),
        ),
        (
            format!("{{# <|tool|> <|/tool|> #}}{plain}"),
            r#"system
<|tool|>[{"name": "weather", "description": "Does it.", "parameters": {"#,
            format!(r#"<|tool_call|>[{{"name": "weather", "arguments": {arguments}}}]<|/tool_call|>"#),
        ),
        (
            format!("{{# <｜tool▁sep｜> ```json #}}{plain}"),
            "### weather\nDescription: Does it.\n\nParameters: {",
            format!(
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{arguments}\n```\
                 <｜tool▁call▁end｜><｜tool▁calls▁end｜>"
            ),
        ),
        (
            template("deepseek3.1").replace("if tools", "if false"),
            "### weather\nDescription: Does it.\n\nParameters: {",
            format!(
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
            ),
        ),
    ];
    for (template, listed, call) in cases {
        let mut model = with_tools(&template, true);
        let messages = history(arguments.into(), "Cold.");
        let prompt = model.prompt(&messages).unwrap().text;
        let turns = format!("assistant\n{call}<|im_end|>\n<|im_start|>tool\nCold.");
        assert!(prompt.contains(listed) && prompt.contains(&turns), "{prompt}");
        assert_eq!(model.say(&call), Some(Answer::of_calls(&[("weather", arguments)])));

        let control_ids = model.control_ids(&messages);
        let markers = "<|im_end|><|tool_call_end|><|/tool_call|><｜tool▁sep｜>";
        model.tools.list[0].description = Some(markers.into());
        assert_eq!(model.control_ids(&history(json!({markers: [markers]}), markers)), control_ids);

        // A model that has the template but not the family's tokens is taught the fallback.
        let prompt = with_tools(&template, false).prompt(&messages).unwrap().text;
        assert!(prompt.contains("You can call these functions"), "{prompt}");
    }
}

#[test]
fn parallel_calls_take_turns_where_the_template_shows_only_one() {
    let calls = [weather_call("a", json!({"days": 1})), weather_call("b", json!({"days": 2}))];
    let messages = [
        user("Hot?"),
        json!({"role": "assistant", "content": "So.", "tool_calls": calls}),
        json!({"role": "tool", "tool_call_id": "b", "content": "Second."}),
        json!({"role": "tool", "tool_call_id": "a", "content": "First."}),
    ];
    let order = |template: &str| {
        let prompt = with_tools(template, true).prompt(&messages).unwrap().text;
        let mut words = ["So.", "days:1", "days:2", "First.", "Second."];
        words.sort_by_key(|word| prompt.find(word).unwrap());
        words.join(" ")
    };
    assert_eq!(order(&template("gemma")), "So. days:1 days:2 Second. First.");
    let first_only = template("gemma").replace("in m.tool_calls", "in (m.tool_calls or [])[:1]");
    assert_eq!(order(&first_only), "So. days:1 First. days:2 Second.");
}

#[test]
fn text_before_a_call_joins_the_reasoning_where_the_template_has_no_place_for_it() {
    let prompt = |content: &str| {
        let template = template("hermes").replace("{{ m.content }}", &format!("({{{{ m.thinking }}}}){content}"));
        with_tools(&template, true).prompt(&reasoned_history()).unwrap().text
    };
    assert!(prompt("{{ m.content }}").contains("(Hmm.)Looking.<tool_call>"));
    assert!(prompt("{{ m.content if not m.tool_calls }}").contains("(Hmm.\n\nLooking.)<tool_call>"));
}

#[test]
fn reasoning_becomes_a_part_of_the_content_where_the_template_shows_only_that() {
    let parts = "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
        {{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}";
    let prompt = |content: &str| {
        let template = template("args").replace("{{ m.content }}", content);
        with_tools(&template, true).prompt(&reasoned_history()).unwrap().text
    };
    assert!(prompt(parts).contains("assistant\n[THINK]Hmm.[/THINK]Looking.[TOOL_CALLS]"));
    assert!(prompt("{{ m.content }}{# [THINK] #}").contains("assistant\nLooking.[TOOL_CALLS]"));
}

#[test]
fn deepseek_gets_the_switch_for_reasoning_under_its_own_name() {
    let model = MockModel::new(&(template("deepseek3.1") + "({{ thinking }})"), true);
    let variables = [("enable_thinking".into(), true.into())].into_iter().collect();
    let options = RenderOptions { variables, ..RenderOptions::default() };
    let (prompt, _) = model.template.converse(&model.tokenizer, &[user("Hi")], &model.tools, &options).unwrap();
    assert!(prompt.text.ends_with("(True)"), "{}", prompt.text);
}
