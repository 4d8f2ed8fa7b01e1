//! The two syntaxes of Mistral. In either a call may have an id, which is not passed on.

use crate::syntax::{Arguments, CallFormat, JsonCalls, NamedCalls, Pattern, Syntax};

const TOOL_CALLS: &str = "[TOOL_CALLS]";
const MISTRAL: Syntax = Syntax {
    markers: &[TOOL_CALLS, "[CALL_ID]", "[ARGS]"],
    opener: TOOL_CALLS,
    call_id_len: Some(9),
    ..Syntax::COMMON
};

/// `[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]`: Mistral Nemo, Mixtral.
pub(super) static LIST: Syntax = Syntax {
    signatures: &[r#"[TOOL_CALLS][{"name":"{NAME}","arguments":"#],
    format: CallFormat::Json(JsonCalls {
        after_arguments: Pattern(r#"(,{SPACE}"id": ?"[a-zA-Z0-9]{9}")?"#),
        ..JsonCalls::PLAIN
    }),
    ..MISTRAL
};

/// `[TOOL_CALLS]f[ARGS]{"a": 1}`: Mistral Small 3.2, Ministral 3.
pub(super) static ARGS: Syntax = Syntax {
    signatures: &["[TOOL_CALLS]{NAME}[ARGS]", "[TOOL_CALLS]{NAME}[CALL_ID]"],
    format: CallFormat::Named(NamedCalls::single(
        Pattern(r" ?{NAME}((\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\])?"),
        Arguments::Json,
    )),
    related_formats: &[CallFormat::Json(JsonCalls::PLAIN)],
    ..MISTRAL
};
