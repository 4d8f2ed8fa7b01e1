//! The tools that a conversation offers.

use std::collections::HashSet;

use serde_json::{Value as Json, json};

use crate::{Error, Result, brief, schema};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 128;
/// Of all tools' parameters together, as compact JSON.
const MAX_PARAMETER_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema of an object.
    pub parameters: Option<Json>,
    /// Whether the schema is a promise: enforced even if no call is forced, and checked when a call is finished.
    pub strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tools {
    pub list: Vec<Tool>,
    pub choice: ToolChoice,
    /// Whether an answer holds at most one call.
    pub single: bool,
}

impl Tool {
    /// As templates take it. Some fail on a tool without a description or parameters.
    pub(crate) fn to_json(&self) -> Json {
        let parameters = self.parameters.clone().unwrap_or_else(|| json!({"type": "object", "properties": {}}));
        let description = self.description.as_deref().unwrap_or_default();
        json!({"type": "function", "function": {"name": self.name, "description": description, "parameters": parameters}})
    }

    /// Whether its only arguments are `{}`.
    pub(crate) fn takes_nothing(&self) -> bool {
        let is_idle = |(key, value): (&String, &Json)| match key.as_str() {
            "properties" => value.as_object().is_some_and(|properties| properties.is_empty()),
            "required" => value.as_array().is_some_and(Vec::is_empty),
            "additionalProperties" => value == false,
            key => key == "type" || schema::is_annotation(key),
        };
        // `{"type": "object"}` alone is any object.
        self.parameters.as_ref().and_then(Json::as_object).is_none_or(|fields| {
            let is_closed = fields.contains_key("properties") || fields.contains_key("additionalProperties");
            fields.iter().all(is_idle) && (is_closed || fields.is_empty())
        })
    }

    pub(crate) fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::new(format!("tool `{}`: {problem}", brief(&self.name)))
    }
}

impl Tools {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.list.len() <= MAX_TOOLS, "there are {} tools; the limit is {MAX_TOOLS}", self.list.len());
        let (mut names, mut bytes) = (HashSet::new(), 0);
        for tool in &self.list {
            let is_plain = tool.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte));
            if !is_plain || !(1..=MAX_NAME_BYTES).contains(&tool.name.len()) {
                return Err(tool.error(format!("a name is 1 to {MAX_NAME_BYTES} letters, digits and any of _ - . : /")));
            }
            ensure!(names.insert(&tool.name), "two tools are named `{}`", tool.name);
            if let Some(parameters) = &tool.parameters {
                if !parameters.is_object() || parameters.get("type").is_some_and(|kind| kind != "object") {
                    return Err(tool.error(r#"its parameters must be a JSON schema whose `type` is "object""#));
                }
                bytes += schema::size(parameters).map_err(|error| tool.error(error))?;
            }
        }
        ensure!(bytes <= MAX_PARAMETER_BYTES, "the tools' schemas are over {} MiB", MAX_PARAMETER_BYTES >> 20);
        match &self.choice {
            ToolChoice::Required => {
                ensure!(!self.list.is_empty(), "tool_choice requires a call, but there are no tools");
            }
            ToolChoice::Named(name) => {
                ensure!(names.contains(name), "tool_choice names `{}`, which is not among the tools", brief(name));
            }
            ToolChoice::Auto | ToolChoice::None => {}
        }
        Ok(())
    }

    pub(crate) fn is_forced(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub(crate) fn allows_several_calls(&self) -> bool {
        !self.single && !matches!(self.choice, ToolChoice::Named(_))
    }

    /// Whether calls of the tool are held to its schema.
    pub(crate) fn enforces(&self, tool: &Tool) -> bool {
        tool.strict || self.is_forced()
    }

    /// The callable tool of this name.
    pub(crate) fn find(&self, name: &str) -> Option<&Tool> {
        self.callable().find(|tool| tool.name == name)
    }

    /// The tools that the choice leaves.
    pub(crate) fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.list.iter().filter(|tool| !matches!(&self.choice, ToolChoice::Named(name) if *name != tool.name))
    }
}
