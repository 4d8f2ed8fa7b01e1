//! What is peculiar to the syntaxes of Gemma 4, LFM2, GLM, MiniMax and DeepSeek, and what holds for all of them.

use lowbeam_text::{Constraint, ToolChoice};
use serde_json::{Value, json};

use crate::{
    assert_refused,
    model::{Answer, FAMILIES, MockModel, history, template, tool, tools},
};

/// Returns a model of the family with one tool, `weather`, that has this schema.
fn model(family: &str, choice: ToolChoice, schema: &Value) -> MockModel {
    let mut model = MockModel::new(&template(family), true);
    model.tools.list = vec![tool("weather", Some(schema.clone()))];
    model.tools.choice = choice;
    model
}

/// Returns the call of `weather` as the model's template writes it.
fn rendered_call(model: &MockModel, arguments: &Value) -> String {
    let prompt = model.prompt(&history(arguments.clone(), "Cold.")).unwrap().text;
    let (_, answer) = prompt.split_once("<|im_start|>assistant\n").unwrap();
    let (call, _) = answer.split_once("<|im_end|>").unwrap();
    call.trim_start_matches("<|end_header_id|>").into()
}

#[test]
fn a_call_that_the_template_writes_is_read_back() {
    let text = json!({"type": "string"});
    let schema = json!({
        "properties": {
            "code": text,
            "empty": text,
            "digits": text,
            "max-results": {"type": "number"},
            "off": {"type": "boolean"},
            "none": {"type": ["integer", "null"]},
            "mode": {"enum": ["it's \"a\"", "b"]},
            "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
            "extra": {"type": "object"},
        },
        "$defs": {"row": {"properties": {"a b": text, "rows": {"type": "array"}}, "required": ["a b"]}},
    });
    let arguments = json!({
        "code": " if a < b:\n\tprint('é😸', \"\\n\", {1: [2]})\n",
        "empty": "",
        "digits": "007",
        "max-results": -1.5e-7,
        "off": false,
        "none": null,
        "mode": "it's \"a\"",
        "rows": [{"a b": "}, {", "rows": [[], {}, true, null]}],
        "extra": {"any key": {"x": ["y"]}},
    });
    for family in FAMILIES {
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let model = model(family, choice, &schema);
            assert_eq!(
                model.arguments(&rendered_call(&model, &arguments)),
                std::slice::from_ref(&arguments),
                "{family}"
            );
        }
    }
}

#[test]
fn a_schema_holds_within_literals_and_tags() {
    let row = json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let schema = json!({
        "properties": {"rows": {"type": "array", "items": row}, "code": {"type": "string", "maxLength": 2}},
        "required": ["rows"],
    });
    let cases = [
        (json!({"code": "a\n", "rows": [{"n": 1}]}), true),
        (json!({"code": "abc", "rows": []}), false),
        (json!({"code": "a"}), false),
        (json!({"rows": [{"n": "1"}]}), false),
        (json!({"rows": [{}]}), false),
        (json!({"rows": [], "other": 1}), false),
    ];
    for family in ["gemma", "pythonic", "glm", "minimax"] {
        let model = model(family, ToolChoice::Required, &schema);
        for (arguments, fits) in &cases {
            assert_eq!(model.masks_allow(&rendered_call(&model, arguments)), *fits, "{family}: {arguments}");
        }
    }
}

