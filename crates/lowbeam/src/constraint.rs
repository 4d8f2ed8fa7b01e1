//! What an answer must look like.

use serde_json::{Value, json};

/// A form that an answer's text is held to, after any reasoning; see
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

/// Takes a schema out of the wrappings that the APIs put around one. None of their keys is a keyword of JSON Schema, so
/// as a schema a wrapping would allow anything.
fn unwrapped(mut schema: Value) -> Value {
    const INNER: [&str; 7] =
        ["response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema"];
    loop {
        let Some(fields) = schema.as_object() else { return schema };
        let Some(inner) = INNER.into_iter().find(|&key| schema[key].is_object()) else { return schema };
        let is_label = |(key, value): (&String, &Value)| match key.as_str() {
            "type" => ["json_schema", "json_object", "function"].iter().any(|kind| value == kind),
            key => key == inner || ["name", "description", "strict", "title", "$schema"].contains(&key),
        };
        if !fields.iter().all(is_label) {
            return schema;
        }
        schema = schema[inner].take();
    }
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
