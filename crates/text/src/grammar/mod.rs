//! Constrained decoding. Constraints and tools are written as grammars in Lark, from which llguidance computes a token
//! mask for each step.
//!
//! | Module | Job |
//! | --- | --- |
//! | `guide` | follows one answer, and masks its logits |
//! | `constraint`, `calls` | the grammars of constrained content and of tool calls |
//! | `json`, `gbnf` | translate JSON schemas and llama.cpp's grammars |
//! | `lark` | writes Lark |
//! | `compile`, `matcher` | run llguidance within limits |

mod calls;
mod compile;
mod constraint;
mod gbnf;
mod guide;
mod json;
mod lark;
mod matcher;

use crate::excerpt;
pub(crate) use compile::with_deep_stack;
pub use constraint::Constraint;
pub(crate) use guide::Guide;

/// An error of llguidance, in one line.
fn describe_error(error: impl ToString) -> String {
    let text = error.to_string();
    // llguidance asserts this limit, where it checks its others.
    if text.contains("grammar.symbols.len()") {
        return "it has over 65,000 symbols".into();
    }
    let mut message = text.as_str();
    for debug_section in ["<non-verbose/>", "<backtrace>"] {
        if let Some((before, _)) = message.split_once(debug_section) {
            message = before;
        }
    }
    excerpt(message.split_whitespace().collect::<Vec<_>>().join(" "))
}
