//! Reads a request's tools in any protocol, and turns them into the plain functions that a model knows.

use super::{
    constraints,
    fields::{Field, Object},
};
use crate::{generation::ToolName, limits};
use lowbeam::{Tool, ToolChoice};
use serde_json::{Value, json};

/// A custom tool takes free text. The model sees it as a function with this one parameter.
const CUSTOM_INPUT: &str = "input";
const NO_HOSTED_TOOLS: &str = "this server runs no tools of its own, so it cannot be made to use one";

/// A tool as the request defines it.
struct Definition {
    name: ToolName,
    description: Option<String>,
    /// The JSON schema of its arguments.
    parameters: Option<Value>,
    /// Whether its arguments must follow that schema even when the call is not forced.
    is_strict: bool,
}

/// A tool as the model is offered it.
pub struct OfferedTool {
    pub tool: Tool,
    pub name_for_model: String,
    pub name_for_client: ToolName,
}

/// A request's tools, and its choice among them.
#[derive(Default)]
pub struct Toolbox {
    definitions: Vec<Definition>,
    /// The names of the hosted tools, such as web search. They are left out, since only their makers' servers can run
    /// or describe them.
    hosted_names: Vec<String>,
    pub choice: ToolChoice,
    /// The tools and namespaces that `tool_choice` narrows the tools to, if it does.
    allowed_names: Option<Vec<String>>,
}

impl Toolbox {
    /// Reads the `tools` of chat or of Responses.
    pub fn add_openai(&mut self, tools: Vec<Field>) {
        self.add_in_namespace(tools, None);
    }

    fn add_in_namespace(&mut self, tools: Vec<Field>, namespace: Option<&str>) {
        for tool in tools.into_iter().filter_map(Field::into_object) {
            self.add_openai_tool(tool, namespace);
        }
    }

    fn add_openai_tool(&mut self, mut tool: Object, namespace: Option<&str>) -> Option<()> {
        match tool.take_as::<String>("type").as_deref().unwrap_or("function") {
            "function" => self.add_function(tool.nested_or_self("function")?, "parameters", namespace)?,
            "custom" => self.add_custom(tool.nested_or_self("custom")?, namespace)?,
            "namespace" => self.add_namespace(tool, namespace)?,
            hosted_type => self.leave_out_hosted(tool, hosted_type),
        }
        Some(())
    }

    fn add_namespace(&mut self, mut group: Object, outer_namespace: Option<&str>) -> Option<()> {
        let namespace = qualified_name(outer_namespace, &group.require_string("name")?);
        let first_index = self.definitions.len();
        self.add_in_namespace(group.take_list("tools", limits::TOOLS), Some(&namespace));
        // Templates have no place for a group's description, so it joins that of the group's first tool.
        if let Some(about) = group.take_as::<String>("description")
            && !about.is_empty()
            && let Some(first) = self.definitions.get_mut(first_index)
        {
            *first.description.get_or_insert_default() += &format!("\n\nAbout the tools of {namespace}: {about}");
        }
        Some(())
    }

    /// Reads the `tools` of `/v1/messages`.
    pub fn add_anthropic(&mut self, tools: Vec<Field>) {
        for mut tool in tools.into_iter().filter_map(Field::into_object) {
            if let Some(type_name) = tool.take_as::<String>("type")
                && type_name != "custom"
                && tool.peek("input_schema").is_none()
            {
                self.leave_out_hosted(tool, &type_name);
            } else {
                self.add_function(tool, "input_schema", None);
            }
        }
    }

    fn leave_out_hosted(&mut self, mut tool: Object, type_name: &str) {
        self.hosted_names.push(tool.take_as("name").unwrap_or_else(|| type_name.to_owned()));
        tool.ignore_as(type_name);
    }

    /// `schema_key` is the protocol's key for the parameters.
    fn add_function(&mut self, mut function: Object, schema_key: &str, namespace: Option<&str>) -> Option<()> {
        function.accept_if("defer_loading", false);
        let name = function.require_string("name")?;
        let definition = Definition {
            name: ToolName { name, namespace: namespace.map(Into::into), is_custom: false },
            description: function.take_as("description"),
            parameters: function.take(schema_key).and_then(|schema| constraints::read_schema(&schema)),
            is_strict: function.take_flag("strict"),
        };
        self.add_definition(definition, &function)
    }

    fn add_custom(&mut self, mut tool: Object, namespace: Option<&str>) -> Option<()> {
        let mut input = json!({ "type": "string", "description": "The tool's whole input, as free text." });
        let mut format = tool.take_object("format");
        if format.take_as::<String>("type").as_deref() == Some("grammar") {
            let mut grammar = format.nested_or_self("grammar")?;
            let source = grammar.require_string("definition")?;
            if grammar.require("syntax")?.one_of(&["lark", "regex"])? == "regex" {
                input["pattern"] = format!("^(?:{source})$").into();
            } else {
                // The token masks cannot follow a grammar within a string of JSON, so the model is only shown it.
                input["description"] = format!("The tool's whole input, in this Lark grammar:\n{source}").into();
                grammar.ignore_as("lark");
            }
        }
        let name = tool.require_string("name")?;
        let parameters = json!({ "type": "object", "properties": { CUSTOM_INPUT: input }, "required": [CUSTOM_INPUT] });
        let definition = Definition {
            name: ToolName { name, namespace: namespace.map(Into::into), is_custom: true },
            description: tool.take_as("description"),
            parameters: Some(parameters),
            is_strict: true,
        };
        self.add_definition(definition, &tool)
    }

