//! The two syntaxes of Qwen, which many other families have taken over. Models of either also write the other.

use crate::syntax::{CallFormat, JsonCalls, Syntax};

/// `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`: Hermes, Qwen2, Qwen3, Granite 4.
pub(super) static HERMES: Syntax = Syntax {
    signatures: &[r#"<tool_call>{"name":"{NAME}","arguments":"#],
    related_formats: &[CallFormat::Xml],
    ..Syntax::COMMON
};

/// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`: Qwen3.5, Qwen3-Coder, Nemotron 3, LFM3.
pub(super) static XML: Syntax = Syntax {
    signatures: &["<tool_call><function={NAME}><parameter="],
    format: CallFormat::Xml,
    related_formats: &[CallFormat::Json(JsonCalls::PLAIN)],
    ..Syntax::COMMON
};
