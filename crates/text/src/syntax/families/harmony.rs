//! Harmony, of gpt-oss. Reasoning is on the channel `analysis`, and content on `final`, or on `commentary` if a call
//! follows. A call is a message `to=functions.f` that holds JSON, and ends the answer:
//!
//! ```text
//! <|channel|>analysis<|message|>I will look.<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
//! ```
//!
//! The template puts the recipient before the channel, and the model mostly after it.

use crate::syntax::{Arguments, CallFormat, CallsPerAnswer, Channels, NamedCalls, Pattern, Syntax};

pub(super) static HARMONY: Syntax = Syntax {
    signatures: &["to=functions.{NAME}<|channel|>commentaryjson<|message|>{", "commentaryto=functions.{NAME}"],
    source_hints: &["<|channel|>final<|message|>"],
    markers: &["<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"],
    ends_of_turn: &["<|return|>", "<|call|>"],
    opener: "<|start|>assistant",
    closer: "<|end|>",
    format: CallFormat::Named(NamedCalls::single(
        Pattern(concat!(
            r"(<\|channel\|>(commentary|analysis))? to=functions\.{NAME}(<\|channel\|>(commentary|analysis))?",
            r"(( ?<\|constrain\|> ?| )(json|code))?<\|message\|>",
        )),
        Arguments::Json,
    )),
    calls_per_answer: CallsPerAnswer::One,
    channels: Some(Channels {
        reasoning_header: Pattern(r"(<\|channel\|>commentary( to=assistant)?)?<\|channel\|>analysis<\|message\|>"),
        content_header: Pattern(concat!(
            r"(<\|channel\|>commentary( to=assistant)?)?<\|channel\|>final",
            r"( ?<\|constrain\|> ?[a-zA-Z_]{1,32}| json)?<\|message\|>",
        )),
        preamble_header: Some(Pattern(r"<\|channel\|>commentary<\|message\|>")),
        any_header: Pattern(r"(( to=|<\|channel\|>).{1,256})?<\|message\|>"),
        recipient_mark: " to=",
        reserved_names: &[],
    }),
    efforts: &["low", "medium", "high"],
    ..Syntax::COMMON
};
