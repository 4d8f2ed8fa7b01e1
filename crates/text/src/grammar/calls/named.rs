//! The grammar of calls that are a head with the tool's name, and then arguments.

use regex_syntax::escape;
use serde_json::json;

use super::{
    parameters::{ParameterFormat, schema_parameters},
    writer::{CallWriter, ToolGroup},
};
use crate::{
    Result, Tool,
    grammar::{json::compile_literal_arguments, lark::quote},
    syntax::{Arguments, NamedCalls, Pattern, SPACE},
};

impl CallWriter<'_> {
    /// The expression for the calls after one opener.
    pub(super) fn named_calls(&mut self, format: &'static NamedCalls, tools: &[&Tool]) -> Result<String> {
        let groups = self.group_by_arguments(&format.arguments, tools)?;
        let mut parts = vec![self.named_call(format, format.start, &groups)];
        if let Some(separator) = format.separator
            && self.allows_list()
        {
            parts.push(self.named_call(format, separator, &groups) + "*");
        }
        if !format.end.is_empty() {
            parts.push(self.lark.regex(&format.end.regex()));
        }
        Ok(parts.join(" "))
    }

    fn group_by_arguments<'t>(&mut self, kind: &'static Arguments, tools: &[&'t Tool]) -> Result<Vec<ToolGroup<'t>>> {
        match kind {
            Arguments::Json => self.group(tools, Self::json_arguments),
            Arguments::Literals(literals) => {
                let none = quote(if literals.are_keyword_arguments { "()" } else { "{}" });
                let any = compile_literal_arguments(self.lark, &json!({ "type": "object" }), literals)?;
                self.group(tools, |writer, tool| {
                    writer
                        .arguments(tool, &none, &any, |lark, schema| compile_literal_arguments(lark, schema, literals))
                })
            }
            Arguments::Tags(tags) => {
                let none = self.lark.regex(&tags.call_end_pattern());
                let any = tags.any_parameters(self.lark);
                self.group(tools, |writer, tool| {
                    writer.arguments(tool, &none, &any, |lark, schema| schema_parameters(lark, tags, schema))
                })
            }
        }
    }

    /// The rule for `lead_in` and one call. The lead-in is a part of each head's lexeme: on its own it could be the
    /// start of a longer lexeme, such as the header of another message, and the lexer does not backtrack.
    fn named_call(&mut self, format: &NamedCalls, lead_in: Pattern, groups: &[ToolGroup]) -> String {
        // Tags bring their own white space.
        let space = if matches!(format.arguments, Arguments::Tags(_)) { "" } else { SPACE };
        let head_of = |name: &str| format!("{}{}", lead_in.regex_with_name(name), format.head.regex_with_name(name));
        let mut calls = Vec::new();
        for group in groups {
            // A name that is written twice must be the same both times.
            let head = if lead_in.has_name() {
                group.names.iter().map(|name| head_of(&escape(name))).collect::<Vec<_>>().join("|")
            } else {
                head_of(&group.name_regex())
            };
            calls.push(format!("{} {}", self.lark.regex(&format!("({head}){space}")), group.arguments));
        }
        self.lark.rule(&calls)
    }
}
