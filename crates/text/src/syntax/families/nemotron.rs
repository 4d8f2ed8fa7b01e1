//! Nemotron Nano 2: `<TOOLCALL>[{"name": "f", "arguments": {"a": 1}}]</TOOLCALL>`. Nemotron 3 has Qwen's XML.

use crate::syntax::Syntax;

const CALLS: &str = "<TOOLCALL>";
const CALLS_END: &str = "</TOOLCALL>";

pub(super) static NEMOTRON: Syntax = Syntax {
    signatures: &[r#"<TOOLCALL>[{"name":"{NAME}","arguments":"#],
    markers: &[CALLS, CALLS_END],
    opener: CALLS,
    closer: CALLS_END,
    ..Syntax::COMMON
};
