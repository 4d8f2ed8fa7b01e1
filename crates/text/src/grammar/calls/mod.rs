//! The grammar of an answer that has tools: where calls may stand, and what may surround them.
//!
//! It allows the ways in which models really write calls, with tags and line breaks missing or out of place, since a
//! mask that corrects a model's spelling can also change its meaning. It insists only that a call names a known tool,
//! and that the tool-call parser can read its arguments.

mod writer;
mod xml;

use llguidance::derivre::RegexAst::And;
use regex_syntax::escape;

use super::{
    constraint::{Constraint, content_schema_rule},
    lark::{Lark, not, quote, regex},
};
use crate::{
    Error, Result, Tokenizer, ToolChoice,
    form::ToolUse,
    syntax::{self, CallSyntax, FUNCTION_END, SPACE, TOOL_CALL_END},
};
use writer::{CallRules, write_call_rules};

const ANY_TEXT: &str = "(?s:.+)";

/// The expression for all of an answer after its reasoning. With a constraint and no forced call, that is either calls
/// or content.
pub(super) fn body_with_tools(
    lark: &mut Lark,
    tokenizer: &Tokenizer,
    tool_use: &ToolUse,
    constraint: Option<&Constraint>,
) -> Result<String> {
    let ToolUse { syntax, tools } = tool_use;
    if tools.choice == ToolChoice::None {
        return Ok(text_without_calls(lark, tool_use));
    }
    let CallRules { after_opener, bare } = write_call_rules(lark, tool_use)?;
    let text = lark.regex(ANY_TEXT);
    let opener = escape(syntax.opener());
    let text_and_opener = lark.text_through(&opener);
    let closing_pattern = closing_tags_pattern(*syntax);
    let closing_tags = lark.regex(&closing_pattern);
    let next_opener = lark.regex(&format!("{closing_pattern}{SPACE}{opener}"));

    // Llama's templates, and the fallback syntax, have all calls of an answer in one place.
    let may_reopen = tools.allows_several_calls() && !matches!(syntax, CallSyntax::Llama | CallSyntax::Fallback);
    let further_calls = if may_reopen { format!("({next_opener} {after_opener})* ") } else { String::new() };
    let only_calls = format!("{} {after_opener} {further_calls}{closing_tags}", quote(syntax.opener()));
    let bare_call = bare.map(|bare| format!("{bare} {closing_tags}"));

    let alternatives = if tools.is_forced() {
        match bare_call {
            None => vec![only_calls],
            // Llama's marker is offered only if the model has a token for it.
            Some(bare_call) if tokenizer.id(syntax.opener()).is_some() => vec![bare_call, only_calls],
            Some(bare_call) => vec![bare_call],
        }
    } else if let Some(constraint) = constraint {
        match constraint {
            _ if bare_call.is_some() => return Err(ambiguous("this model's calls are bare JSON")),
            Constraint::Schema(schema) => vec![content_schema_rule(lark, schema)?, only_calls],
            _ => return Err(ambiguous("a regular expression or a grammar could spell a call")),
        }
    } else if may_reopen {
        vec![format!("({text_and_opener} {after_opener})* {text}?")]
    } else {
        let mut alternatives = vec![format!("{text}?"), format!("{text_and_opener} {after_opener} {closing_tags}")];
        alternatives.extend(bare_call);
        if *syntax == CallSyntax::Fallback {
            // An empty list is how some models say that they need no tool. The answer is then still to come.
            let empty_list = lark.regex(&format!(r"{SPACE}\[{SPACE}\]{TOOL_CALL_END}"));
            let prose = lark.regex(r"\s{0,4}[^\s<](?s:.*)");
            alternatives.push(format!("{text_and_opener} {empty_list} {prose}"));
        }
        alternatives
    };
    Ok(lark.rule(&alternatives))
}

/// The expression for any text in which no call begins.
fn text_without_calls(lark: &mut Lark, ToolUse { syntax, tools }: &ToolUse) -> String {
    let mut through_call_start = format!("(?s:.*){}", escape(syntax.opener()));
    if *syntax == CallSyntax::Llama {
        through_call_start += &format!("|{}", syntax::llama_head(tools.list.iter().map(|tool| tool.name.as_str())));
    }
    let with_call = regex(format!("({through_call_start})(?s:.*)"));
    lark.terminal(&And(vec![regex(ANY_TEXT), not(with_call)])) + "?"
}

/// Matches the braces and tags that may be left once a call's arguments have ended.
fn closing_tags_pattern(syntax: CallSyntax) -> String {
    let function_end = if matches!(syntax, CallSyntax::Xml | CallSyntax::Hermes) { FUNCTION_END } else { r"\}" };
    format!(r"(\}}|{SPACE}{function_end})?({SPACE}{TOOL_CALL_END}){{0,2}}\n?")
}

/// The error for a request whose content could not be told from a call.
fn ambiguous(reason: &str) -> Error {
    Error::new(format!(
        "a constraint cannot go with optional tools here, since {reason}; set tool_choice to none or required"
    ))
}
