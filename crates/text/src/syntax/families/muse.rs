//! Muse Glimmer. Reasoning is a message `to=self`, content one `to=user`, and a call one to its tool:
//!
//! ```text
//!  to=self<|message|>I will look.<|eom|><|start|>assistant to=f<|message|><atem:function_calls>
//! <atem:invoke name="f">
//! <atem:parameter name="a">1</atem:parameter>
//! </atem:invoke>
//! </atem:function_calls><|eot|>
//! ```

use crate::syntax::{Arguments, CallFormat, Channels, NamedCalls, ParameterTags, Pattern, Syntax};

const TAGS: ParameterTags = ParameterTags {
    key_start: r#"<atem:parameter name=""#,
    key_end: r#"">"#,
    value_start: "",
    value_end: "</atem:parameter>",
    call_end: "</atem:invoke>",
};

pub(super) static MUSE: Syntax = Syntax {
    signatures: &[r#"to={NAME}<|message|><atem:function_calls><atem:invokename="{NAME}">"#],
    source_hints: &[" to=self<|message|>"],
    markers: &[
        "<|message|>",
        "<|start|>",
        "<|eom|>",
        "<atem:function_calls>",
        "</atem:function_calls>",
        "<atem:invoke",
        "<atem:parameter",
        TAGS.value_end,
        TAGS.call_end,
    ],
    ends_of_turn: &["<|eot|>"],
    opener: "<|start|>assistant",
    closer: "<|eom|>",
    format: CallFormat::Named(NamedCalls {
        start: Pattern(r" to={NAME}<\|message\|>{SPACE}<atem:function_calls>"),
        head: Pattern(r#"{SPACE}<atem:invoke name="{NAME}">"#),
        arguments: Arguments::Tags(TAGS),
        separator: Some(Pattern::EMPTY),
        end: Pattern("{SPACE}</atem:function_calls>"),
    }),
    channels: Some(Channels {
        reasoning_header: Pattern(r" to=self<\|message\|>"),
        content_header: Pattern(r"( to=user)?<\|message\|>"),
        preamble_header: None,
        any_header: Pattern(r"( to=.{1,256})?<\|message\|>"),
        recipient_mark: " to=",
        reserved_names: &["self", "user"],
    }),
    efforts: &["low", "medium", "high", "xhigh"],
    variable_names: &[("reasoning_effort", "reasoning_strength")],
    ..Syntax::COMMON
};
