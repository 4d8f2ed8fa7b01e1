//! The grammar of an answer that is a row of messages, each with a header that says whom it is for.
//!
//! Where the answer must be a call or must fit a constraint, at most one message of reasoning comes first. A model
//! whose content is masked would otherwise turn to reasoning again and again.

use regex_syntax::escape;

use super::{ANY_TEXT, content_beside_calls, writer::CallWriter};
use crate::{
    Constraint, Form, Result,
    form::ToolUse,
    grammar::lark::{Lark, quote},
    syntax::{Channels, Syntax},
};

/// The expression for all that comes before constrained content: perhaps reasoning, and then the content's header.
pub(in crate::grammar) fn lead_in_to_content(lark: &mut Lark, syntax: &Syntax, channels: &Channels) -> String {
    format!("{} {}", optional_reasoning(lark, syntax, channels), lark.regex(&channels.content_header.regex()))
}

/// The expression for a whole answer. If the prompt ends within a message of content, it starts there.
pub(in crate::grammar) fn messages_with_tools(
    lark: &mut Lark,
    form: &Form,
    tool_use: &ToolUse,
    channels: &Channels,
    constraint: Option<&Constraint>,
) -> Result<String> {
    let syntax = tool_use.syntax;
    let starts_in_content = !form.content_prefix.is_empty();
    if form.permitted_tool_use().is_none() {
        return Ok(any_messages(lark, syntax, channels, None, starts_in_content));
    }
    let call = CallWriter::new(lark, tool_use).calls_after_opener()?;
    let next_message = quote(&format!("{}{}", syntax.closer, syntax.opener));
    let calls = if tool_use.may_reopen() { format!("{call} ({next_message} {call})*") } else { call };

    if tool_use.tools.is_forced() {
        let lead_in = if starts_in_content { next_message } else { optional_reasoning(lark, syntax, channels) };
        return Ok(format!("{lead_in} {calls}"));
    }
    let Some(constraint) = constraint else {
        return Ok(any_messages(lark, syntax, channels, Some(calls), starts_in_content));
    };
    let content = content_beside_calls(lark, constraint)?;
    if starts_in_content {
        return Ok(content);
    }
    let content_header = lark.regex(&channels.content_header.regex());
    Ok(format!("{} ({content_header} {content} | {calls})", optional_reasoning(lark, syntax, channels)))
}

/// The expression for a message of reasoning or none, up to the next header.
fn optional_reasoning(lark: &mut Lark, syntax: &Syntax, channels: &Channels) -> String {
    let header = lark.regex(&channels.reasoning_header.regex());
    format!("({header} {} {})?", lark.text_through(&escape(syntax.closer)), quote(syntax.opener))
}

/// The rule for any messages of reasoning and content, and then perhaps the expression `calls`.
fn any_messages(
    lark: &mut Lark,
    syntax: &Syntax,
    channels: &Channels,
    calls: Option<String>,
    starts_in_content: bool,
) -> String {
    let from_header = lark.new_rule_name();
    let last_text = format!("{}?", lark.regex(ANY_TEXT));
    let closed_text =
        format!("{} ({} {from_header})?", lark.text_through(&escape(syntax.closer)), quote(syntax.opener));
    let from_text = lark.rule(&[last_text, closed_text]);

    let mut alternatives = Vec::from_iter(calls);
    for header in [channels.reasoning_header, channels.content_header].into_iter().chain(channels.preamble_header) {
        alternatives.push(format!("{} {from_text}", lark.regex(&header.regex())));
    }
    lark.define(&from_header, &alternatives);
    if starts_in_content { from_text } else { from_header }
}
