//! Phi-4-mini: `<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]<|/tool_call|>`.
//!
//! Its template shows no calls, and wants the tools as a field of the system message.

use serde_json::Value as Json;

use crate::syntax::{
    Supplement, Syntax,
    supplement::{join, json_calls, spaced_json},
};

const CALLS: &str = "<|tool_call|>";
const CALLS_END: &str = "<|/tool_call|>";
const TOOLS: &str = "<|tool|>";
const TOOLS_END: &str = "<|/tool|>";

pub(super) static PHI: Syntax = Syntax {
    signatures: &[r#"<|tool_call|>[{"name":"{NAME}","arguments":{"a":"b"}}]<|/tool_call|>"#],
    source_hints: &[TOOLS, TOOLS_END],
    markers: &[CALLS, CALLS_END],
    opener: CALLS,
    closer: CALLS_END,
    tools_supplement: Some(Supplement { separator: "", write: describe_tools }),
    calls_supplement: Some(Supplement { separator: "", write: write_calls }),
    ..Syntax::COMMON
};

fn describe_tools(functions: &[&Json]) -> String {
    format!("{TOOLS}[{}]{TOOLS_END}", join(functions, ", ", spaced_json))
}

fn write_calls(functions: &[&Json]) -> String {
    format!("{CALLS}{}{CALLS_END}", json_calls(functions))
}
