//! The grammar of a call in the XML format, where one line break at each end of a value belongs to the syntax.

use llguidance::derivre::RegexAst::{self, And, Concat, Or};
use regex_syntax::escape;

use super::{
    parameters::{FreeText, ParameterFormat, schema_parameters},
    writer::CallWriter,
};
use crate::{
    Result, Tool,
    grammar::lark::{Lark, not, regex},
    syntax::{
        SPACE, TOOL_CALL_END,
        xml::{self, FUNCTION_END, PARAMETER_END},
    },
};

impl CallWriter<'_> {
    /// The expression for `<function=name>` and its parameters.
    pub(super) fn xml_call(&mut self, tools: &[&Tool]) -> Result<String> {
        let as_json = format!("{} {}", self.lark.regex(SPACE), self.any_object()?);
        let as_xml = XmlParameters.any_parameters(self.lark);
        let any = self.lark.rule(&[as_xml, as_json]);
        let none = self.lark.regex(&XmlParameters.call_end_pattern());
        let mut calls = Vec::new();
        for tool in tools {
            let arguments =
                self.arguments(tool, &none, &any, |lark, schema| schema_parameters(lark, &XmlParameters, schema))?;
            let name = escape(&tool.name);
            let rest_of_tag = self.lark.regex(&format!(r#"({name}|"{name}")[>\n]"#));
            calls.push(format!("{rest_of_tag} {arguments}"));
        }
        let call = self.lark.rule(&calls);
        let tag_start = self.lark.regex(&format!("{SPACE}<function(=| name=)"));
        Ok(format!("{tag_start} {call}"))
    }
}

struct XmlParameters;

impl ParameterFormat for XmlParameters {
    const NOT_IN_KEYS: &[char] = &['<', '>', '\n'];

    fn key_start_pattern(&self) -> String {
        format!("{SPACE}<parameter=")
    }

    fn key_end_pattern(&self) -> String {
        r">\n?".into()
    }

    fn value_end_pattern(&self) -> String {
        format!("{SPACE}{PARAMETER_END}")
    }

    fn call_end_pattern(&self) -> String {
        format!("{SPACE}({FUNCTION_END}|{TOOL_CALL_END})")
    }

    fn closed_strings(&self, strings: RegexAst) -> RegexAst {
        let has_terminator = format!(r"(?s:.*)(</parameter|{FUNCTION_END}|\n<parameter=)(?s:.*)");
        let strings = And(vec![strings, not(regex(has_terminator))]);
        // The parser takes one line break off a value's end, so a string that ends with one needs another.
        let with_line_break = Concat(vec![strings.clone(), regex(r"\n")]);
        let without_line_break = And(vec![strings, not(regex(r"(?s:.*)\n"))]);
        Concat(vec![Or(vec![with_line_break, without_line_break]), regex(PARAMETER_END)])
    }

    fn free_text(&self, lark: &mut Lark) -> FreeText {
        FreeText {
            closed: lark.lazy(&format!(r"((?s:.*)\n)?{PARAMETER_END}")),
            to_next_key: Some(lark.text_through(&xml::next_parameter())),
            to_call_end: Some(text_to_call_end(lark)),
        }
    }

    fn any_parameters(&self, lark: &mut Lark) -> String {
        let first_tag = lark.regex(&format!("{SPACE}<parameter[= ]"));
        let alternatives = [lark.regex(&self.call_end_pattern()), format!("{first_tag} {}", text_to_call_end(lark))];
        lark.rule(&alternatives)
    }
}

/// The expression for any text up to the end of the call, or up to closing tags that end the answer.
fn text_to_call_end(lark: &mut Lark) -> String {
    let unfinished = lark.regex(&format!("(?s:.*){}", xml::loose_ends()));
    format!("({} | {unfinished})", lark.text_through(&xml::call_end()))
}
