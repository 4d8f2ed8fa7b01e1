//! The grammar of calls that are JSON objects.

use regex_syntax::escape;

use super::writer::CallWriter;
use crate::{
    Result, Tool,
    grammar::lark::quote,
    syntax::{self, JsonCalls, SPACE},
};

impl CallWriter<'_> {
    /// The expression for one JSON object for each call, in a list or not.
    pub(super) fn json_calls(&mut self, format: JsonCalls, tools: &[&Tool]) -> Result<String> {
        let fields = self.json_call_fields(format, tools)?;
        let first_start = self.lark.regex(&format!(r"{SPACE}(\[{SPACE})?\{{"));
        let next_start = self.lark.regex(&format!(r"{}(,{SPACE})?\{{", object_end_pattern(format)));
        let further_calls = if self.allows_list() { format!("({next_start} {fields})*") } else { String::new() };
        Ok(format!("{first_start} {fields} {further_calls} {}", self.last_object_end(format)))
    }

    /// The rule for a JSON call's name and arguments, without the braces around them.
    fn json_call_fields(&mut self, format: JsonCalls, tools: &[&Tool]) -> Result<String> {
        let name_key = format.name_key();
        let arguments_key = JsonCalls::arguments_key();
        let before_arguments = self.lark.regex(&format!(" ?,{arguments_key}{SPACE}"));
        let mut by_tool = Vec::new();
        for tool in tools {
            // The name is quoted once for JSON, and once more as a literal of Lark.
            let name = quote(&quote(&tool.name));
            let optional = if tool.argument_schema().is_none() { "?" } else { "" };
            by_tool.push(format!("{name} ({before_arguments} {}){optional}", self.json_arguments(tool)?));
        }
        let name_and_arguments = self.lark.rule(&by_tool);
        let mut orders = vec![format!("{} {name_and_arguments}", self.lark.regex(&name_key))];

        // With the arguments first, their tool is not known while they are written, so no schema can be enforced.
        let unenforced = tools.iter().filter(|tool| !self.tools.enforces(tool));
        let names = syntax::any_of(unenforced.map(|tool| tool.name.as_str()));
        if !names.is_empty() {
            let key = self.lark.regex(&format!("{arguments_key}{SPACE}"));
            let name_field = self.lark.regex(&format!(r#" ?,{name_key}"({names})""#));
            orders.push(format!("{key} {} {name_field}", self.any_object()?));
        }
        Ok(self.lark.rule(&orders))
    }

    /// The terminal for the end of the last JSON call. A closing marker may stand in place of its brace.
    fn last_object_end(&mut self, format: JsonCalls) -> String {
        self.lark.regex(&format!(r"{}\]?|{SPACE}{}", object_end_pattern(format), escape(self.syntax.closer)))
    }

    /// The rule for a call that has no opener.
    pub(super) fn bare_call(&mut self, format: JsonCalls) -> Result<String> {
        let tools: Vec<&Tool> = self.tools.callable().collect();
        let space = self.lark.regex(SPACE);
        let end = self.last_object_end(format);
        let start = self.lark.regex(&format!(r"{SPACE}\{{{}", format.name_key()));
        let mut calls = Vec::new();
        for group in self.group(&tools, Self::json_arguments)? {
            let head = if self.tools.is_forced() {
                // With no content to tell them from, the heads can share their start.
                let name = self.lark.regex(&format!(r#""{}""#, group.name_regex()));
                let key = self.lark.regex(&format!(" ?,{}", JsonCalls::arguments_key()));
                format!("{start} {name} {key}")
            } else {
                self.lark.lazy(&format.head(group.names.into_iter()))
            };
            calls.push(format!("{head} {space} {} {end}", group.arguments));
        }
        Ok(self.lark.rule(&calls))
    }
}

/// Matches what follows a JSON call's arguments, up to and including its brace.
fn object_end_pattern(format: JsonCalls) -> String {
    format!(r"{}{SPACE}\}}{SPACE}", format.after_arguments.regex())
}