#[test]
fn pythonic_strings_are_read_as_python_reads_them_but_may_hold_quotes() {
    let cases = [
        (r#"'a\'b\"c\\d\n'"#, json!("a'b\"c\\d\n")),
        (r"'\x41\u00e9\U0001F638\ud83d\ude38'", json!("Aé😸😸")),
        (r"'\d+ C:\users \ud83d!'", json!("\\d+ C:\\users \u{fffd}!")),
        ("'it's the dogs' food'", json!("it's the dogs' food")),
        ("\"say \"hi\"\" ", json!("say \"hi\"")),
        ("'two\nlines'\n", json!("two\nlines")),
        (r#"{ 'a': True, "b": [None, false] }"#, json!({"a": true, "b": [null, false]})),
    ];
    for choice in [ToolChoice::Auto, ToolChoice::Required] {
        let model = model("pythonic", choice, &json!({"properties": {"x": {}}}));
        for (written, value) in &cases {
            let call = format!("<|tool_call_start|>[weather(x={written})]<|tool_call_end|>");
            assert_eq!(model.arguments(&call), [json!({"x": value})]);
        }
    }
}

#[test]
fn lfm_may_write_json_and_go_on_after_its_calls() {
    let model = model("pythonic", ToolChoice::Auto, &json!({"type": "object"}));
    for call in ["weather(a=1)", r#"{"name": "weather", "arguments": {"a": 1}}"#] {
        let answer = model.say(&format!("<|tool_call_start|>[{call}]<|tool_call_end|>Looking."));
        assert_eq!(answer, Some(Answer::of("", "Looking.", &[("weather", r#"{"a": 1}"#)])));
    }
}

#[test]
fn a_tagged_value_may_hold_its_closing_tag() {
    let schema = json!({"properties": {"text": {"type": "string"}, "list": {"type": "array"}}});
    for (family, tag) in [("glm", "</arg_value>"), ("minimax", "</parameter>")] {
        let optional = model(family, ToolChoice::Auto, &schema);
        let forced = model(family, ToolChoice::Required, &schema);
        let in_text = json!({"text": format!("\n{tag}\n<a>{tag}")});
        let in_list = json!({"list": [tag]});
        for (model, arguments) in [(&optional, &in_text), (&optional, &in_list), (&forced, &in_list)] {
            assert_eq!(model.arguments(&rendered_call(model, arguments)), std::slice::from_ref(arguments));
        }
        assert!(!forced.masks_allow(&rendered_call(&forced, &in_text)));
        let unwritable = json!({"properties": {"a\"b": {}}});
        assert_refused(model(family, ToolChoice::Required, &unwritable).reader(), "rename it");
    }
}

#[test]
fn a_name_may_begin_another() {
    for family in FAMILIES {
        let mut model = model(family, ToolChoice::Required, &json!({"properties": {"a": {"type": "integer"}}}));
        model.tools.list.extend(["weath", "weather.v2"].map(|name| tool(name, None)));
        let call = rendered_call(&model, &json!({}));
        for name in ["weath", "weather", "weather.v2"] {
            assert_eq!(model.say(&call.replace("weather", name)), Some(Answer::of_calls(&[(name, "{}")])), "{family}");
        }
    }
}

#[test]
fn gemma_thinks_in_a_channel_and_stops_at_a_result() {
    for control_tokens in [true, false] {
        let mut model = MockModel::new(&(template("gemma") + "{# <channel|> #}"), control_tokens);
        let thought = "<|channel>thought\nSo.\n<channel|>";
        assert_eq!(model.say(&format!("{thought}Hi")), Some(Answer::of("So.", "Hi", &[])));
        model.constraint = Some(Constraint::Regex("a+".into()));
        assert_eq!(model.say(&format!("{thought}aa")), Some(Answer::of("So.", "aa", &[])));
        model.tools = tools(ToolChoice::Required);
        let answer = model.say(&format!("{thought}<|tool_call>call:now{{}}<tool_call|>"));
        assert_eq!(answer, Some(Answer::of("So.", "", &[("now", "{}")])));
        assert_eq!(model.tokenizer.is_eos_text("<|tool_response>"), control_tokens);
    }
}

#[test]
fn white_space_after_a_prompts_closing_marker_is_no_content() {
    let model = MockModel::new(&(template("glm") + "<think></think>"), true);
    assert_eq!(model.say("\nHi"), Some(Answer::of_text("Hi")));
}
