//! The grammar of the calls after one opener, and what the formats have in common.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::{
    Result, Tool, Tools,
    form::ToolUse,
    grammar::{
        json::{self, Notation, PropertyOrder},
        lark::{Lark, quote},
    },
    schema,
    syntax::{self, CallFormat, CallsPerAnswer, Syntax},
};

/// Writes the rules for one request's calls. Each format's file adds its methods.
pub(super) struct CallWriter<'a> {
    pub lark: &'a mut Lark,
    pub syntax: &'static Syntax,
    pub tools: &'a Tools,
    /// The rule for any JSON object, once it is written.
    any_object: Option<String>,
}

/// Tools whose arguments have the same grammar.
pub(super) struct ToolGroup<'a> {
    pub names: Vec<&'a str>,
    /// The expression for the arguments.
    pub arguments: String,
}

impl ToolGroup<'_> {
    /// Matches any of the names.
    pub fn name_regex(&self) -> String {
        format!("({})", syntax::any_of(self.names.iter().copied()))
    }
}

impl<'a> CallWriter<'a> {
    pub fn new(lark: &'a mut Lark, tool_use: &'a ToolUse) -> Self {
        Self { lark, syntax: tool_use.syntax, tools: &tool_use.tools, any_object: None }
    }

    /// The rule for what follows one opener.
    pub fn calls_after_opener(&mut self) -> Result<String> {
        let all: Vec<&Tool> = self.tools.callable().collect();
        let mut formats = vec![self.calls(&self.syntax.format, &all)?];
        // An enforced tool has only the model's own format.
        let unenforced: Vec<&Tool> = self.tools.callable().filter(|tool| !self.tools.enforces(tool)).collect();
        if !unenforced.is_empty() {
            for format in self.syntax.related_formats {
                formats.push(self.calls(format, &unenforced)?);
            }
        }
        Ok(self.lark.rule(&formats))
    }

    fn calls(&mut self, format: &'static CallFormat, tools: &[&Tool]) -> Result<String> {
        match format {
            CallFormat::Json(format) => self.json_calls(*format, tools),
            CallFormat::Xml => self.xml_call(tools),
            CallFormat::Named(format) => self.named_calls(format, tools),
        }
    }

    /// Whether several calls may follow one opener.
    pub fn allows_list(&self) -> bool {
        self.tools.allows_several_calls() && self.syntax.calls_per_answer != CallsPerAnswer::One
    }

    /// Groups the tools by the expression that `arguments` gives for each. The lexer follows each lexeme on its own, so
    /// a group's heads should be one.
    pub fn group<'t>(
        &mut self,
        tools: &[&'t Tool],
        mut arguments: impl FnMut(&mut Self, &Tool) -> Result<String>,
    ) -> Result<Vec<ToolGroup<'t>>> {
        let mut names_by_arguments = BTreeMap::<String, Vec<&str>>::new();
        for tool in tools {
            names_by_arguments.entry(arguments(self, tool)?).or_default().push(&tool.name);
        }
        Ok(names_by_arguments.into_iter().map(|(arguments, names)| ToolGroup { names, arguments }).collect())
    }

    /// The expression for a tool's arguments. It is `none` if the tool has no parameters, what `compile` makes of the
    /// schema if that is enforced, and otherwise `any`.
    pub fn arguments(
        &mut self,
        tool: &Tool,
        none: &str,
        any: &str,
        compile: impl FnOnce(&mut Lark, &Json) -> Result<String>,
    ) -> Result<String> {
        match tool.argument_schema() {
            None => Ok(none.into()),
            Some(schema) if self.tools.enforces(tool) => {
                object_schema(schema).and_then(|schema| compile(self.lark, &schema)).map_err(|error| tool.error(error))
            }
            Some(_) => Ok(any.into()),
        }
    }

    /// The expression for a tool's arguments, as JSON.
    pub fn json_arguments(&mut self, tool: &Tool) -> Result<String> {
        let any_object = self.any_object()?;
        let compile = |lark: &mut Lark, schema: &Json| json::compile(lark, schema, PropertyOrder::Any, Notation::Json);
        self.arguments(tool, &quote("{}"), &any_object, compile)
    }

    /// The rule for any JSON object.
    pub fn any_object(&mut self) -> Result<String> {
        if let Some(rule) = &self.any_object {
            return Ok(rule.clone());
        }
        let rule = json::compile(self.lark, &json!({ "type": "object" }), PropertyOrder::Any, Notation::LooseJson)?;
        self.any_object = Some(rule.clone());
        Ok(rule)
    }
}

/// A tool's arguments are an object, whether or not their schema says so.
fn object_schema(parameters: &Json) -> Result<Json> {
    schema::check_well_formed(parameters)?;
    let mut schema = parameters.clone();
    schema["type"] = "object".into();
    Ok(schema)
}
