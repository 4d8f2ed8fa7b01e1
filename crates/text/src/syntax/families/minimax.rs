//! MiniMax-M2: `<minimax:tool_call><invoke name="f"><parameter name="a">1</parameter></invoke></minimax:tool_call>`.

use crate::syntax::{Arguments, CallFormat, NamedCalls, ParameterTags, Pattern, Syntax};

const CALLS: &str = "<minimax:tool_call>";
const CALLS_END: &str = "</minimax:tool_call>";

pub(super) static MINIMAX: Syntax = Syntax {
    signatures: &[r#"<minimax:tool_call><invokename="{NAME}"><parametername="a">"#],
    markers: &[CALLS, CALLS_END],
    ends_of_turn: &["[e~["],
    opener: CALLS,
    closer: CALLS_END,
    format: CallFormat::Named(NamedCalls {
        start: Pattern::EMPTY,
        head: Pattern(r#"{SPACE}<invoke name="{NAME}">"#),
        arguments: Arguments::Tags(ParameterTags {
            key_start: r#"<parameter name=""#,
            key_end: r#"">"#,
            value_start: "",
            value_end: "</parameter>",
            call_end: "</invoke>",
        }),
        separator: Some(Pattern::EMPTY),
        end: Pattern("{SPACE}</minimax:tool_call>"),
    }),
    ..Syntax::COMMON
};
