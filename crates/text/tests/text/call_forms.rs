//! Tool calls as models really write them.
//!
//! The forms are those of the bug reports on vLLM's, SGLang's and Ollama's parsers.

use lowbeam_text::ToolChoice;
use serde_json::{Value, json};

use crate::model::{Answer, FAMILIES, MockModel, template, tool, tools};

const CITY: &str = "<parameter=city>\nOslo\n</parameter>\n";
const DAYS: &str = "<parameter=days>\n2\n</parameter>\n";
const JSON_CALL: &str = r#"{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}"#;

/// Returns a model with the usual tools, whose template is the family's followed by `ending`.
fn model(family: &str, ending: &str, choice: ToolChoice) -> MockModel {
    let mut model = MockModel::new(&(template(family) + ending), true);
    model.tools = tools(choice);
    model
}

fn xml_call(parameters: &str) -> String {
    format!("<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>")
}

/// Asserts that `text` is parsed as `content` and `count` calls, each for two days in Oslo.
#[track_caller]
fn assert_calls(model: &MockModel, text: &str, content: &str, count: usize) {
    assert_eq!(model.arguments(text), vec![json!({"city": "Oslo", "days": 2}); count], "{text:?}");
    assert_eq!(model.say(text).unwrap().text, content, "{text:?}");
}

#[test]
fn xml_with_tags_and_line_breaks_missing_or_out_of_place() {
    let well_formed = xml_call(&format!("{CITY}{DAYS}"));
    let even_when_forced = [
        well_formed.replace('\n', ""),
        well_formed.replace("\n</parameter>", "</parameter>"),
        well_formed.replace(">\n<", ">\n\n  <"),
        well_formed.replace("Oslo\n</parameter>", "Oslo"),
        well_formed.replace("Oslo\n</parameter>", "Oslo</parameter/>"),
        well_formed.replace("\n</tool_call>", ""),
        well_formed.replace("</function>\n", ""),
        well_formed.replace("=weather>", "=\"weather\">"),
        format!("{well_formed}\n</tool_call>\n"),
        xml_call(&format!("{DAYS}{CITY}")),
        xml_call(&format!("{DAYS}<parameter=city>\nOslo\n")),
    ];
    for text in &even_when_forced {
        assert_calls(&model("xml", "", ToolChoice::Required), text, "", 1);
    }
    let optional = model("xml", "", ToolChoice::Auto);
    let only_when_optional = [
        well_formed.replace("<tool_call>\n", ""),
        well_formed.replace("<tool_call>\n", "").replace("\n</tool_call>", ""),
        well_formed.replace("</function>\n</tool_call>", ""),
        well_formed.replace("</parameter>\n", "</parameter>\n</parameter>\n"),
        well_formed.replace("<parameter=days>", "<parameter name=\"days\">"),
        well_formed.replace("<parameter=city>\n", "<parameter=city="),
        well_formed.replace("<parameter=city>", "<parameter=city"),
        format!("<tool_call>\n{JSON_CALL}\n</tool_call>"),
        "<tool_call>\n<function=weather>\n{\"city\": \"Oslo\", \"days\": 2}\n</function>\n</tool_call>".into(),
    ];
    for text in even_when_forced.iter().chain(&only_when_optional) {
        assert_calls(&optional, text, "", 1);
        assert_calls(&optional, &format!("Let me look.\n\n{text}"), "Let me look.", 1);
    }
    let unwrapped = well_formed.replace("<tool_call>\n", "");
    assert_calls(&optional, &format!("{unwrapped}\n{well_formed}\n{unwrapped}\nDone."), "Done.", 3);
    assert_calls(&optional, &format!("{}{unwrapped}", well_formed.replace("</tool_call>", "")), "", 2);
}

#[test]
fn an_xml_value_may_hold_xml() {
    for choice in [ToolChoice::Auto, ToolChoice::Required] {
        let model = model("xml", "", choice);
        for value in [
            "<parameter name=\"a\">1</parameter>\n<parameter name=\"b\">2</parameter>",
            "<function>\n  <parameter>1</parameter>\n</function>\nmore",
            "<tool_call>\n</tool_call>\n",
            "\n\na < b\n\n",
            "",
        ] {
            let text = xml_call(&format!("<parameter=city>\n{value}\n</parameter>\n{DAYS}"));
            assert_eq!(model.arguments(&text), [json!({"city": value, "days": 2})]);
        }
        let empty = xml_call(&format!("<parameter=city>\n</parameter>\n{DAYS}"));
        assert_eq!(model.arguments(&empty), [json!({"city": "", "days": 2})]);
    }
}

