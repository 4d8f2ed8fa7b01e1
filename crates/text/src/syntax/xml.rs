//! What ends a value in the [XML format](super::CallFormat::Xml), as models really write it.

use super::{SPACE, TOOL_CALL, TOOL_CALL_END};

pub(crate) const FUNCTION_END: &str = "</function>";
pub(crate) const PARAMETER_END: &str = "</parameter>";
/// Matches `</parameter>` and the ways that models misspell it: `</parameter/>`, `</parameter1>`,
/// `</parameter_function>`.
pub(crate) const LOOSE_PARAMETER_END: &str = "</parameter([/0-9]|_?function)?>?";

/// Matches what ends a text value and also the call.
///
/// A value may itself hold XML, so one closing tag is not enough: it takes two, or one on a line of its own.
pub(crate) fn call_end() -> String {
    let on_its_own_line = format!(r"\n{PARAMETER_END}{SPACE}{FUNCTION_END}");
    let both_closed =
        format!("{LOOSE_PARAMETER_END}{SPACE}{FUNCTION_END}{SPACE}({TOOL_CALL_END}|{TOOL_CALL}|<function=)");
    let one_closed = format!("({LOOSE_PARAMETER_END}|{FUNCTION_END}){SPACE}{TOOL_CALL_END}");
    format!("{on_its_own_line}|{both_closed}|{one_closed}")
}

/// Matches the closing tags after which an answer may end although its call has not.
pub(crate) fn loose_ends() -> String {
    format!("(({LOOSE_PARAMETER_END}|{FUNCTION_END}|{TOOL_CALL_END}){SPACE}){{1,3}}")
}

/// Matches what ends a text value of an enforced call and begins the next parameter.
pub(crate) fn next_parameter() -> String {
    format!(r"({LOOSE_PARAMETER_END}{SPACE}|\n)<parameter=")
}
