//! GLM-4.5, GLM-4.7 and Laguna: `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`. The older ones
//! put each tag on a line of its own.

use crate::syntax::{Arguments, CallFormat, NamedCalls, ParameterTags, Pattern, Syntax, TOOL_CALL_END};

const TAGS: ParameterTags = ParameterTags {
    key_start: "<arg_key>",
    key_end: "</arg_key>",
    value_start: "<arg_value>",
    value_end: "</arg_value>",
    call_end: TOOL_CALL_END,
};

pub(super) static GLM: Syntax = Syntax {
    signatures: &["<tool_call>{NAME}<arg_key>a</arg_key><arg_value>"],
    markers: &[TAGS.key_start, TAGS.key_end, TAGS.value_start, TAGS.value_end],
    ends_of_turn: &["<|observation|>"],
    format: CallFormat::Named(NamedCalls::single(Pattern("{SPACE}{NAME}"), Arguments::Tags(TAGS))),
    ..Syntax::COMMON
};
