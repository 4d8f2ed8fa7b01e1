//! Adapting a conversation to a template, so that none of it is refused or dropped.

use lowbeam_error::ensure;
use serde_json::{Value as Json, json};

use super::{ChatTemplate, Prompt, RenderOptions, fold, history, inputs, messages, supplements::ToolRendering};
use crate::{
    Error, Form, Result, Tokenizer, Tool, Tools,
    form::{AnswerStart, ToolUse},
};

/// What a model's maker has put at the start of every conversation, as in an Ollama Modelfile.
#[derive(Clone, Debug, Default)]
pub struct Opening {
    /// The system prompt of a conversation that starts without one.
    pub system: Option<String>,
    /// The turns that come after the system prompt, and before the conversation's own.
    pub messages: Vec<Json>,
}

impl Opening {
    /// `messages` have been normalised.
    fn add_to(&self, messages: &mut Vec<Json>) -> Result<()> {
        if messages.is_empty() {
            return Ok(());
        }
        let system_count = messages.iter().take_while(|message| message["role"] == "system").count();
        messages.splice(system_count..system_count, normalize_all(&self.messages)?);
        if let Some(system) = self.system.as_ref().filter(|_| system_count == 0) {
            messages.insert(0, json!({"role": "system", "content": system}));
        }
        Ok(())
    }
}

impl ChatTemplate {
    /// Has [`converse`](Self::converse) open each conversation so.
    pub fn with_opening(self, opening: Opening) -> Self {
        Self { opening, ..self }
    }

    /// The prompt for messages in OpenAI's shape, and the form of its answer. `options.tools` is not read.
    pub fn converse(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Json],
        tools: &Tools,
        options: &RenderOptions,
    ) -> Result<(Prompt, Form)> {
        tools.check()?;
        let mut messages = normalize_all(messages)?;
        self.opening.add_to(&mut messages)?;
        let has_tools = !tools.list.is_empty();
        let definitions = has_tools.then(|| tools.list.iter().map(Tool::to_json).collect());
        let mut options = RenderOptions { tools: definitions, ..options.clone() };
        self.adapt_variables(&mut options.variables);
        let continued_text = continued_text(&mut messages, &mut options)?;

        let capabilities = self.capabilities.get_or_init(|| self.probe_capabilities(tokenizer));
        let own_rendering = if has_tools { capabilities.with_tools } else { capabilities.without_tools };
        let mut form = Form::raw(options.deadline.clone());
        form.messages = self.syntax().and_then(|syntax| Some((syntax, syntax.channels.as_ref()?)));
        if let Some((_, channels)) = form.messages {
            ensure!(
                own_rendering.is_some() || !has_tools,
                "the chat template does not show tools and calls in a syntax that lowbeam knows; leave the tools out"
            );
            if let Some(tool) = tools.list.iter().find(|tool| channels.reserved_names.contains(&tool.name.as_str())) {
                return Err(tool.error("this model takes that name for a recipient that is no tool; rename it"));
            }
        }
        let rendering = own_rendering.unwrap_or_else(ToolRendering::fallback);
        if let Some(len) = rendering.syntax.call_id_len {
            messages::use_ids_of_len(&mut messages, len);
        }
        let roles_with_images = self.roles_with_images(&options.images, capabilities);
        let adapt = |mut inputs: Json| {
            let messages = rendering.apply(take_list(&mut inputs["messages"]), &mut inputs["tools"]);
            let mut messages = fold::fold(messages, capabilities);
            options.images.write_placeholders(&mut messages, &roles_with_images);
            let has_images = !options.images.expansions.is_empty();
            inputs["messages"] = history::reshape(messages, capabilities, has_images).into();
            inputs
        };
        let prompt = self.render_adapted(tokenizer, &messages, &options, &adapt)?;
        if let Some(tool) = tools.list.first()
            && !prompt.text.contains(&tool.name)
        {
            return Err(tool.error("the chat template leaves it out of this conversation; add a user message"));
        }

        form.tool_use = has_tools.then(|| ToolUse { syntax: rendering.syntax, tools: tools.clone() });
        self.locate_answer_start(&mut form, &prompt.text, continued_text);
        Ok((prompt, form))
    }

    /// Records in `form` whether the prompt ends before, within or after the reasoning, and any content that it has
    /// begun.
    fn locate_answer_start(&self, form: &mut Form, prompt: &str, continued_text: String) {
        let Some(markers) = self.reasoning_markers.filter(|_| form.messages.is_none()) else {
            form.content_prefix = continued_text;
            return;
        };
        let continues_reasoning = continued_text.contains(markers.open) && !continued_text.contains(markers.close);
        if continues_reasoning || prompt.trim_end().ends_with(markers.open) {
            form.reasoning = Some(markers);
            form.start = AnswerStart::InReasoning;
        } else if !continued_text.is_empty() {
            form.content_prefix = match continued_text.split_once(markers.close) {
                Some((_, content)) => content.trim_start().into(),
                None => continued_text,
            };
        } else if prompt.ends_with(markers.close) {
            form.start = AnswerStart::AfterReasoning;
        } else if !prompt.trim_end().ends_with(markers.close) {
            // A template turns reasoning off by writing an empty one. This one has not, so the model may open it.
            form.reasoning = Some(markers);
        }
    }
}

fn normalize_all(messages: &[Json]) -> Result<Vec<Json>> {
    for message in messages {
        inputs::check_depth(message)?;
    }
    (1..).zip(messages).map(|(number, message)| messages::normalize(message, number)).collect()
}

/// The text of the last message if the answer is to continue it, and otherwise nothing. An empty message is removed,
/// since it asks for no more than a new turn does.
fn continued_text(messages: &mut Vec<Json>, options: &mut RenderOptions) -> Result<String> {
    if !options.continue_final_message {
        return Ok(String::new());
    }
    let Some(last) = messages.last() else { return Ok(String::new()) };
    let text = match last["content"].as_str() {
        Some(text) if last["role"] == "assistant" && last.get("tool_calls").is_none() => text.to_owned(),
        _ => {
            let cause = "only a message of the assistant's that has text and no tool calls can be continued";
            return Err(Error::new(cause));
        }
    };
    if text.is_empty() {
        messages.pop();
        options.continue_final_message = false;
    }
    Ok(text)
}

/// Takes a list's items, and leaves null. Any other value has no items.
fn take_list(list: &mut Json) -> Vec<Json> {
    match list.take() {
        Json::Array(items) => items,
        _ => Vec::new(),
    }
}
