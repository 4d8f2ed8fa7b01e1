//! Gemma 4: `<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`. After its calls, the model opens the first result.

use crate::syntax::{Arguments, CallFormat, Literals, NamedCalls, Pattern, Quote, Syntax};

const CALL: &str = "<|tool_call>";
const CALL_END: &str = "<tool_call|>";
const QUOTE: &str = r#"<|"|>"#;

pub(super) static GEMMA: Syntax = Syntax {
    signatures: &["<|tool_call>call:{NAME}{a:"],
    markers: &[CALL, CALL_END, QUOTE],
    ends_of_turn: &["<turn|>", "<|tool_response>"],
    opener: CALL,
    closer: CALL_END,
    format: CallFormat::Named(NamedCalls {
        start: Pattern::EMPTY,
        head: Pattern("{SPACE}call:{NAME}"),
        arguments: Arguments::Literals(Literals { quotes: &[Quote::Marker(QUOTE)], are_keyword_arguments: false }),
        separator: None,
        end: Pattern(r"{SPACE}<tool_call\|>"),
    }),
    ..Syntax::COMMON
};
