//! The tools that a conversation offers, and what the request demands of their use.

use std::{collections::HashSet, fmt::Display};

use lowbeam_error::ensure;
use serde_json::{Value as Json, json};

use crate::{Error, Result, excerpt, schema};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 128;
/// Matches every name that a tool can have, and longer ones.
pub(crate) const NAME_PATTERN: &str = "[a-zA-Z0-9_.:/-]+";
/// The limit on all tools' parameters together, as compact JSON.
const MAX_PARAMETER_BYTES: usize = 1 << 20;

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// The JSON schema of its arguments, which are an object.
    pub parameters: Option<Json>,
    /// Whether the schema is enforced even if no call is forced, and validated when a call is finished.
    pub strict: bool,
}

/// OpenAI's `tool_choice`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides whether to call.
    #[default]
    Auto,
    /// The model sees the tools, but may not call them.
    None,
    /// The answer is one or more calls.
    Required,
    /// The answer is one call of the tool with this name.
    Named(String),
}

/// A request's tools. The default has none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tools {
    pub list: Vec<Tool>,
    pub choice: ToolChoice,
    /// Whether an answer holds at most one call, which is `parallel_tool_calls: false`.
    pub single: bool,
}

impl Tool {
    /// The definition that templates are given. It always has a description and parameters, as some fail without.
    pub(crate) fn to_json(&self) -> Json {
        let parameters = self.parameters.clone().unwrap_or_else(|| json!({"type": "object", "properties": {}}));
        let description = self.description.as_deref().unwrap_or_default();
        let function = json!({"name": self.name, "description": description, "parameters": parameters});
        json!({"type": "function", "function": function})
    }

    /// The schema of its arguments, or `None` if they can only be `{}`.
    pub(crate) fn argument_schema(&self) -> Option<&Json> {
        let schema = self.parameters.as_ref()?;
        let keywords = schema.as_object().filter(|keywords| !keywords.is_empty())?;
        let adds_arguments = |(keyword, value): (&String, &Json)| match keyword.as_str() {
            "properties" => value.as_object().is_none_or(|properties| !properties.is_empty()),
            "required" => value.as_array().is_none_or(|names| !names.is_empty()),
            "additionalProperties" => value != false,
            "type" => false,
            other => !schema::is_annotation(other),
        };
        // `{"type": "object"}` alone is any object.
        let is_any_object = !keywords.contains_key("properties") && !keywords.contains_key("additionalProperties");
        (is_any_object || keywords.iter().any(adds_arguments)).then_some(schema)
    }

    /// An error that names this tool.
    pub(crate) fn error(&self, problem: impl Display) -> Error {
        Error::new(format!("tool `{}`: {problem}", excerpt(&self.name)))
    }

    fn check_name(&self) -> Result<()> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte);
        ensure!(
            self.name.bytes().all(is_allowed) && (1..=MAX_NAME_BYTES).contains(&self.name.len()),
            self.error(format!("a name is 1 to {MAX_NAME_BYTES} letters, digits and any of _ - . : /"))
        );
        Ok(())
    }

    /// Returns the size of the schema in bytes.
    fn check_parameters(&self) -> Result<usize> {
        let Some(parameters) = &self.parameters else { return Ok(0) };
        ensure!(
            parameters.is_object() && parameters.get("type").is_none_or(|kind| kind == "object"),
            self.error(r#"its parameters must be a JSON schema whose `type` is "object""#)
        );
        schema::check_size(parameters).map_err(|error| self.error(error))
    }
}

impl Tools {
    /// Checks the names, the limits, and that the choice can be met.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.list.len() <= MAX_TOOLS, "there are {} tools; the limit is {MAX_TOOLS}", self.list.len());
        let mut names = HashSet::new();
        let mut schema_bytes = 0;
        for tool in &self.list {
            tool.check_name()?;
            ensure!(names.insert(&tool.name), "two tools are named `{}`", tool.name);
            schema_bytes += tool.check_parameters()?;
        }
        ensure!(schema_bytes <= MAX_PARAMETER_BYTES, "the tools' schemas are over {} MiB", MAX_PARAMETER_BYTES >> 20);
        match &self.choice {
            ToolChoice::Required => {
                ensure!(!self.list.is_empty(), "tool_choice requires a call, but there are no tools");
            }
            ToolChoice::Named(name) => {
                ensure!(names.contains(name), "tool_choice names `{}`, which is not among the tools", excerpt(name));
            }
            ToolChoice::Auto | ToolChoice::None => {}
        }
        Ok(())
    }

    /// Whether the answer must be a call.
    pub(crate) fn is_forced(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub(crate) fn allows_several_calls(&self) -> bool {
        !self.single && !matches!(self.choice, ToolChoice::Named(_))
    }

    /// Whether calls of the tool are constrained to its schema. Otherwise its arguments may be any object.
    pub(crate) fn enforces(&self, tool: &Tool) -> bool {
        tool.strict || self.is_forced()
    }

    /// The callable tool of this name.
    pub(crate) fn find(&self, name: &str) -> Option<&Tool> {
        self.callable().find(|tool| tool.name == name)
    }

    /// The tool that the choice names, or else all of them.
    pub(crate) fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.list.iter().filter(|tool| match &self.choice {
            ToolChoice::Named(name) => *name == tool.name,
            _ => true,
        })
    }
}
