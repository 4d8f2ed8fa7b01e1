//! The grammar of an answer that has tools: where calls may stand, and what may surround them.
//!
//! It allows the ways in which models really write calls, with tags and line breaks missing or out of place, since a
//! mask that corrects a model's spelling can also change its meaning. It insists only that a call names a known tool,
//! and that the tool-call parser can read its arguments.
//!
//! | Module | Writes |
//! | --- | --- |
//! | `inline`, `messages` | the whole answer: content with calls in it, or a row of messages |
//! | `writer` | the calls after one opener, in any of the formats `json`, `xml` and `named` |
//! | `parameters` | arguments whose values stand between tags, for `xml` and `tags` |

mod inline;
mod json;
mod messages;
mod named;
mod parameters;
mod tags;
mod writer;
mod xml;

use super::{
    constraint::{Constraint, content_schema_rule},
    lark::Lark,
};
use crate::{Error, Result};
pub(super) use inline::body_with_tools;
pub(super) use messages::{lead_in_to_content, messages_with_tools};

const ANY_TEXT: &str = "(?s:.+)";

/// The rule for constrained content, where the model may make calls instead.
fn content_beside_calls(lark: &mut Lark, constraint: &Constraint) -> Result<String> {
    match constraint {
        Constraint::Schema(schema) => content_schema_rule(lark, schema),
        _ => Err(ambiguous("a regular expression or a grammar could spell a call")),
    }
}

/// The error for a request whose content could not be told from a call.
fn ambiguous(reason: &str) -> Error {
    Error::new(format!(
        "a constraint cannot go with optional tools here, since {reason}; set tool_choice to none or required"
    ))
}
