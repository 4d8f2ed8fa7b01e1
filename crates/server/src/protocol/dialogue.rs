//! A conversation as it is gathered from any protocol's messages and tools.

use super::{
    constraints,
    fields::{Field, Object},
};
use crate::{
    error::{Error, Result},
    job::{Input, Job},
    limits,
};
use lowbeam::{Conversation, Message, Tool, ToolChoice};
use serde_json::{Map, Value, json};

#[derive(Default)]
pub struct Turn {
    pub role: &'static str,
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<Value>,
    /// The call that a tool's message answers.
    pub call_id: Option<String>,
    pub name: Option<String>,
}

impl Turn {
    pub fn new(role: &'static str, text: String) -> Self {
        Self { role: if role == "developer" { "system" } else { role }, text, ..Self::default() }
    }

    /// The arguments are an object, or the JSON of one.
    pub fn call(&mut self, id: Option<String>, name: String, arguments: Value) {
        self.calls.push(json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } }));
    }

    fn into_message(self) -> lowbeam::Result<Message> {
        Message::from_json(json!({
            "role": self.role,
            "content": self.text,
            "reasoning_content": (!self.reasoning.is_empty()).then_some(self.reasoning),
            "tool_calls": (!self.calls.is_empty()).then_some(self.calls),
            "tool_call_id": self.call_id,
            "name": self.name,
        }))
    }
}

#[derive(Default)]
pub struct Dialogue {
    pub turns: Vec<Turn>,
    pub tools: Vec<Tool>,
    pub choice: Option<ToolChoice>,
    pub parallel: Option<bool>,
    /// Whether the model is to reason, if the request says.
    pub thinking: Option<bool>,
}

impl Dialogue {
    /// Reads a function's name, description, strictness and schema, whose key differs among the protocols.
    pub fn tool(&mut self, mut function: Object, schema: &str) -> Result<()> {
        let (name, description) = (function.string("name")?, function.get::<String>("description")?);
        let parameters = function.take(schema).as_ref().map(constraints::schema).transpose()?;
        self.tools.push(Tool::new(&name, description.as_deref(), parameters).strict(function.flag("strict")?));
        function.only("defer_loading", false)?;
        function.finish()
    }

    /// Makes it the job's input. `param` is where the request has its messages.
    pub fn finish(self, request: &mut Object, param: &'static str, job: &mut Job) -> Result<()> {
        let messages = self.turns.into_iter().map(Turn::into_message).collect::<lowbeam::Result<_>>();
        let mut conversation = Conversation::new(messages.map_err(|error| Error::invalid(param, error))?)
            .tools(self.tools)
            .tool_choice(self.choice.unwrap_or(ToolChoice::Auto))
            .parallel_tool_calls(self.parallel.unwrap_or(true));
        let mut variables: Map<String, Value> = request.get("chat_template_kwargs")?.unwrap_or_default();
        if let Some(thinking) = self.thinking {
            variables.entry("enable_thinking").or_insert(thinking.into());
        }
        for (name, value) in variables {
            conversation = conversation.variable(&name, value);
        }
        (job.inputs, job.param) = (vec![Input::Conversation(conversation)], param);
        Ok(())
    }
}

/// A string, or a list of parts of these types, joined by line breaks.
pub fn text(content: Field, types: &[&'static str]) -> Result<String> {
    if !content.value.is_array() {
        return content.read();
    }
    let read = |part: Field| {
        let mut part = part.object()?;
        part.need("type")?.one_of(types)?;
        text_part(part)
    };
    Ok(content.list(limits::MESSAGES)?.into_iter().map(read).collect::<Result<Vec<_>>>()?.join("\n"))
}

pub fn text_part(mut part: Object) -> Result<String> {
    // Every prefix is cached, and the rest comes back with answers that clients return as they got them.
    part.skip(&["cache_control", "prompt_cache_breakpoint"]);
    part.skip(&["annotations", "citations", "logprobs", "parsed", "parsed_output"]);
    let text = part.string("text")?;
    part.finish().map(|()| text)
}
