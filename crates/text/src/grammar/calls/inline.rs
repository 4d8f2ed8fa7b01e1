//! The grammar of content in which calls stand between markers.

use llguidance::derivre::RegexAst::And;
use regex_syntax::escape;

use super::{ANY_TEXT, ambiguous, content_beside_calls, writer::CallWriter};
use crate::{
    Constraint, Result, Tokenizer, ToolChoice,
    form::ToolUse,
    grammar::lark::{Lark, not, quote, regex},
    syntax::{SPACE, Syntax, xml::FUNCTION_END},
};

/// The expression for all of an answer after its reasoning. With a constraint and no forced call, that is either calls
/// or content.
pub(in crate::grammar) fn body_with_tools(
    lark: &mut Lark,
    tokenizer: &Tokenizer,
    tool_use: &ToolUse,
    constraint: Option<&Constraint>,
) -> Result<String> {
    let ToolUse { syntax, tools } = tool_use;
    if tools.choice == ToolChoice::None {
        return Ok(text_without_calls(lark, tool_use));
    }
    let mut writer = CallWriter::new(lark, tool_use);
    let after_opener = writer.calls_after_opener()?;
    let bare = syntax.bare_format.map(|format| writer.bare_call(format)).transpose()?;
    let text = lark.regex(ANY_TEXT);
    let opener = escape(syntax.opener);
    let text_and_opener = lark.text_through(&opener);
    let closing_pattern = closing_tags_pattern(syntax);
    let closing_tags = lark.regex(&closing_pattern);
    let next_opener = lark.regex(&format!("{closing_pattern}{SPACE}{opener}"));

    let may_reopen = tool_use.may_reopen();
    let further_calls = if may_reopen { format!("({next_opener} {after_opener})* ") } else { String::new() };
    let only_calls = format!("{} {after_opener} {further_calls}{closing_tags}", quote(syntax.opener));
    let bare_call = bare.map(|bare| format!("{bare} {closing_tags}"));

    let alternatives = if tools.is_forced() {
        match bare_call {
            None => vec![only_calls],
            // An opener that is not needed is offered only if the model has a token for it.
            Some(bare_call) if tokenizer.id(syntax.opener).is_some() => vec![bare_call, only_calls],
            Some(bare_call) => vec![bare_call],
        }
    } else if let Some(constraint) = constraint {
        if bare_call.is_some() {
            return Err(ambiguous("this model's calls are bare JSON"));
        }
        vec![content_beside_calls(lark, constraint)?, only_calls]
    } else if may_reopen {
        vec![format!("({text_and_opener} {after_opener})* {text}?")]
    } else {
        let mut alternatives = vec![format!("{text}?"), format!("{text_and_opener} {after_opener} {closing_tags}")];
        alternatives.extend(bare_call);
        if syntax.allows_empty_list {
            // After an empty list, the answer is still to come.
            let empty_list = lark.regex(&format!(r"{SPACE}\[{SPACE}\]{}", escape(syntax.closer)));
            let prose = lark.regex(r"\s{0,4}[^\s<](?s:.*)");
            alternatives.push(format!("{text_and_opener} {empty_list} {prose}"));
        }
        alternatives
    };
    Ok(lark.rule(&alternatives))
}

/// The expression for any text in which no call begins.
fn text_without_calls(lark: &mut Lark, ToolUse { syntax, tools }: &ToolUse) -> String {
    let mut through_call_start = format!("(?s:.*){}", escape(syntax.opener));
    if let Some(bare_head) = syntax.bare_head(tools.list.iter().map(|tool| tool.name.as_str())) {
        through_call_start += &format!("|{bare_head}");
    }
    let with_call = regex(format!("({through_call_start})(?s:.*)"));
    lark.terminal(&And(vec![regex(ANY_TEXT), not(with_call)])) + "?"
}

/// Matches the braces and tags that may be left once a call's arguments have ended.
fn closing_tags_pattern(syntax: &Syntax) -> String {
    format!(r"({SPACE}(\}}|{FUNCTION_END}))?({SPACE}{}){{0,2}}\n?", escape(syntax.closer))
}
