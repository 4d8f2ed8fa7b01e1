//! The two syntaxes of DeepSeek V3, each a row of calls between two markers.
//!
//! The family's templates do not show the tools, which its model cards put into the system prompt.

use serde_json::Value as Json;

use crate::syntax::{
    Arguments, CallFormat, NamedCalls, Pattern, Supplement, Syntax, arguments_text,
    supplement::{join, name, spaced_json},
};

const CALLS: &str = "<｜tool▁calls▁begin｜>";
const CALLS_END: &str = "<｜tool▁calls▁end｜>";
const CALL: &str = "<｜tool▁call▁begin｜>";
const CALL_END: &str = "<｜tool▁call▁end｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";

const DEEPSEEK: Syntax = Syntax {
    markers: &[CALLS, CALLS_END, CALL, CALL_END, SEPARATOR],
    opener: CALLS,
    closer: CALLS_END,
    variable_names: &[("enable_thinking", "thinking")],
    ..Syntax::COMMON
};

/// V3 and R1 write the word `function`, the name, and the arguments as a block of code.
pub(super) static V3: Syntax = Syntax {
    signatures: &["<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}```json{"],
    source_hints: &[SEPARATOR, "```json"],
    format: CallFormat::Named(NamedCalls {
        start: Pattern::EMPTY,
        head: Pattern(r"{SPACE}<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json"),
        arguments: Arguments::Json,
        separator: Some(Pattern("{SPACE}```{SPACE}<｜tool▁call▁end｜>")),
        end: Pattern("{SPACE}```{SPACE}<｜tool▁call▁end｜>{SPACE}<｜tool▁calls▁end｜>"),
    }),
    tools_supplement: Some(Supplement { separator: "\n\n", write: |tools| describe_tools(tools, v3_call) }),
    calls_supplement: Some(Supplement { separator: "", write: write_v3_calls }),
    ..DEEPSEEK
};

/// V3.1 writes only the name and the arguments.
pub(super) static V3_1: Syntax = Syntax {
    signatures: &["<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{"],
    format: CallFormat::Named(NamedCalls {
        start: Pattern::EMPTY,
        head: Pattern("{SPACE}<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>"),
        arguments: Arguments::Json,
        separator: Some(Pattern("{SPACE}<｜tool▁call▁end｜>")),
        end: Pattern("{SPACE}<｜tool▁call▁end｜>{SPACE}<｜tool▁calls▁end｜>"),
    }),
    tools_supplement: Some(Supplement { separator: "\n\n", write: |tools| describe_tools(tools, v3_1_call) }),
    ..DEEPSEEK
};

fn v3_call(name: &str, arguments: &str) -> String {
    format!("{CALL}function{SEPARATOR}{name}\n```json\n{arguments}\n```{CALL_END}")
}

fn v3_1_call(name: &str, arguments: &str) -> String {
    format!("{CALL}{name}{SEPARATOR}{arguments}{CALL_END}")
}

fn write_v3_calls(functions: &[&Json]) -> String {
    let calls = join(functions, "\n", |function| v3_call(name(function), &arguments_text(function)));
    format!("{CALLS}{calls}{CALLS_END}")
}

/// The headings are those of V3.1's model card. `write_call` takes a name and arguments.
fn describe_tools(functions: &[&Json], write_call: fn(&str, &str) -> String) -> String {
    let sections = join(functions, "\n\n", |function| {
        let description = function["description"].as_str().unwrap_or_default();
        let parameters = spaced_json(&function["parameters"]);
        format!("### {}\nDescription: {description}\n\nParameters: {parameters}", name(function))
    });
    let example = write_call("tool_name", r#"{"key": "value"}"#);
    format!(
        "## Tools\nYou can call these tools:\n\n{sections}\n\n\
         Write a call in exactly this format, with arguments that fit the tool's parameters:\n{CALLS}{example}{CALLS_END}"
    )
}
