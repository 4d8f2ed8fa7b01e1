//! A request's tools in any protocol, as the plain functions that a model knows.

use super::{
    constraints,
    fields::{Field, Object},
};
use crate::limits;
use lowbeam::{Tool, ToolChoice};
use serde_json::{Value, json};

/// A custom tool takes free text. The model sees it as a function with this one parameter.
const INPUT: &str = "input";
const HOSTED: &str = "this server runs no tools of its own, so it cannot be made to use one";

/// A tool as its client knows it.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolName {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

impl ToolName {
    fn qualified(&self) -> String {
        qualified(self.namespace.as_deref(), &self.name)
    }
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}.{name}"))
}

struct Definition {
    name: ToolName,
    description: Option<String>,
    parameters: Option<Value>,
    is_strict: bool,
}

#[derive(Default)]
pub struct Toolbox {
    definitions: Vec<Definition>,
    /// The names of the tools that are left out, since only their makers' servers can run or describe them.
    hosted: Vec<String>,
    pub choice: ToolChoice,
    /// The names that `tool_choice` narrows the tools to, if it does.
    allowed: Option<Vec<String>>,
}

impl Toolbox {
    /// Reads the `tools` of chat or of Responses.
    pub fn add_openai(&mut self, tools: Vec<Field>, namespace: Option<&str>) {
        for tool in tools.into_iter().filter_map(Field::object) {
            self.add_openai_tool(tool, namespace);
        }
    }

    fn add_openai_tool(&mut self, mut tool: Object, namespace: Option<&str>) -> Option<()> {
        match tool.get::<String>("type").as_deref().unwrap_or("function") {
            "function" => self.add_function(tool.unwrap("function")?, "parameters", namespace)?,
            "custom" => self.add_custom(tool.unwrap("custom")?, namespace)?,
            "namespace" => {
                let name = qualified(namespace, &tool.string("name")?);
                let first = self.definitions.len();
                self.add_openai(tool.list("tools", limits::TOOLS), Some(&name));
                // Templates have no place for a group's description but in one of its tools.
                let about = tool.get::<String>("description").filter(|about| !about.is_empty())?;
                let description = self.definitions.get_mut(first)?.description.get_or_insert_default();
                *description += &format!("\n\nAbout the tools of {name}: {about}");
            }
            hosted => self.leave_out(tool, hosted),
        }
        Some(())
    }

    pub fn add_anthropic(&mut self, tools: Vec<Field>) {
        for mut tool in tools.into_iter().filter_map(Field::object) {
            match tool.get::<String>("type") {
                Some(kind) if kind != "custom" && tool.peek("input_schema").is_none() => self.leave_out(tool, &kind),
                _ => drop(self.add_function(tool, "input_schema", None)),
            }
        }
    }

    fn leave_out(&mut self, mut tool: Object, kind: &str) {
        self.hosted.push(tool.get("name").unwrap_or_else(|| kind.to_owned()));
        tool.ignore_as(kind);
    }

    /// `schema` is the protocol's key for the parameters.
    fn add_function(&mut self, mut function: Object, schema: &str, namespace: Option<&str>) -> Option<()> {
        function.skip_if("defer_loading", false);
        let definition = Definition {
            name: ToolName { name: function.string("name")?, namespace: namespace.map(Into::into), is_custom: false },
            description: function.get("description"),
            parameters: function.take(schema).and_then(|schema| constraints::schema(&schema)),
            is_strict: function.flag("strict"),
        };
        self.add(definition, &function)
    }

    fn add_custom(&mut self, mut tool: Object, namespace: Option<&str>) -> Option<()> {
        let mut input = json!({ "type": "string", "description": "The tool's whole input, as free text." });
        let mut format = tool.object("format");
        if format.get::<String>("type").is_some_and(|kind| kind == "grammar") {
            let mut grammar = format.unwrap("grammar")?;
            let definition = grammar.string("definition")?;
            if grammar.need("syntax")?.one_of(&["lark", "regex"])? == "regex" {
                input["pattern"] = format!("^(?:{definition})$").into();
            } else {
                // The masks cannot follow a grammar within a string of JSON, so the model is only shown it.
                input["description"] = format!("The tool's whole input, in this Lark grammar:\n{definition}").into();
                grammar.ignore_as("lark");
            }
        }
        let definition = Definition {
            name: ToolName { name: tool.string("name")?, namespace: namespace.map(Into::into), is_custom: true },
            description: tool.get("description"),
            parameters: Some(json!({ "type": "object", "properties": { INPUT: input }, "required": [INPUT] })),
            is_strict: true,
        };
        self.add(definition, &tool)
    }

