//! A conversation as it is gathered from any protocol's messages and tools.

use super::{Context, content, fields::Object, tools::Toolbox};
use crate::job::{Input, Job};
use lowbeam::{Conversation, Message};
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

    /// The arguments are an object, or the JSON of one, or whatever a model left in their place.
    pub fn call(&mut self, id: Option<String>, name: String, arguments: Value) {
        self.calls.push(json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } }));
    }

    /// Adds a paragraph of text.
    pub fn say(&mut self, text: &str) {
        if !self.text.is_empty() && !text.is_empty() {
            self.text.push('\n');
        }
        self.text += text;
    }

    fn into_message(self) -> Message {
        let message = Message::from_json(json!({
            "role": self.role,
            "content": self.text,
            "reasoning_content": (!self.reasoning.is_empty()).then_some(self.reasoning),
            "tool_calls": (!self.calls.is_empty()).then_some(self.calls),
            "tool_call_id": self.call_id,
            "name": self.name,
        }));
        message.expect("a turn has a role and a text")
    }
}

#[derive(Default)]
pub struct Dialogue {
    pub turns: Vec<Turn>,
    pub tools: Toolbox,
    pub parallel: Option<bool>,
    /// Whether the model is to reason, if the request says.
    pub thinking: Option<bool>,
    /// How hard, in the client's word for it.
    pub effort: Option<String>,
    /// Whether the answer continues the last turn, if that is the assistant's.
    pub prefill: bool,
}

impl Dialogue {
    /// Sets OpenAI's effort, which also says whether to reason at all.
    pub fn set_effort(&mut self, effort: Option<String>) {
        self.thinking = effort.as_ref().map(|effort| effort != "none");
        self.effort = effort;
    }

    /// Makes it the job's input. `param` is where the request has its messages.
    pub fn finish(mut self, request: &mut Object, context: &Context, param: &'static str, job: &mut Job) {
        for turn in self.turns.iter_mut().filter(|turn| turn.role == "system") {
            let text = content::without_stamp(&turn.text);
            if text.len() < turn.text.len() {
                request.findings.ignore("x-anthropic-billing-header");
                turn.text = text.to_owned();
            }
        }
        if let Some(system) = &context.served.defaults.system
            && self.turns.first().is_none_or(|first| first.role != "system")
        {
            self.turns.insert(0, Turn::new("system", system.clone()));
        }
        // vLLM's switch, which any route takes.
        let prefill = request.get("continue_final_message").unwrap_or(self.prefill);
        let prefill =
            prefill && self.turns.last().is_some_and(|last| last.role == "assistant" && last.calls.is_empty());

        job.grammar_bytes += self.tools.enforced_bytes();
        let mut tools = Vec::new();
        for (tool, shown, name) in self.tools.finish() {
            tools.push(tool);
            job.tool_names.insert(shown, name);
        }
        let mut conversation = Conversation::new(self.turns.into_iter().map(Turn::into_message).collect())
            .tools(tools)
            .tool_choice(self.tools.choice)
            .parallel_tool_calls(self.parallel.unwrap_or(true))
            .continue_final_message(prefill);
        let mut variables = Map::new();
        variables.extend(self.thinking.map(|thinking| ("enable_thinking".into(), thinking.into())));
        variables.extend(self.effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        variables.extend(request.get::<Map<_, _>>("chat_template_kwargs").unwrap_or_default());
        for (name, value) in variables {
            conversation = conversation.variable(&name, value);
        }
        job.inputs = vec![Input::Conversation(conversation)];
        job.param = param;
    }
}
