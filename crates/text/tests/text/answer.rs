//! How an answer is split into reasoning, content and tool calls, and which calls the masks allow.

use lowbeam_text::{Constraint, Piece, ToolChoice};
use serde_json::{Value, json};

use crate::{
    assert_refused,
    model::{Answer, FAMILIES, MockModel, assert_samples_valid_calls, most_tools, template, tool, tools},
};

const ARGUMENTS: &str = r#"{"city": "歪 } \"</tool_call>\\", "days": 2}"#;
/// The first of the `ARGUMENTS`, without escapes.
const CITY: &str = "歪 } \"</tool_call>\\";

/// Returns a call of `weather` with `ARGUMENTS`, in the family's syntax.
fn one_call(family: &str) -> String {
    write_calls(family, false)
}

/// Returns the same call of `weather`, followed by a call of `now`.
fn two_calls(family: &str) -> String {
    write_calls(family, true)
}

fn write_calls(family: &str, with_second: bool) -> String {
    let second = |call: &'static str| if with_second { call } else { "" };
    // The object lacks its closing brace, since one family adds an id.
    let open_json = format!(r#"{{"name": "weather", "arguments": {ARGUMENTS}"#);
    match family {
        "xml" => {
            let weather = "<tool_call>\n<function=weather>\n<parameter=city>\n歪 } \"</tool_call>\\\n</parameter>\n\
                           <parameter=days>\n2\n</parameter>\n</function>\n</tool_call>";
            let now = second("\n<tool_call>\n<function=now>\n</function>\n</tool_call>");
            format!("{weather}{now}")
        }
        "llama" => {
            let now = second(r#"{"name": "now", "parameters": {}}"#);
            format!(r#"{{"name": "weather", "parameters": {ARGUMENTS}}}{now}"#)
        }
        "list" => {
            let now = second(r#", {"name": "now", "arguments": {}}"#);
            format!(r#"[TOOL_CALLS][{open_json}, "id": "abcdEF123"}}{now}]"#)
        }
        "args" => {
            let now = second("[TOOL_CALLS]now[CALL_ID]abcdEF123[ARGS]{}");
            format!("[TOOL_CALLS]weather[ARGS]{ARGUMENTS}{now}")
        }
        "plain" | "nemotron" => {
            let tag = if family == "plain" { "tool_call" } else { "TOOLCALL" };
            let now = second(r#", {"name": "now", "arguments": {}}"#);
            format!("<{tag}>[{open_json}}}{now}]</{tag}>")
        }
        "gemma" => {
            let now = second("<|tool_call>call:now{}<tool_call|>");
            format!(r#"<|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,days:2}}<tool_call|>{now}"#)
        }
        "glm" => {
            let now = second("\n<tool_call>now</tool_call>");
            format!(
                "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n\
                 <arg_key>days</arg_key><arg_value>2</arg_value></tool_call>{now}"
            )
        }
        "minimax" => {
            let now = second("<invoke name=\"now\">\n</invoke>\n");
            format!(
                "<minimax:tool_call>\n<invoke name=\"weather\">\n<parameter name=\"city\">{CITY}</parameter>\n\
                 <parameter name=\"days\">2</parameter>\n</invoke>\n{now}</minimax:tool_call>"
            )
        }
        "pythonic" => {
            let now = second(", now()");
            format!("<|tool_call_start|>[weather(city={}, days=2){now}]<|tool_call_end|>", json!(CITY))
        }
        "deepseek" => {
            let now = second("\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>");
            format!(
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```\
                 <｜tool▁call▁end｜>{now}<｜tool▁calls▁end｜>"
            )
        }
        "deepseek3.1" => {
            let now = second("<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜>");
            format!(
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>\
                 {now}<｜tool▁calls▁end｜>"
            )
        }
        _ => {
            let now = second("\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>");
            format!("<tool_call>\n{open_json}}}\n</tool_call>{now}")
        }
    }
}

/// Returns a model of each family. Half of them have their markers as control tokens and the others as plain text, and
/// the halves change places if a call is required.
fn models(choice: ToolChoice) -> impl Iterator<Item = (&'static str, MockModel)> {
    FAMILIES.into_iter().enumerate().map(move |(index, family)| {
        let control_tokens = index.is_multiple_of(2) == (choice == ToolChoice::Required);
        let mut model = MockModel::new(&template(family), control_tokens);
        model.tools = tools(choice.clone());
        (family, model)
    })
}

/// Returns a model that reasons. With `prompt_opens`, the prompt itself ends with `<think>`.
fn reasoning_model(family: &str, control_tokens: bool, prompt_opens: bool) -> MockModel {
    let ending = if prompt_opens { "<think>\n" } else { "{# <think> #}" };
    MockModel::new(&(template(family) + ending), control_tokens)
}

#[test]
fn reasoning_is_set_apart() {
    for control_tokens in [true, false] {
        let model = reasoning_model("hermes", control_tokens, false);
        let answer = model.say("\n<think>\nIs a < b?\n\nYes </thin.\n</think>\n\nThe end </thin\n");
        assert_eq!(answer.unwrap(), Answer::of("Is a < b?\n\nYes </thin.", "The end </thin\n", &[]));
        assert_eq!(model.say("<think></think>The").unwrap(), Answer::of_text("The"));
        assert_eq!(model.say("<think>cut </th").unwrap(), Answer::of("cut </th", "", &[]));
        for text in [" <thin", "  plain <think>a</think>", &format!("{}<think>a", " ".repeat(40))] {
            assert_eq!(model.say(text).unwrap(), Answer::of_text(text));
        }
        let already_reasoning = reasoning_model("xml", control_tokens, true);
        assert_eq!(already_reasoning.say("So.\n</think>\n\nHi").unwrap(), Answer::of("So.", "Hi", &[]));
    }
    // Neither a template without reasoning nor one that has closed it looks for any.
    for end in ["", "<think>\n\n</think>\n\n"] {
        let text = "<think>a</think>b";
        let model = MockModel::new(&(template("plain") + end), false);
        assert_eq!(model.say(text).unwrap(), Answer::of_text(text));
    }
    let mistral = MockModel::new(&(template("args") + "{# [THINK] #}"), false);
    assert_eq!(mistral.say("[THINK]a[/THINK]b").unwrap(), Answer::of("a", "b", &[]));
}

#[test]
fn each_familys_calls_are_read() {
    let first = [("weather", ARGUMENTS)];
    let both = [("weather", ARGUMENTS), ("now", "{}")];
    let not_calls = ["", " Just [TOOL text <tool_ \n", r#"{"name": "Ada", "parameters": {}}"#, r#"{"name": "weather""#];
    for (family, mut model) in models(ToolChoice::Auto).chain(models(ToolChoice::Required)) {
        assert_eq!(model.say(&one_call(family)), Some(Answer::of_calls(&first)), "{family}");
        // Llama's syntax has no parallel calls.
        let expected = (family != "llama").then(|| Answer::of_calls(&both));
        assert_eq!(model.say(&two_calls(family)), expected, "{family}");

        // Content is allowed only where a call is optional.
        let is_auto = model.tools.choice == ToolChoice::Auto;
        let tag = if family == "llama" { "<|python_tag|>" } else { "" };
        let introduced = model.say(&format!("One <moment>.\n\n{tag}{}", one_call(family)));
        assert_eq!(introduced, is_auto.then(|| Answer::of("", "One <moment>.", &first)), "{family}");
        for text in not_calls {
            assert_eq!(model.say(text), is_auto.then(|| Answer::of_text(text)), "{family}");
        }

        model.tools.single = true;
        assert_eq!(model.say(&two_calls(family)), None, "{family}");
    }
}

#[test]
fn llama_spaces_its_calls_in_several_ways() {
    let mut model = MockModel::new(&template("llama"), true);
    model.tools = tools(ToolChoice::Auto);
    let heads =
        [r#"{"name":"now","parameters":"#, "{\n  \"type\": \"function\",\n  \"name\": \"now\",\n  \"parameters\": "];
    for head in heads {
        assert_eq!(model.say(&format!("{head}{{}}\n}}")), Some(Answer::of_calls(&[("now", "{}")])));
    }
}

#[test]
fn a_call_that_has_begun_is_well_formed() {
    for (family, model) in models(ToolChoice::Auto) {
        let call = one_call(family);
        let truncated = &call[..call.find('歪').unwrap()];
        let mut malformed = call.clone();
        for (right, wrong) in [
            ("\"days\":", "days:"),
            ("<parameter=city", "<city"),
            ("city\">", "city>"),
            ("city</", "city<"),
            ("days:2", "days:two"),
            ("days=2", "days=two"),
        ] {
            malformed = malformed.replace(right, wrong);
        }
        for text in [truncated, &malformed] {
            assert_eq!(model.say(text), None, "{family}: {text}");
        }
        let unknown_tool = call.replace("weather", "whether");
        assert!(model.say(&unknown_tool).is_none_or(|answer| answer.calls.is_empty()));
    }
}

#[test]
fn the_schema_holds_when_a_call_is_forced_or_strict() {
    for (family, mut model) in models(ToolChoice::Auto) {
        let too_many_days = one_call(family).replacen('2', "20", 1);
        assert!(model.say(&too_many_days).is_some(), "{family}");
        model.tools.list[0].strict = true;
        assert!(model.say(&too_many_days).is_none() && model.say(&one_call(family)).is_some(), "{family}");
        model.tools = tools(ToolChoice::Named("now".into()));
        assert_eq!(model.say(&one_call(family)), None);
        assert_eq!(model.sample_answer(1), Answer::of_calls(&[("now", "{}")]));
    }
}

#[test]
fn whatever_a_forced_model_picks_is_a_valid_call() {
    for (family, model) in models(ToolChoice::Required) {
        assert_samples_valid_calls(family, &model);
    }
}

#[test]
fn none_forbids_calls() {
    for (family, model) in models(ToolChoice::None) {
        assert_eq!(model.say(&one_call(family)), None, "{family}");
        assert_eq!(model.say("No <tool> [TOOL]. "), Some(Answer::of_text("No <tool> [TOOL]. ")));
    }
}

#[test]
fn xml_values_take_their_types_from_the_schema() {
    let mut model = MockModel::new(&template("xml"), true);
    model.tools = tools(ToolChoice::Auto);
    let values = [
        ("fast", "True", json!(true)),
        ("city", " 12\n\n</param\n", json!(" 12\n\n</param\n")),
        ("city", "", json!("")),
        ("days", "soon", json!("soon")),
        ("unit", "1", json!("1")),
        ("note", "3", json!("3")),
        ("note", "null", json!(null)),
        ("also", "[\"C\"]", json!(["C"])),
        ("un\"known", "{\"a\": 1.5}", json!({"a": 1.5})),
    ];
    for (key, text, value) in values {
        let call = format!(
            "<tool_call>\n<function=weather>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
        );
        let answer = model.say(&call).unwrap();
        let (_, arguments) = &answer.calls[0];
        assert_eq!(serde_json::from_str::<Value>(arguments).unwrap(), json!({key: value}));
    }
}

#[test]
fn arguments_are_sent_as_they_come() {
    for (family, model) in models(ToolChoice::Auto) {
        let mut reader = model.reader().unwrap();
        let call = one_call(family);
        let inside_city = call.find('歪').unwrap() + '歪'.len_utf8();
        let ids = model.tokenizer.encode_raw(&call[..inside_city]).unwrap();
        let last = ids.into_iter().flat_map(|id| reader.push(id).unwrap()).last();
        assert!(matches!(&last, Some(Piece::Arguments(text)) if text.ends_with('歪')), "{family}: {last:?}");
    }
}

#[test]
fn calls_follow_reasoning() {
    for (control_tokens, prompt_opens) in [(true, true), (true, false), (false, true), (false, false)] {
        let mut model = reasoning_model("hermes", control_tokens, prompt_opens);
        let opening = if prompt_opens { "" } else { "<think>\n" };
        let thought = format!("{opening}I may write <tool_call> now.\n");
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            model.tools = tools(choice.clone());
            let answer = model.say(&format!("{thought}</think>\n\n{}", one_call("hermes")));
            assert_eq!(answer, Some(Answer::of("I may write <tool_call> now.", "", &[("weather", ARGUMENTS)])));
            assert_eq!(model.say(&thought).is_some(), choice == ToolChoice::Auto);
        }
    }
}

#[test]
fn a_marker_that_must_come_is_its_own_token() {
    let mut model = reasoning_model("hermes", true, false);
    model.tools = tools(ToolChoice::Required);
    let allowed = model.allowed(&mut model.reader().unwrap()).unwrap();
    assert_eq!(allowed, model.tokenizer.encode_raw("<think><tool_call>").unwrap());
}

#[test]
fn stop_strings_apply_to_the_content_alone() {
    let mut model = reasoning_model("hermes", true, false);
    model.tools = tools(ToolChoice::Auto);
    model.stops = vec!["days".into()];
    let answer = model.say(&format!("<think>days</think>\n\nA day{}", one_call("hermes")));
    assert_eq!(answer, Some(Answer::of("days", "A day", &[("weather", ARGUMENTS)])));
    assert_eq!(model.say(&format!("Two days{}", one_call("hermes"))), Some(Answer::of_text("Two ")));
}

#[test]
fn with_a_schema_the_answer_is_calls_or_content() {
    for (family, mut model) in models(ToolChoice::Auto) {
        model.constraint = Some(Constraint::Schema(json!({"type": "array"})));
        if family == "llama" {
            assert_refused(model.reader(), "tool_choice");
        } else {
            let content = r#"["<tool_call> [TOOL_CALLS]"]"#;
            assert_eq!(model.say(content), Some(Answer::of_text(content)), "{family}");
            assert_eq!(model.say(&one_call(family)), Some(Answer::of_calls(&[("weather", ARGUMENTS)])));
            assert_eq!(model.say("Hello"), None);
            assert_eq!(model.say(&format!(" {}", one_call(family))), None, "{family}");
            assert_eq!(model.say(&format!("[]{}", one_call(family))), None, "{family}");
        }
        model.constraint = Some(Constraint::Regex("a+".into()));
        assert_refused(model.reader(), "tool_choice");
        model.tools.choice = ToolChoice::None;
        assert!(model.say("aa").is_some() && model.say(&one_call(family)).is_none());
        model.tools.choice = ToolChoice::Required;
        assert!(model.say("aa").is_none() && model.say(&one_call(family)).is_some());
    }
}

#[test]
fn unusable_tools_are_refused() {
    for family in ["hermes", "xml"] {
        let mut model = MockModel::new(&template(family), true);
        let mut start = |list, choice| {
            model.tools.list = list;
            model.tools.choice = choice;
            model.reader()
        };
        let with_property = |property| vec![tool("f", None), tool("g", Some(json!({"properties": {"a": property}})))];
        assert_refused(start(vec![tool("a b", None)], ToolChoice::Auto), "a name is");
        assert_refused(start(vec![tool("f", None); 2], ToolChoice::Auto), "two tools");
        assert_refused(start(vec![tool("f", None); 513], ToolChoice::Auto), "the limit is 512");
        assert_refused(start(vec![tool("f", Some(json!({"type": "array"})))], ToolChoice::Auto), "`type`");
        assert_refused(start(vec![], ToolChoice::Required), "no tools");
        assert_refused(start(vec![tool("f", None)], ToolChoice::Named("g".into())), "`g`");
        assert_refused(
            start(with_property(json!({"pattern": "(unclosed"})), ToolChoice::Required),
            "`g`: the schema is malformed: at #/properties/a/pattern",
        );
        let unique = || with_property(json!({"type": "array", "uniqueItems": true}));
        assert_eq!(start(unique(), ToolChoice::Required).unwrap().unenforced(), ["uniqueItems"]);
        assert!(start(unique(), ToolChoice::Auto).unwrap().unenforced().is_empty());
    }
}

#[test]
fn a_strict_call_is_validated_when_it_is_finished() {
    let schema = json!({"properties": {"days": {"not": {"const": 2}}, "city": {"type": "string"}}});
    for (family, mut model) in models(ToolChoice::Required) {
        model.tools.list[0].parameters = Some(schema.clone());
        let call = one_call(family);
        assert!(model.say(&call).is_some(), "{family}");
        model.tools.list[0].strict = true;
        assert!(model.say(&call.replace('2', "3")).is_some(), "{family}");
        let mut reader = model.reader().unwrap();
        let written = call.bytes().try_for_each(|byte| reader.push(model.token_of(byte)).map(drop));
        assert_refused(written.and_then(|()| reader.end()), "in `weather`, at /days");
    }
}

#[test]
fn the_most_tools_fit_the_limits_of_work() {
    // Each of the other families has the format of one of these.
    let formats = ["hermes", "xml", "llama", "args", "gemma", "pythonic", "minimax"];
    for (family, mut model) in models(ToolChoice::Required).filter(|(family, _)| formats.contains(family)) {
        model.tools.list = most_tools();
        model.tools.single = true;
        assert_eq!(model.sample_answer(2).calls.len(), 1, "{family}");
        model.tools.choice = ToolChoice::Auto;
        for tool in &mut model.tools.list {
            tool.strict = true;
        }
        model.allowed(&mut model.reader().unwrap()).unwrap();
    }
}
