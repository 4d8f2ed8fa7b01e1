//! The Pythonic calls of LFM2 and LFM2.5: `<|tool_call_start|>[f(a=1, b="text")]<|tool_call_end|>`.
//!
//! The models write JSON instead if the system prompt asks for it. Their older templates show no earlier calls.

use serde_json::Value as Json;

use crate::syntax::{
    Arguments, CallFormat, JsonCalls, Literals, NamedCalls, Pattern, Quote, Supplement, Syntax,
    supplement::{join, name, spaced_literal},
};

const CALLS: &str = "<|tool_call_start|>";
const CALLS_END: &str = "<|tool_call_end|>";

pub(super) static PYTHONIC: Syntax = Syntax {
    signatures: &["<|tool_call_start|>[{NAME}(a="],
    source_hints: &["List of tools: "],
    markers: &[CALLS, CALLS_END],
    opener: CALLS,
    closer: CALLS_END,
    format: CallFormat::Named(NamedCalls {
        start: Pattern(r"{SPACE}\["),
        head: Pattern("{SPACE}{NAME}"),
        arguments: Arguments::Literals(Literals {
            quotes: &[Quote::Python('"'), Quote::Python('\'')],
            are_keyword_arguments: true,
        }),
        separator: Some(Pattern(",")),
        end: Pattern(r"{SPACE}\]{SPACE}<\|tool_call_end\|>"),
    }),
    related_formats: &[CallFormat::Json(JsonCalls::PLAIN)],
    calls_supplement: Some(Supplement { separator: "", write: write_calls }),
    ..Syntax::COMMON
};

fn write_calls(functions: &[&Json]) -> String {
    format!("{CALLS}[{}]{CALLS_END}", join(functions, ", ", write_call))
}

fn write_call(function: &Json) -> String {
    let mut arguments = Vec::new();
    for (key, value) in function["arguments"].as_object().into_iter().flatten() {
        arguments.push(format!("{key}={}", spaced_literal(value, python_scalar)));
    }
    format!("{}({})", name(function), arguments.join(", "))
}

fn python_scalar(scalar: &Json) -> String {
    match scalar {
        Json::Null => "None".into(),
        Json::Bool(true) => "True".into(),
        Json::Bool(false) => "False".into(),
        // Python reads JSON's strings and numbers.
        other => other.to_string(),
    }
}
