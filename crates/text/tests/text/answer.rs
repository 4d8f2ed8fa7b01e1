use lowbeam_text::{Constraint, Piece, ToolChoice};
use serde_json::{Value, json};

use crate::{
    assert_refused,
    model::{Answer, FAMILIES, Model, template, tool, tools},
};

const ARGUMENTS: &str = r#"{"city": "歪 } \"</tool_call>\\", "days": 2}"#;

/// A call of `weather` with `ARGUMENTS`, then one of `now` if `both`.
fn calls(family: &str, both: bool) -> String {
    let second = |text: &str| if both { text.to_owned() } else { String::new() };
    let json = format!(r#"{{"name": "weather", "arguments": {ARGUMENTS}"#);
    match family {
        "xml" => {
            "<tool_call>\n<function=weather>\n<parameter=city>\n歪 } \"</tool_call>\\\n</parameter>\n\
             <parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
                .to_owned()
                + &second("\n<tool_call>\n<function=now>\n</function>\n</tool_call>")
        }
        "llama" => {
            format!(r#"{{"name": "weather", "parameters": {ARGUMENTS}}}"#)
                + &second(r#"{"name": "now", "parameters": {}}"#)
        }
        "list" => {
            format!(r#"[TOOL_CALLS][{json}, "id": "abcdEF123"}}{}]"#, second(r#", {"name": "now", "arguments": {}}"#))
        }
        "args" => {
            format!("[TOOL_CALLS]weather[ARGS]{ARGUMENTS}") + &second("[TOOL_CALLS]now[CALL_ID]abcdEF123[ARGS]{}")
        }
        "plain" => format!("<tool_call>[{json}}}{}]</tool_call>", second(r#", {"name": "now", "arguments": {}}"#)),
        _ => {
            format!("<tool_call>\n{json}}}\n</tool_call>")
                + &second("\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>")
        }
    }
}

/// Each family, with markers as control tokens and as plain text.
fn models(choice: ToolChoice) -> impl Iterator<Item = (&'static str, Model)> {
    let kinds = FAMILIES.into_iter().flat_map(|family| [(family, true), (family, false)]);
    kinds.map(move |(family, controls)| {
        let mut model = Model::new(&template(family), controls);
        model.tools = tools(choice.clone());
        (family, model)
    })
}

/// `opened`: whether the prompt ends with `<think>`.
fn thinker(family: &str, controls: bool, opened: bool) -> Model {
    Model::new(&(template(family) + if opened { "<think>\n" } else { "{# <think> #}" }), controls)
}

#[test]
fn reasoning_is_set_apart() {
    for controls in [true, false] {
        let model = thinker("hermes", controls, false);
        let answer = model.say("\n<think>\nIs a < b?\n\nYes </thin.\n</think>\n\nThe end </thin\n");
        assert_eq!(answer.unwrap(), Answer::of("Is a < b?\n\nYes </thin.", "The end </thin\n", &[]));
        assert_eq!(model.say("<think></think>The").unwrap(), Answer::of("", "The", &[]));
        assert_eq!(model.say("<think>cut </th").unwrap(), Answer::of("cut </th", "", &[]));
        for text in [" <thin", "  plain <think>a</think>", &format!("{}<think>a", " ".repeat(40))] {
            assert_eq!(model.say(text).unwrap(), Answer::of("", text, &[]));
        }
        assert_eq!(thinker("xml", controls, true).say("So.\n</think>\n\nHi").unwrap(), Answer::of("So.", "Hi", &[]));
    }
    // Neither a template without reasoning nor one that has closed it looks for any.
    for end in ["", "<think>\n\n</think>\n\n"] {
        let text = "<think>a</think>b";
        assert_eq!(Model::new(&(template("plain") + end), false).say(text).unwrap(), Answer::of("", text, &[]));
    }
    let mistral = Model::new(&(template("args") + "{# [THINK] #}"), false);
    assert_eq!(mistral.say("[THINK]a[/THINK]b").unwrap(), Answer::of("a", "b", &[]));
}

#[test]
fn each_familys_calls_are_read() {
    let (one, two) = ([("weather", ARGUMENTS)], [("weather", ARGUMENTS), ("now", "{}")]);
    for (family, mut model) in models(ToolChoice::Auto).chain(models(ToolChoice::Required)) {
        let is_auto = model.tools.choice == ToolChoice::Auto;
        assert_eq!(model.say(&calls(family, false)), Some(Answer::of("", "", &one)), "{family}");
        let expected = (family != "llama").then(|| Answer::of("", "", &two));
        assert_eq!(model.say(&calls(family, true)), expected, "{family}");
        let tag = if family == "llama" { "<|python_tag|>" } else { "" };
        let introduced = model.say(&format!("One <moment>.\n\n{tag}{}", calls(family, false)));
        assert_eq!(introduced, is_auto.then(|| Answer::of("", "One <moment>.", &one)), "{family}");
        for text in ["", " Just [TOOL text <tool_ \n", r#"{"name": "Ada", "parameters": {}}"#, r#"{"name": "weather""#]
        {
            assert_eq!(model.say(text), is_auto.then(|| Answer::of("", text, &[])), "{family}");
        }
        model.tools.single = true;
        assert_eq!(model.say(&calls(family, true)), None, "{family}");
    }
}

#[test]
fn llama_spaces_its_calls_in_several_ways() {
    let mut model = Model::new(&template("llama"), true);
    model.tools = tools(ToolChoice::Auto);
    let heads =
        [r#"{"name":"now","parameters":"#, "{\n  \"type\": \"function\",\n  \"name\": \"now\",\n  \"parameters\": "];
    for head in heads {
        assert_eq!(model.say(&format!("{head}{{}}\n}}")), Some(Answer::of("", "", &[("now", "{}")])));
    }
}

#[test]
fn a_call_that_has_begun_is_well_formed() {
    for (family, model) in models(ToolChoice::Auto) {
        let call = calls(family, false);
        let broken = [
            &call[..call.find('歪').unwrap()],
            &call.replace("\"days\":", "days:").replace("<parameter=city", "<city"),
        ];
        broken.iter().for_each(|text| assert_eq!(model.say(text), None, "{family}: {text}"));
        assert!(model.say(&call.replace("weather", "whether")).is_none_or(|answer| answer.calls.is_empty()));
    }
}

#[test]
fn the_schema_holds_when_a_call_is_forced_or_strict() {
    for (family, mut model) in models(ToolChoice::Auto) {
        let late = calls(family, false).replace(": 2", ": 20").replace("\n2\n", "\n20\n");
        assert!(model.say(&late).is_some(), "{family}");
        model.tools.list[0].strict = true;
        assert!(model.say(&late).is_none() && model.say(&calls(family, false)).is_some(), "{family}");
        model.tools = tools(ToolChoice::Named("now".into()));
        assert_eq!(model.say(&calls(family, false)), None);
        assert_eq!(model.babble(1), Answer::of("", "", &[("now", "{}")]));
    }
}

#[test]
fn whatever_a_forced_model_picks_is_a_valid_call() {
    let is_unit = |value: &Value| value == "C" || value == "1";
    for (family, model) in models(ToolChoice::Required) {
        for answer in (0..12).map(|seed| model.babble(seed)) {
            assert!(answer.text.is_empty() && !answer.calls.is_empty(), "{family}: {answer:?}");
            for (name, text) in &answer.calls {
                let arguments: Value = serde_json::from_str(text).unwrap_or_else(|_| panic!("{family}: {text}"));
                let fits = |(key, value): (&String, &Value)| match key.as_str() {
                    "city" => value.is_string(),
                    "days" => (1..=9).any(|days| value.as_f64() == Some(days.into())),
                    "unit" => is_unit(value),
                    "note" => value.is_string() || value.is_null(),
                    "code" => {
                        value.as_str().is_some_and(|code| code.len() == 2 && code.chars().all(|c| "abc".contains(c)))
                    }
                    "also" => value.as_array().is_some_and(|units| units.len() <= 2 && units.iter().all(is_unit)),
                    "fast" => value.is_boolean(),
                    _ => false,
                };
                let is_whole = ["city", "days"].iter().all(|key| arguments.get(key).is_some());
                let is_weather = name == "weather" && is_whole && arguments.as_object().unwrap().iter().all(fits);
                assert!(is_weather || name == "now" && arguments == json!({}), "{family}: {name} {text}");
            }
        }
    }
}

#[test]
fn none_forbids_calls() {
    for (family, model) in models(ToolChoice::None) {
        assert_eq!(model.say(&calls(family, false)), None, "{family}");
        assert_eq!(model.say("No <tool> [TOOL]. "), Some(Answer::of("", "No <tool> [TOOL]. ", &[])));
    }
}

#[test]
fn xml_values_take_their_types_from_the_schema() {
    let mut model = Model::new(&template("xml"), true);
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
        let arguments = &model.say(&call).unwrap().calls[0].1;
        assert_eq!(serde_json::from_str::<Value>(arguments).unwrap(), json!({key: value}));
    }
}

#[test]
fn arguments_are_sent_as_they_come() {
    for (family, model) in models(ToolChoice::Auto) {
        let (mut reader, call) = (model.reader().unwrap(), calls(family, false));
        let ids = model.tokenizer.encode_raw(&call[..call.find('歪').unwrap() + 3]).unwrap();
        let last = ids.into_iter().flat_map(|id| reader.push(id).unwrap()).last();
        assert!(matches!(&last, Some(Piece::Arguments(text)) if text.ends_with('歪')), "{family}: {last:?}");
    }
}

#[test]
fn calls_follow_reasoning() {
    for (controls, opened) in [(true, true), (true, false), (false, true), (false, false)] {
        let mut model = thinker("hermes", controls, opened);
        let thought = format!("{}I may write <tool_call> now.\n", if opened { "" } else { "<think>\n" });
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            model.tools = tools(choice.clone());
            let answer = model.say(&format!("{thought}</think>\n\n{}", calls("hermes", false)));
            assert_eq!(answer, Some(Answer::of("I may write <tool_call> now.", "", &[("weather", ARGUMENTS)])));
            assert_eq!(model.say(&thought).is_some(), choice == ToolChoice::Auto);
        }
    }
}

#[test]
fn a_marker_that_must_come_is_its_own_token() {
    let mut model = thinker("hermes", true, false);
    model.tools = tools(ToolChoice::Required);
    let allowed = model.allowed(&mut model.reader().unwrap()).unwrap();
    assert_eq!(allowed, model.tokenizer.encode_raw("<think><tool_call>").unwrap());
}

#[test]
fn stop_strings_apply_to_the_content_alone() {
    let mut model = thinker("hermes", true, false);
    (model.tools, model.stops) = (tools(ToolChoice::Auto), vec!["days".into()]);
    let answer = model.say(&format!("<think>days</think>\n\nA day{}", calls("hermes", false)));
    assert_eq!(answer, Some(Answer::of("days", "A day", &[("weather", ARGUMENTS)])));
    assert_eq!(model.say(&format!("Two days{}", calls("hermes", false))), Some(Answer::of("", "Two ", &[])));
}

#[test]
fn with_a_schema_the_answer_is_calls_or_content() {
    for (family, mut model) in models(ToolChoice::Auto) {
        model.constraint = Some(Constraint::Schema(json!({"type": "array"})));
        if family == "llama" {
            assert_refused(model.reader(), "tool_choice");
        } else {
            let content = r#"["<tool_call> [TOOL_CALLS]"]"#;
            assert_eq!(model.say(content), Some(Answer::of("", content, &[])), "{family}");
            assert_eq!(model.say(&calls(family, false)), Some(Answer::of("", "", &[("weather", ARGUMENTS)])));
            assert_eq!(model.say("Hello"), None);
            assert_eq!(model.say(&format!(" {}", calls(family, false))), None, "{family}");
            assert_eq!(model.say(&format!("[]{}", calls(family, false))), None, "{family}");
        }
        model.constraint = Some(Constraint::Regex("a+".into()));
        assert_refused(model.reader(), "tool_choice");
        model.tools.choice = ToolChoice::None;
        assert!(model.say("aa").is_some() && model.say(&calls(family, false)).is_none());
        model.tools.choice = ToolChoice::Required;
        assert!(model.say("aa").is_none() && model.say(&calls(family, false)).is_some());
    }
}

#[test]
fn unusable_tools_are_refused() {
    for family in ["hermes", "xml"] {
        let mut model = Model::new(&template(family), true);
        let mut start = |list, choice| {
            (model.tools.list, model.tools.choice) = (list, choice);
            model.reader()
        };
        let with = |property| vec![tool("f", None), tool("g", Some(json!({"properties": {"a": property}})))];
        assert_refused(start(vec![tool("a b", None)], ToolChoice::Auto), "a name is");
        assert_refused(start(vec![tool("f", None); 2], ToolChoice::Auto), "two tools");
        assert_refused(start(vec![tool("f", None); 513], ToolChoice::Auto), "the limit is 512");
        assert_refused(start(vec![tool("f", Some(json!({"type": "array"})))], ToolChoice::Auto), "`type`");
        assert_refused(start(vec![], ToolChoice::Required), "no tools");
        assert_refused(start(vec![tool("f", None)], ToolChoice::Named("g".into())), "`g`");
        assert_refused(
            start(with(json!({"pattern": "(unclosed"})), ToolChoice::Required),
            "`g`: the schema is malformed: at #/properties/a/pattern",
        );
        let unique = || with(json!({"type": "array", "uniqueItems": true}));
        assert_eq!(start(unique(), ToolChoice::Required).unwrap().unenforced(), ["uniqueItems"]);
        assert!(start(unique(), ToolChoice::Auto).unwrap().unenforced().is_empty());
    }
}

#[test]
fn a_strict_call_is_validated_when_it_is_finished() {
    let schema = json!({"properties": {"days": {"not": {"const": 2}}, "city": {"type": "string"}}});
    for (family, mut model) in models(ToolChoice::Required) {
        model.tools.list[0].parameters = Some(schema.clone());
        let call = calls(family, false);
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
    for (family, mut model) in models(ToolChoice::Required).step_by(2) {
        let parameters = |n| json!({"properties": {format!("p{n}"): {"type": "integer", "minimum": 0, "maximum": n}}});
        model.tools.list = (0..512).map(|n| tool(&format!("tool_{n}"), Some(parameters(n)))).collect();
        model.tools.single = true;
        assert_eq!(model.babble(2).calls.len(), 1, "{family}");
        model.tools.choice = ToolChoice::Auto;
        model.tools.list.iter_mut().for_each(|tool| tool.strict = true);
        model.allowed(&mut model.reader().unwrap()).unwrap();
    }
}
