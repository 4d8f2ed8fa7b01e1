//! The grammar of the calls themselves, in each syntax.

use std::collections::BTreeMap;

use regex_syntax::escape;
use serde_json::{Value as Json, json};

use super::xml;
use crate::{
    Result, Tool, Tools,
    form::ToolUse,
    grammar::{
        json::{self, PropertyOrder, Spelling},
        lark::{Lark, quote},
    },
    schema,
    syntax::{self, ARGS, CALL_ID, CallSyntax, SPACE, TOOL_CALL_END},
};

/// Matches the id that Mistral gives a call.
const MISTRAL_ID: &str = "[a-zA-Z0-9]{9}";

pub(super) struct CallRules {
    /// The rule for what follows one opening marker.
    pub after_opener: String,
    /// In Llama's syntax, the rule for a call that has no marker.
    pub bare: Option<String>,
}

pub(super) fn write_call_rules(lark: &mut Lark, ToolUse { syntax, tools }: &ToolUse) -> Result<CallRules> {
    let mut writer = CallWriter { lark, syntax: *syntax, tools, any_object: None };
    // An enforced tool has only the model's own syntax. The others may also be called in a related one.
    let all: Vec<&Tool> = tools.callable().collect();
    let unenforced: Vec<&Tool> = tools.callable().filter(|tool| !tools.enforces(tool)).collect();
    let mut forms = Vec::new();
    let mut bare = None;
    match syntax {
        CallSyntax::Xml => {
            forms.extend(writer.xml_call(&all)?);
            forms.extend(writer.json_calls(&unenforced)?);
        }
        CallSyntax::Hermes => {
            forms.extend(writer.json_calls(&all)?);
            forms.extend(writer.xml_call(&unenforced)?);
        }
        CallSyntax::MistralArgs => {
            forms.push(writer.mistral_args_call(&all)?);
            forms.extend(writer.json_calls(&unenforced)?);
        }
        CallSyntax::MistralList | CallSyntax::Fallback => forms.extend(writer.json_calls(&all)?),
        CallSyntax::Llama => {
            bare = Some(writer.bare_call(&all)?);
            forms.extend(writer.json_calls(&all)?);
        }
    }
    Ok(CallRules { after_opener: lark.rule(&forms), bare })
}

struct CallWriter<'a> {
    lark: &'a mut Lark,
    syntax: CallSyntax,
    tools: &'a Tools,
    /// The rule for the arguments of any tool that is not enforced, once it is written.
    any_object: Option<String>,
}

