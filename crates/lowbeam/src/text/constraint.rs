//! Constrained decoding: JSON schemas, regular expressions and grammars that an answer must fit.

use serde_json::{Value, json};

/// A form that constrained decoding holds an answer's text to, after any reasoning; see
/// [`GenerateOptions::constraint`](crate::GenerateOptions::constraint). An answer that finishes with
/// [`Finish::EndOfText`](crate::Finish::EndOfText) fits it, unless it is tool calls.
///
/// It is compiled when a generation starts, and a malformed one is then an error of kind
/// [`InvalidInput`](crate::ErrorKind::InvalidInput). The model does not see it, so ask for the form in the prompt too.
#[derive(Clone, Debug, PartialEq)]
pub struct Constraint(pub(crate) lowbeam_text::Constraint);

impl Constraint {
    /// Any JSON object.
    pub fn json() -> Self {
        Self::json_schema(json!({ "type": "object" }))
    }

    /// JSON that is valid by this schema, which may be wrapped as in OpenAI's `response_format` or its `json_schema`.
    pub fn json_schema(schema: Value) -> Self {
        Self(lowbeam_text::Constraint::Schema(unwrapped(schema)))
    }

    /// Text that matches as a whole, in the syntax of the `regex` crate; `\d` and `\w` are ASCII.
    pub fn regex(pattern: &str) -> Self {
        Self(lowbeam_text::Constraint::Regex(pattern.into()))
    }

    /// Text that a grammar derives: from its rule `start` in llguidance's dialect of Lark, or from `root` in GBNF.
    pub fn grammar(lark: &str) -> Self {
        Self(lowbeam_text::Constraint::Grammar(lark.into()))
    }
}

/// The keys under which OpenAI's and Anthropic's APIs put a schema, or a further wrapper around one.
const WRAPPER_KEYS: [&str; 7] =
    ["response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema"];
/// The other keys that a wrapper may have, besides `type`.
const WRAPPER_LABELS: [&str; 5] = ["name", "description", "strict", "title", "$schema"];
/// The values that a wrapper's `type` may have.
const WRAPPER_TYPES: [&str; 3] = ["json_schema", "json_object", "function"];

/// Takes a schema out of the wrappers that the APIs put around one. A wrapper has no keyword of JSON Schema that
/// restricts anything, so as a schema it would allow every answer.
fn unwrapped(mut schema: Value) -> Value {
    while let Some(key) = wrapped_under(&schema) {
        schema = schema[key].take();
    }
    schema
}

/// If `value` is a wrapper, the key of what it wraps.
fn wrapped_under(value: &Value) -> Option<&'static str> {
    let fields = value.as_object()?;
    let inner_key = WRAPPER_KEYS.into_iter().find(|&key| value[key].is_object())?;
    let is_wrapper = fields.iter().all(|(key, field)| match key.as_str() {
        "type" => WRAPPER_TYPES.iter().any(|wrapper_type| field == wrapper_type),
        key => key == inner_key || WRAPPER_LABELS.contains(&key),
    });
    is_wrapper.then_some(inner_key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_wrapping_comes_off_and_a_schema_stays_whole() {
        let schema = json!({"type": "object", "properties": {"schema": {"type": "string"}}, "schema": {}});
        let named = json!({"name": "answer", "strict": true, "schema": schema});
        let format = json!({"type": "json_schema", "json_schema": named});
        let flat = json!({"type": "json_schema", "name": "answer", "schema": schema});
        let tool = json!({"type": "function", "function": {"name": "answer", "parameters": schema}});
        for wrapped in [&schema, &named, &format, &flat, &tool, &json!({"response_format": format})] {
            assert_eq!(unwrapped(wrapped.clone()), schema);
        }
    }
}
