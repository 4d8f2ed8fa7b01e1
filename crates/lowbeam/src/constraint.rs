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

    /// JSON that is valid by this schema.
    pub fn json_schema(schema: Value) -> Self {
        Self(lowbeam_text::Constraint::Schema(schema))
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