    /// `source` is the object to refuse if there are too many tools.
    fn add_definition(&mut self, definition: Definition, source: &Object) -> Option<()> {
        if self.definitions.len() == limits::TOOLS {
            return source.refuse("name", format!("the request has more than {} tools", limits::TOOLS));
        }
        self.definitions.push(definition);
        Some(())
    }

    /// Reads the `tool_choice` of chat or of Responses, after the tools.
    pub fn read_openai_choice(&mut self, field: Field) -> Option<()> {
        if !field.value.is_object() {
            return self.read_mode(field);
        }
        let mut choice = field.into_object()?;
        match choice.require_string("type")?.as_str() {
            "allowed_tools" => {
                let mut choice = choice.nested_or_self("allowed_tools")?;
                let tools = choice.take_list("tools", limits::TOOLS).into_iter().filter_map(Field::into_object);
                let names = tools.filter_map(|mut tool| self.read_chosen_name(&tool.require_string("type")?, tool));
                self.allowed_names = Some(names.collect());
                self.read_mode(choice.take("mode")?)?;
            }
            type_name @ ("function" | "custom") => {
                self.choice = ToolChoice::Named(self.read_chosen_name(type_name, choice)?);
            }
            _ => return choice.refuse_type(NO_HOSTED_TOOLS),
        }
        Some(())
    }

    /// The model's name for a tool that `tool_choice` refers to. A hosted tool has none.
    fn read_chosen_name(&self, type_name: &str, tool: Object) -> Option<String> {
        let mut tool = tool.nested_or_self(type_name)?;
        if !["function", "custom", "namespace"].contains(&type_name) {
            return None;
        }
        let namespace = tool.take_as::<String>("namespace");
        Some(self.name_for_model(namespace.as_deref(), &tool.require_string("name")?))
    }

    /// Reads a choice that names no tool.
    fn read_mode(&mut self, mode: Field) -> Option<()> {
        let has_only_hosted_tools = self.definitions.is_empty() && !self.hosted_names.is_empty();
        self.choice = match mode.one_of(&["auto", "none", "required", "any"])? {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            _ if has_only_hosted_tools => return mode.refuse_unsupported(NO_HOSTED_TOOLS),
            _ => ToolChoice::Required,
        };
        Some(())
    }

    /// Reads the `tool_choice` of `/v1/messages`, after the tools.
    pub fn read_anthropic_choice(&mut self, choice: &mut Object) -> Option<()> {
        let mode = choice.require("type")?;
        if mode.value != "tool" {
            return self.read_mode(mode);
        }
        let name = choice.require("name")?;
        if self.hosted_names.iter().any(|hosted| name.value == hosted.as_str()) {
            return name.refuse_unsupported(NO_HOSTED_TOOLS);
        }
        self.choice = ToolChoice::Named(name.read()?);
        Some(())
    }

    /// The model knows a tool by its plain name, unless a tool in another namespace has the same.
    pub fn name_for_model(&self, namespace: Option<&str>, name: &str) -> String {
        let clashes = |other: &Definition| other.name.name == name && other.name.namespace.as_deref() != namespace;
        if self.definitions.iter().any(clashes) { qualified_name(namespace, name) } else { name.to_owned() }
    }

    /// The size of the schemas that calls will be constrained to.
    pub fn enforced_schema_bytes(&self) -> usize {
        let is_forced = matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_));
        let enforced = self.definitions.iter().filter(|definition| definition.is_strict || is_forced);
        enforced.filter_map(|definition| definition.parameters.as_ref()).map(|schema| schema.to_string().len()).sum()
    }

    /// The tools that the model is shown.
    pub fn offered(&self) -> Vec<OfferedTool> {
        let mut offered = Vec::new();
        for definition in &self.definitions {
            let namespace = definition.name.namespace.as_deref();
            let name_for_model = self.name_for_model(namespace, &definition.name.name);
            if let Some(allowed_names) = &self.allowed_names
                && !allowed_names.iter().any(|allowed| *allowed == name_for_model || Some(&**allowed) == namespace)
            {
                continue;
            }
            let description = definition.description_for_model();
            let tool = Tool::new(&name_for_model, description.as_deref(), definition.parameters.clone())
                .strict(definition.is_strict);
            offered.push(OfferedTool { tool, name_for_model, name_for_client: definition.name.clone() });
        }
        offered
    }
}

impl Definition {
    /// A name such as `search` says little without its namespace, so the description begins with both.
    fn description_for_model(&self) -> Option<String> {
        let Some(namespace) = &self.name.namespace else { return self.description.clone() };
        let full_name = qualified_name(Some(namespace), &self.name.name);
        match &self.description {
            Some(description) => Some(format!("{full_name}: {description}")),
            None => Some(full_name),
        }
    }
}

fn qualified_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{namespace}.{name}"),
        None => name.to_owned(),
    }
}

/// The arguments of the function that stands for a custom tool.
pub fn custom_arguments(input: String) -> Value {
    json!({ CUSTOM_INPUT: input })
}

/// The input of a custom tool, from those arguments. Of a call that was cut short, it is as much as has come.
pub fn custom_input(arguments: &str) -> String {
    let before_last_escape = arguments.rsplit_once('\\').map_or("", |(before, _)| before);
    // The JSON is whole, or was cut after the string, within it, or within one of its escapes.
    let completions = [
        arguments.to_owned(),
        format!("{arguments}}}"),
        format!("{arguments}\"}}"),
        format!("{before_last_escape}\"}}"),
    ];
    let read_input = |json: &String| Some(serde_json::from_str::<Value>(json).ok()?[CUSTOM_INPUT].as_str()?.to_owned());
    completions.iter().find_map(read_input).unwrap_or_default()
}
