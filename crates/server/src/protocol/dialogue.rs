//! Gathers any protocol's messages and tools into the library's [`Conversation`].

use super::{content::Content, context::RequestContext, fields::Object, tools::Toolbox};
use crate::generation::{Input, Job};
use lowbeam::{Conversation, Message};
use serde_json::{Map, Value, json};

/// One message, as the chat template will see it.
#[derive(Default)]
pub struct Turn {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: &'static str,
    pub content: Content,
    pub reasoning: String,
    /// In the shape of chat's `tool_calls`.
    pub tool_calls: Vec<Value>,
    /// The call that a tool's message answers.
    pub tool_call_id: Option<String>,
    /// The name of the speaker, or of the tool.
    pub name: Option<String>,
}

impl Turn {
    /// OpenAI's role `developer` becomes `system`.
    pub fn new(role: &'static str, content: impl Into<Content>) -> Self {
        let role = if role == "developer" { "system" } else { role };
        Self { role, content: content.into(), ..Self::default() }
    }

    /// The arguments are an object, or the JSON of one, or whatever a model left in their place.
    pub fn add_tool_call(&mut self, id: Option<String>, name: String, arguments: Value) {
        let function = json!({ "name": name, "arguments": arguments });
        self.tool_calls.push(json!({ "id": id, "type": "function", "function": function }));
    }

    /// Adds content. Its text begins a line of its own.
    pub fn add(&mut self, content: impl Into<Content>) {
        self.content.append("\n", content.into());
    }

    fn into_message(self) -> Message {
        let (content, images) = self.content.into_json();
        let message = json!({
            "role": self.role,
            "content": content,
            "reasoning_content": (!self.reasoning.is_empty()).then_some(self.reasoning),
            "tool_calls": (!self.tool_calls.is_empty()).then_some(self.tool_calls),
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        });
        Message::from_json_with_images(message, images).expect("a turn has a role, and a part for each image")
    }
}

/// A conversation while a parser is gathering it.
#[derive(Default)]
pub struct Dialogue {
    pub turns: Vec<Turn>,
    pub tools: Toolbox,
    pub parallel_tool_calls: Option<bool>,
    /// Whether the model is to reason, if the request says.
    pub enable_thinking: Option<bool>,
    /// How hard it is to reason, in the client's word for it.
    pub reasoning_effort: Option<String>,
    /// Whether the answer continues the last turn, if that is the assistant's.
    pub continue_final_message: bool,
}

impl Dialogue {
    /// Sets OpenAI's effort, which also says whether to reason at all.
    pub fn set_openai_effort(&mut self, effort: Option<String>) {
        self.enable_thinking = effort.as_ref().map(|effort| effort != "none");
        self.reasoning_effort = effort;
    }

    /// Makes it the job's input, with the fields of vLLM that any route takes. `input_param` is the field in which the
    /// request has its messages.
    pub fn finish(mut self, request: &mut Object, context: &RequestContext, input_param: &'static str, job: &mut Job) {
        self.remove_billing_headers(request);
        if let Some(system) = &context.served.defaults.system
            && self.turns.first().is_none_or(|first| first.role != "system")
        {
            self.turns.insert(0, Turn::new("system", system.clone()));
        }
        let should_continue = request.take_as("continue_final_message").unwrap_or(self.continue_final_message);
        let can_continue = self.turns.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty());
        let variables = self.template_variables(request);

        job.has_images = self.turns.iter().any(|turn| turn.content.has_images());
        job.grammar_bytes += self.tools.enforced_schema_bytes();
        let mut tools = Vec::new();
        for offered in self.tools.offered() {
            tools.push(offered.tool);
            job.tool_names.insert(offered.name_for_model, offered.name_for_client);
        }
        let mut conversation = Conversation::new(self.turns.into_iter().map(Turn::into_message).collect())
            .tools(tools)
            .tool_choice(self.tools.choice)
            .parallel_tool_calls(self.parallel_tool_calls.unwrap_or(true))
            .continue_final_message(should_continue && can_continue);
        for (name, value) in variables {
            conversation = conversation.variable(&name, value);
        }
        job.inputs = vec![Input::Conversation(conversation)];
        job.input_param = input_param;
    }

    fn remove_billing_headers(&mut self, request: &Object) {
        for turn in self.turns.iter_mut().filter(|turn| turn.role == "system") {
            if turn.content.remove_billing_header() {
                request.findings.ignore("x-anthropic-billing-header");
            }
        }
    }

    /// The variables for the chat template. Those in `chat_template_kwargs` override the others.
    fn template_variables(&self, request: &mut Object) -> Map<String, Value> {
        let mut variables = Map::new();
        if let Some(enable_thinking) = self.enable_thinking {
            variables.insert("enable_thinking".into(), enable_thinking.into());
        }
        if let Some(effort) = &self.reasoning_effort {
            variables.insert("reasoning_effort".into(), effort.as_str().into());
        }
        if let Some(given) = request.take_as::<Map<String, Value>>("chat_template_kwargs") {
            variables.extend(given);
        }
        variables
    }
}