    fn add(&mut self, definition: Definition, source: &Object) -> Option<()> {
        if self.definitions.len() == limits::TOOLS {
            return source.refuse("name", format!("the request has more than {} tools", limits::TOOLS));
        }
        self.definitions.push(definition);
        Some(())
    }

    /// Reads the `tool_choice` of chat or of Responses.
    pub fn choose_openai(&mut self, field: Field) -> Option<()> {
        if !field.value.is_object() {
            return self.choose_mode(field);
        }
        let mut choice = field.object()?;
        match choice.string("type")?.as_str() {
            "allowed_tools" => {
                let mut choice = choice.unwrap("allowed_tools")?;
                let tools = choice.list("tools", limits::TOOLS).into_iter().filter_map(Field::object);
                let names = tools.filter_map(|mut tool| self.chosen_name(&tool.string("type")?, tool)).collect();
                self.allowed = Some(names);
                self.choose_mode(choice.take("mode")?)?;
            }
            kind @ ("function" | "custom") => self.choice = ToolChoice::Named(self.chosen_name(kind, choice)?),
            _ => return choice.unsupported(HOSTED),
        }
        Some(())
    }

    fn chosen_name(&self, kind: &str, tool: Object) -> Option<String> {
        let mut tool = tool.unwrap(kind).filter(|_| ["function", "custom", "namespace"].contains(&kind))?;
        Some(self.shown_name(tool.get::<String>("namespace").as_deref(), &tool.string("name")?))
    }

    fn choose_mode(&mut self, mode: Field) -> Option<()> {
        self.choice = match mode.one_of(&["auto", "none", "required", "any"])? {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            _ if self.definitions.is_empty() && !self.hosted.is_empty() => return mode.unsupported(HOSTED),
            _ => ToolChoice::Required,
        };
        Some(())
    }

    pub fn choose_anthropic(&mut self, choice: &mut Object) -> Option<()> {
        let kind = choice.need("type")?;
        if kind.value != "tool" {
            return self.choose_mode(kind);
        }
        let name = choice.need("name")?;
        if self.hosted.iter().any(|hosted| name.value == **hosted) {
            return name.unsupported(HOSTED);
        }
        self.choice = ToolChoice::Named(name.read()?);
        Some(())
    }

    /// The name that the model knows a tool by: its own, unless another tool has the same.
    pub fn shown_name(&self, namespace: Option<&str>, name: &str) -> String {
        let is_rival = |other: &Definition| other.name.name == name && other.name.namespace.as_deref() != namespace;
        if self.definitions.iter().any(is_rival) { qualified(namespace, name) } else { name.to_owned() }
    }

    /// The size of the schemas that calls will be held to.
    pub fn enforced_bytes(&self) -> usize {
        let is_forced = matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_));
        let enforced = self.definitions.iter().filter(|definition| definition.is_strict || is_forced);
        enforced.flat_map(|definition| &definition.parameters).map(|schema| schema.to_string().len()).sum()
    }

    /// The tools for the model, each with the name that it has there and the one that its client knows.
    pub fn finish(&self) -> Vec<(Tool, String, ToolName)> {
        let mut tools = Vec::new();
        for Definition { name, description, parameters, is_strict } in &self.definitions {
            let shown = self.shown_name(name.namespace.as_deref(), &name.name);
            let is_allowed =
                |names: &Vec<String>| names.iter().any(|it| *it == shown || name.namespace.as_ref() == Some(it));
            if !self.allowed.as_ref().is_none_or(is_allowed) {
                continue;
            }
            // A name such as `search` says little without its namespace.
            let description = match description {
                _ if name.namespace.is_none() => description.clone(),
                Some(description) => Some(format!("{}: {description}", name.qualified())),
                None => Some(name.qualified()),
            };
            let tool = Tool::new(&shown, description.as_deref(), parameters.clone()).strict(*is_strict);
            tools.push((tool, shown, name.clone()));
        }
        tools
    }
}

/// The arguments of the function that stands for a custom tool.
pub fn custom_arguments(input: String) -> Value {
    json!({ INPUT: input })
}

/// The input of a custom tool, from those arguments. Of a call that was cut short, it is as much as has come.
pub fn custom_input(arguments: &str) -> String {
    let read = |json: &str| Some(serde_json::from_str::<Value>(json).ok()?[INPUT].as_str()?.to_owned());
    let before_escape = arguments.rsplit_once('\\').map_or("", |(before, _)| before);
    let closed =
        [arguments.to_owned(), format!("{arguments}}}"), format!("{arguments}\"}}"), format!("{before_escape}\"}}")];
    closed.iter().find_map(|json| read(json)).unwrap_or_default()
}
