//! Writing into a message what a family's template leaves out: the tools on offer, or earlier calls.

use serde_json::{Value as Json, json};

/// Templates need a call's arguments as an object. Arguments that do not parse, as when a limit cut them short, become
/// the one value of an object with this key. `tojson` prints that value in place of the object.
pub(crate) const UNPARSED_ARGUMENTS: &str = "unparsed_arguments";

/// A text that is appended to a message's content.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Supplement {
    /// What stands between the two, if there is content.
    pub separator: &'static str,
    /// Writes the text, given the `function` of each tool or of each call, in OpenAI's shape.
    pub write: fn(&[&Json]) -> String,
}

/// A call's arguments as JSON, or as they were written if they are none.
pub(crate) fn arguments_text(function: &Json) -> String {
    match function["arguments"][UNPARSED_ARGUMENTS].as_str() {
        Some(unparsed) => unparsed.to_owned(),
        None => spaced_json(&function["arguments"]),
    }
}

pub(super) fn name(function: &Json) -> &str {
    function["name"].as_str().unwrap_or_default()
}

/// Writes each function, with `separator` between them.
pub(super) fn join(functions: &[&Json], separator: &str, write: impl Fn(&Json) -> String) -> String {
    functions.iter().map(|function| write(function)).collect::<Vec<_>>().join(separator)
}

/// Calls as a JSON list of objects.
pub(super) fn json_calls(functions: &[&Json]) -> String {
    let write =
        |function: &Json| format!(r#"{{"name": {}, "arguments": {}}}"#, function["name"], arguments_text(function));
    format!("[{}]", join(functions, ", ", write))
}

/// JSON with a space after each comma and colon, as models have mostly seen it.
pub(super) fn spaced_json(json: &Json) -> String {
    spaced_literal(json, Json::to_string)
}

/// A value laid out as in [`spaced_json`], with each scalar as `write_scalar` spells it.
pub(super) fn spaced_literal(json: &Json, write_scalar: fn(&Json) -> String) -> String {
    let write = |value: &Json| spaced_literal(value, write_scalar);
    match json {
        Json::Array(items) => format!("[{}]", items.iter().map(write).collect::<Vec<_>>().join(", ")),
        Json::Object(fields) => {
            let field = |(key, value): (&String, &Json)| format!("{}: {}", json!(key), write(value));
            format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
        }
        scalar => write_scalar(scalar),
    }
}
