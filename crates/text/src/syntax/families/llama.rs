//! Llama 3.1 to 3.3: `{"name": "f", "parameters": {"a": 1}}`, as the whole answer or after `<|python_tag|>`.

use crate::syntax::{CallFormat, CallsPerAnswer, JsonCalls, Pattern, Syntax};

const PYTHON_TAG: &str = "<|python_tag|>";
const CALL: JsonCalls = JsonCalls { before_name: Pattern(r#"("type" ?: ?"function",{SPACE})?"#), ..JsonCalls::PLAIN };

pub(super) static LLAMA: Syntax = Syntax {
    signatures: &[
        r#"<|end_header_id|>{"name":"{NAME}","parameters":"#,
        r#"<|python_tag|>{"name":"{NAME}","parameters":"#,
    ],
    markers: &[PYTHON_TAG],
    opener: PYTHON_TAG,
    format: CallFormat::Json(CALL),
    calls_per_answer: CallsPerAnswer::One,
    bare_format: Some(CALL),
    ..Syntax::COMMON
};