impl CallWriter<'_> {
    /// The expression for a tool's arguments, as JSON.
    fn json_arguments(&mut self, tool: &Tool) -> Result<String> {
        match tool.argument_schema() {
            None => Ok(quote("{}")),
            Some(schema) if self.tools.enforces(tool) => object_schema(schema)
                .and_then(|schema| json::compile(self.lark, &schema, PropertyOrder::Any, Spelling::Json))
                .map_err(|error| tool.error(error)),
            Some(_) => self.any_object(),
        }
    }

    fn any_object(&mut self) -> Result<String> {
        if let Some(rule) = &self.any_object {
            return Ok(rule.clone());
        }
        let rule = json::compile(self.lark, &json!({ "type": "object" }), PropertyOrder::Any, Spelling::LooseJson)?;
        self.any_object = Some(rule.clone());
        Ok(rule)
    }

    /// The expression for one JSON object for each call, in a list or not. `None` if there are no such tools.
    fn json_calls(&mut self, tools: &[&Tool]) -> Result<Option<String>> {
        if tools.is_empty() {
            return Ok(None);
        }
        let fields = self.json_call_fields(tools)?;
        let first_start = self.lark.regex(&format!(r"{SPACE}(\[{SPACE})?\{{"));
        let next_start = self.lark.regex(&format!(r"{}(,{SPACE})?\{{", self.object_end_pattern()));
        let is_list = self.tools.allows_several_calls() && self.syntax != CallSyntax::Llama;
        let further_calls = if is_list { format!("({next_start} {fields})*") } else { String::new() };
        Ok(Some(format!("{first_start} {fields} {further_calls} {}", self.last_object_end())))
    }

    /// The rule for a JSON call's name and arguments, without the braces around them.
    fn json_call_fields(&mut self, tools: &[&Tool]) -> Result<String> {
        let name_key = syntax::name_key(self.syntax);
        let arguments_key = syntax::arguments_key();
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

    /// Matches what follows a JSON call's arguments: the brace, and before it in Mistral's list perhaps an id.
    fn object_end_pattern(&self) -> String {
        let id_field = match self.syntax {
            CallSyntax::MistralList => format!(r#"(,{SPACE}"id": ?"{MISTRAL_ID}")?"#),
            _ => String::new(),
        };
        format!(r"{id_field}{SPACE}\}}{SPACE}")
    }

    /// The terminal for the end of the last JSON call. A closing marker may stand in place of its brace.
    fn last_object_end(&mut self) -> String {
        self.lark.regex(&format!(r"{}\]?|{SPACE}{TOOL_CALL_END}", self.object_end_pattern()))
    }

    /// The rule for Llama's call, which has no marker.
    fn bare_call(&mut self, tools: &[&Tool]) -> Result<String> {
        // Each head is a lexeme that the lexer follows on its own, so tools with the same arguments share one.
        let mut names_by_arguments = BTreeMap::<String, Vec<&str>>::new();
        for tool in tools {
            names_by_arguments.entry(self.json_arguments(tool)?).or_default().push(&tool.name);
        }
        let space = self.lark.regex(SPACE);
        let end = self.last_object_end();
        let start = self.lark.regex(&format!(r"{SPACE}\{{{}", syntax::name_key(self.syntax)));
        let mut calls = Vec::new();
        for (arguments, names) in names_by_arguments {
            let head = if self.tools.is_forced() {
                // With no content to tell them from, the heads can share their start.
                let name = self.lark.regex(&format!(r#""({})""#, syntax::any_of(names.into_iter())));
                let key = self.lark.regex(&format!(" ?,{}", syntax::arguments_key()));
                format!("{start} {name} {key}")
            } else {
                self.lark.lazy(&syntax::llama_head(names.into_iter()))
            };
            calls.push(format!("{head} {space} {arguments} {end}"));
        }
        Ok(self.lark.rule(&calls))
    }

    /// The rule for Mistral's `name[ARGS]{…}`.
    fn mistral_args_call(&mut self, tools: &[&Tool]) -> Result<String> {
        let markers = format!("(({}{MISTRAL_ID})?{})?", escape(CALL_ID), escape(ARGS));
        let mut calls = Vec::new();
        for tool in tools {
            let head = self.lark.regex(&format!(" ?{}{markers}{SPACE}", escape(&tool.name)));
            calls.push(format!("{head} {}", self.json_arguments(tool)?));
        }
        Ok(self.lark.rule(&calls))
    }

    /// The expression for `<function=name>` and its parameters. `None` if there are no such tools.
    fn xml_call(&mut self, tools: &[&Tool]) -> Result<Option<String>> {
        if tools.is_empty() {
            return Ok(None);
        }
        let as_json = format!("{} {}", self.lark.regex(SPACE), self.any_object()?);
        let as_xml = xml::any_parameters(self.lark);
        let any_arguments = self.lark.rule(&[as_xml, as_json]);
        let mut calls = Vec::new();
        for tool in tools {
            let arguments = match tool.argument_schema() {
                None => xml::function_end(self.lark),
                Some(schema) if self.tools.enforces(tool) => object_schema(schema)
                    .and_then(|schema| xml::schema_parameters(self.lark, &schema))
                    .map_err(|error| tool.error(error))?,
                Some(_) => any_arguments.clone(),
            };
            let name = escape(&tool.name);
            let rest_of_tag = self.lark.regex(&format!(r#"({name}|"{name}")[>\n]"#));
            calls.push(format!("{rest_of_tag} {arguments}"));
        }
        let call = self.lark.rule(&calls);
        let tag_start = self.lark.regex(&format!("{SPACE}<function(=| name=)"));
        Ok(Some(format!("{tag_start} {call}")))
    }
}

/// A tool's arguments are an object, whether or not their schema says so.
fn object_schema(parameters: &Json) -> Result<Json> {
    schema::check_well_formed(parameters)?;
    let mut schema = parameters.clone();
    schema["type"] = "object".into();
    Ok(schema)
}