#[test]
fn a_forced_xml_value_ends_where_the_grammar_ends_it() {
    let model = model("xml", "", ToolChoice::Required);
    // The call cannot end here, since `days` is required.
    let value = "Oslo</parameter></tool_call>";
    let text = xml_call(&format!("<parameter=city>\n{value}\n</parameter>\n{DAYS}"));
    assert_eq!(model.arguments(&text), [json!({"city": value, "days": 2})]);
    let text =
        format!("<tool_call><function=weather>{CITY}{DAYS}<parameter=unit>C</parameter></function>}}</tool_call>");
    assert_eq!(model.arguments(&text), [json!({"city": "Oslo", "days": 2, "unit": "C"})]);
}

#[test]
fn json_with_tags_and_line_breaks_missing_or_out_of_place() {
    let model = model("hermes", "", ToolChoice::Auto);
    for text in [
        format!("<tool_call>{}</tool_call>", JSON_CALL.replace(' ', "")),
        format!("<tool_call>\n\n{}\n\n</tool_call>", JSON_CALL.replace(", ", ",\n  ")),
        format!("<tool_call>\n{JSON_CALL}"),
        format!("<tool_call>\n{JSON_CALL}}}\n</tool_call>"),
        format!("<tool_call>\n{}\n</tool_call>", &JSON_CALL[..JSON_CALL.len() - 1]),
        format!("<tool_call>[{JSON_CALL}]</tool_call>"),
        format!("<tool_call>{}</tool_call>", JSON_CALL.replace("arguments", "parameters")),
        r#"<tool_call>{"arguments": {"city": "Oslo", "days": 2}, "name": "weather"}</tool_call>"#.into(),
        format!("{JSON_CALL}\n</tool_call>"),
        format!("```json\n{JSON_CALL}\n```"),
        JSON_CALL.into(),
    ] {
        assert_calls(&model, &text, "", 1);
    }
    assert_calls(&model, &format!("So.\n{JSON_CALL}\n</tool_call>"), "So.", 1);
    assert_calls(&model, &format!("<tool_call>\n{JSON_CALL}\n{JSON_CALL}\n</tool_call>"), "", 2);
    assert_calls(&model, &format!("<tool_call>\n{JSON_CALL}\n<tool_call>\n{JSON_CALL}"), "", 2);
    assert_calls(&model, &format!("<tool_call>{JSON_CALL}</tool_call> And.<tool_call>{JSON_CALL}"), "And.", 2);
    assert_calls(&model, &format!("<tool_call>{JSON_CALL}</tool_call>\n<tool_response>\nRain."), "", 1);
    assert_eq!(model.arguments(r#"<tool_call>{"name": "now"}</tool_call>"#), [json!({})]);
    let two_lines = format!("<tool_call>{}</tool_call>", JSON_CALL.replace("Oslo", "a\n\tb"));
    assert_eq!(model.arguments(&two_lines), [json!({"city": "a\n\tb", "days": 2})]);
}

#[test]
fn an_example_in_prose_is_not_run() {
    let unwrapped = xml_call(CITY).replace("<tool_call>\n", "").replace("\n</tool_call>", "");
    for family in FAMILIES {
        let model = model(family, "", ToolChoice::Auto);
        for text in [
            format!("You could write\n```json\n{JSON_CALL}\n```"),
            format!("Write\n{unwrapped}\nto call it."),
            "Use <function=weather> or <function=other>, or {\"name\": \"now\"}.".into(),
            r#"{"name": "weather", "age": 3}"#.into(),
        ] {
            assert_eq!(model.say(&text), Some(Answer::of_text(&text)), "{family}");
        }
    }
}

#[test]
fn calls_at_the_end_of_reasoning_are_made() {
    let json = format!("<tool_call>\n{JSON_CALL}\n</tool_call>");
    let gemma = r#"<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>"#;
    let glm = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>\
               <arg_key>days</arg_key><arg_value>2</arg_value></tool_call>";
    for (family, call) in
        [("xml", xml_call(&format!("{CITY}{DAYS}"))), ("hermes", json), ("gemma", gemma.into()), ("glm", glm.into())]
    {
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let model = model(family, "<think>\n", choice);
            let unclosed = format!("I will look.\n\n{call}");
            assert_calls(&model, &unclosed, "", 1);
            assert_eq!(model.say(&unclosed).unwrap().reasoning, "I will look.");
            assert_calls(&model, &format!("{call}\n{call}\n"), "", 2);
            assert_calls(&model, &format!("{unclosed}\n</think>\n\n"), "", 1);
            for gap in ["", "\n", "\n\n"] {
                assert_calls(&model, &format!("{unclosed}\n</think>{gap}{call}"), "", 1);
            }
        }
        let model = model(family, "<think>\n", ToolChoice::Auto);
        let thought = format!("Perhaps\n{call}\nor not.");
        assert_eq!(model.say(&thought), Some(Answer::of(&thought, "", &[])));
        assert_eq!(model.say(&format!("{call}</think>\n\nNo.")), Some(Answer::of(&call, "No.", &[])));
    }
    // A forced call must fit its schema, so one that does not cannot end the answer.
    assert_eq!(model("xml", "<think>\n", ToolChoice::Required).say(&xml_call(CITY)), None);
    let may_reason = model("hermes", "{# <think> #}", ToolChoice::Auto);
    assert_eq!(may_reason.say("\n<think>a</think>b"), Some(Answer::of("a", "b", &[])));
}

#[test]
fn the_fallback_syntax_has_one_list_and_then_ends() {
    let model = model("plain", "", ToolChoice::Auto);
    let list = format!("<tool_call>[\n{JSON_CALL},\n{JSON_CALL}\n]</tool_call>");
    assert_calls(&model, &list, "", 2);
    for more in [list.as_str(), "\n<tool_response>", " Then"] {
        assert_eq!(model.say(&format!("{list}{more}")), None);
    }
    assert_eq!(model.say("<tool_call>[]</tool_call>"), None);
    assert_eq!(model.say("<tool_call>[]</tool_call>\nParis."), Some(Answer::of_text("Paris.")));
}

#[test]
fn xml_values_take_their_types_through_every_combinator() {
    let string = json!({"type": "string"});
    // Each case is a schema, the text of the parameter `x`, and the value that it is parsed as.
    let cases = [
        (json!({"properties": {"x": {"oneOf": [string, {"type": "null"}]}}}), "12", json!("12")),
        (json!({"properties": {"x": {"allOf": [{"$ref": "#/$defs/s"}], "description": "X."}}}), "12", json!("12")),
        (json!({"properties": {"x": {"$ref": "#/$defs/s", "minLength": 1}}}), "true", json!("true")),
        (json!({"properties": {"y": string, "x": {"$ref": "#/properties/y"}}}), "[1]", json!("[1]")),
        (json!({"allOf": [{"properties": {"x": string}}]}), "1.10", json!("1.10")),
        (json!({"anyOf": [{"properties": {"y": {}}}, {"properties": {"x": string}}]}), "1", json!("1")),
        (json!({"if": {"required": ["x"]}, "then": {"properties": {"x": string}}}), "1", json!("1")),
        (json!({"$ref": "#/$defs/o"}), "null", json!("null")),
        (json!({"additionalProperties": string}), "1", json!("1")),
        (json!({"patternProperties": {"^x": string}}), "1", json!("1")),
        (json!({"properties": {"x": {"enum": ["1", 2]}}}), "1", json!("1")),
        (json!({"properties": {"x": {"enum": ["1", 2]}}}), "2", json!(2)),
        (json!({"properties": {"x": {"anyOf": [{"enum": ["none"]}, {"type": "null"}]}}}), "null", json!(null)),
        (json!({"properties": {"x": {"type": "string", "pattern": "^\\d+/\"$"}}}), "12/\"", json!("12/\"")),
        (json!({"properties": {"x": {"type": ["boolean", "null"]}}}), "False", json!(false)),
        (json!({"properties": {"x": {"allOf": [{"type": "number"}, {"minimum": 1}]}}}), "1e1", json!(10.0)),
        (json!({"properties": {"x": {"type": "array"}}}), r#"["</parameter>"]"#, json!(["</parameter>"])),
    ];
    for choice in [ToolChoice::Auto, ToolChoice::Required] {
        let mut model = model("xml", "", choice);
        for (mut schema, written, value) in cases.clone() {
            schema["$defs"] = json!({"s": string, "o": {"properties": {"x": string}}});
            model.tools.list = vec![tool("weather", Some(schema.clone()))];
            let call = xml_call(&format!("<parameter=x>\n{written}\n</parameter>\n"));
            assert_eq!(model.arguments(&call), [json!({"x": value})], "{schema}");
        }
    }
}

/// Random answers are made of these. A fragment that is listed twice is twice as likely.
const FRAGMENTS: [&str; 26] = [
    "<tool_call>",
    "</tool_call>",
    "<function=weather>",
    "<function=now>",
    "</function>",
    "<parameter=city>",
    "<parameter=days>",
    "<parameter=",
    "</parameter>",
    "</parameter>",
    "\n",
    "\n",
    " ",
    "2",
    "a\"",
    "<",
    ">",
    "{",
    "}",
    "[",
    "]",
    ",",
    r#"{"name": "weather", "arguments": "#,
    r#"{"city": "x"}"#,
    "[TOOL_CALLS]",
    "weather[ARGS]",
];

/// The same for the syntaxes whose arguments are literals.
const LITERAL_FRAGMENTS: [&str; 22] = [
    "<|\"|>",
    "\"",
    "'",
    "\\",
    "\\u00e",
    "\\ud83d",
    "x",
    "2",
    "None",
    " ",
    "\n",
    ",",
    ":",
    "=",
    "[",
    "]",
    "{",
    "}",
    ")",
    "}<tool_call|>",
    ")]<|tool_call_end|>",
    "), now(",
];
/// The same for the syntaxes whose arguments stand between tags.
const TAG_FRAGMENTS: [&str; 16] = [
    "<arg_key>days</arg_key><arg_value>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "</arg_value></tool_call>",
    "</tool_call>",
    "<parameter name=\"days\">",
    "</parameter>",
    "</invoke>",
    "</parameter></invoke></minimax:tool_call>",
    "<invoke name=\"now\">",
    "\n",
    "2",
    "[\"",
    "<",
];

/// Writes `opening` and then random fragments, each as far as the masks allow it. Returns the text and what was parsed
/// from it, or `None` if the answer has not ended after 200 fragments.
fn random_answer(
    model: &MockModel,
    opening: &str,
    fragments: &[&str],
    random: &mut fastrand::Rng,
) -> Option<(String, Answer)> {
    let mut reader = model.reader().unwrap();
    let mut text = String::new();
    let mut answer = Answer::default();
    let mut fragment = opening;
    for _ in 0..200 {
        for byte in fragment.bytes() {
            let id = model.token_of(byte);
            if !model.allowed(&mut reader).unwrap().contains(&id) {
                break;
            }
            text.push(byte.into());
            answer.add(reader.push(id).unwrap_or_else(|error| panic!("{error}: {text:?}")));
        }
        if random.u8(..8) == 0 && model.may_end(&mut reader) {
            answer.add(reader.end().unwrap_or_else(|error| panic!("{error}: {text:?}")));
            return Some((text, answer));
        }
        fragment = random.choice(fragments).unwrap();
    }
    None
}

/// The grammar and the parser are written apart, so this checks that they agree on texts that nobody thought of.
#[test]
fn whatever_the_masks_allow_is_read_as_whole_calls() {
    for (family, opening, fragments) in [
        ("xml", "<tool_call><function=weather><parameter=city>", &FRAGMENTS[..]),
        ("xml", "<tool_call><function=weather><parameter=days>", &FRAGMENTS),
        ("hermes", r#"<tool_call>{"name": "weather", "arguments": {"city": "x"}"#, &FRAGMENTS),
        ("args", r#"[TOOL_CALLS]weather[ARGS]{"city": "x"}"#, &FRAGMENTS),
        ("plain", r#"<tool_call>[{"name": "weather", "arguments": {"city": "x"}"#, &FRAGMENTS),
        ("gemma", "<|tool_call>call:weather{city:", &LITERAL_FRAGMENTS),
        ("pythonic", "<|tool_call_start|>[weather(city=", &LITERAL_FRAGMENTS),
        ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>", &TAG_FRAGMENTS),
        ("minimax", r#"<minimax:tool_call><invoke name="weather"><parameter name="city">"#, &TAG_FRAGMENTS),
    ] {
        let mut calls = 0;
        let model = model(family, "", ToolChoice::Auto);
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..60 {
            let Some((text, answer)) = random_answer(&model, opening, fragments, &mut random) else { continue };
            for (_, arguments) in &answer.calls {
                serde_json::from_str::<Value>(arguments).unwrap();
            }
            assert!(!answer.calls.is_empty(), "{text:?}");
            calls += answer.calls.len();
        }

        assert!(calls >= 4, "{family}: only {calls} calls were made");
    }
}
