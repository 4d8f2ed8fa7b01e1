//! `<tool_call>[{"name": "f", "arguments": {"a": 1}}]</tool_call>`, once, at the end of the answer.
//!
//! lowbeam teaches this to a model whose template has no tools, or a syntax that lowbeam does not know. It is a list
//! because a list ends: given one marker for each call, such a model would repeat itself.

use serde_json::{Value as Json, json};

use crate::syntax::{
    CallsPerAnswer, Supplement, Syntax, TOOL_CALL, TOOL_CALL_END,
    supplement::{json_calls, spaced_json},
};

const INTRODUCTION: &str = "You can call these functions:";
const INSTRUCTION: &str = "To call them, reply with nothing but a JSON list, in this format:\n\
    <tool_call>[{\"name\": \"function_name\", \"arguments\": {\"key\": \"value\"}}]</tool_call>\n\
    If you need no function, or have the results already, answer in plain words.";

pub(crate) static FALLBACK: Syntax = Syntax {
    calls_per_answer: CallsPerAnswer::OneList,
    allows_empty_list: true,
    tools_supplement: Some(Supplement { separator: "\n\n", write: describe_tools }),
    calls_supplement: Some(Supplement { separator: "\n", write: write_calls }),
    ..Syntax::COMMON
};

fn describe_tools(functions: &[&Json]) -> String {
    let tools = functions.iter().map(|function| json!({"type": "function", "function": function})).collect();
    format!("{INTRODUCTION}\n<tools>{}</tools>\n\n{INSTRUCTION}", spaced_json(&tools))
}

fn write_calls(functions: &[&Json]) -> String {
    format!("{TOOL_CALL}{}{TOOL_CALL_END}", json_calls(functions))
}
