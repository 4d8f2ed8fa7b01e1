//! Fitting a conversation to a template, so that none of it is refused or dropped.

use std::collections::HashMap;

use serde_json::{Map, Value as Json, json};

use super::{ChatTemplate, Prompt, RenderOptions, UNPARSED_ARGUMENTS, fallback, fold, size};
use crate::{Error, Form, Result, Tokenizer, Tool, Tools, syntax::Syntax};

impl ChatTemplate {
    /// The prompt for messages in OpenAI's shape, and the form of its answer. `options.tools` is not read.
    pub fn converse(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Json],
        tools: &Tools,
        options: &RenderOptions,
    ) -> Result<(Prompt, Form)> {
        tools.check()?;
        messages.iter().try_for_each(|message| size(message, 0).map(drop))?;
        let mut messages = (1..).zip(messages).map(|(n, message)| normalize(message, n)).collect::<Result<Vec<_>>>()?;
        let definitions: Vec<Json> = tools.list.iter().map(Tool::to_json).collect();
        let mut options = RenderOptions { tools: (!definitions.is_empty()).then_some(definitions), ..options.clone() };
        self.fit_effort(&mut options.variables);
        let prefill = prefill(&mut messages, &mut options)?;

        let abilities = self.abilities.get_or_init(|| self.try_out());
        let syntax = abilities.syntax.filter(|_| abilities.history_alone || options.tools.is_some());
        let syntax = syntax.unwrap_or(Syntax::Fallback);
        if matches!(syntax, Syntax::MistralList | Syntax::MistralArgs) {
            shorten_ids(&mut messages);
        }
        let fit = |mut inputs: Json| {
            let mut messages = take_list(&mut inputs["messages"]);
            if syntax == Syntax::Fallback {
                messages = fallback::spell_out(messages, &take_list(&mut inputs["tools"]));
            }
            inputs["messages"] = fold::fold(messages, abilities).into();
            inputs
        };
        let prompt = self.render_fitted(tokenizer, &messages, &options, &fit)?;
        if let Some(tool) = tools.list.first().filter(|tool| !prompt.text.contains(&tool.name)) {
            return Err(tool.error("the chat template leaves it out of this conversation; add a user message"));
        }

        let end = prompt.text.trim_end();
        let mut form = Form {
            tools: (!tools.list.is_empty()).then(|| (syntax, tools.clone())),
            ..Form::raw(options.deadline.clone())
        };
        match self.thinking {
            Some(marks)
                if prefill.contains(marks.open) && !prefill.contains(marks.close) || end.ends_with(marks.open) =>
            {
                form.thinking = Some(marks);
                form.is_thinking = true;
            }
            Some(marks) if !prefill.is_empty() => {
                form.prefill = prefill.split_once(marks.close).map_or(&*prefill, |(_, text)| text.trim_start()).into();
            }
            marks => {
                form.thinking = marks.filter(|marks| !end.ends_with(marks.close));
                form.prefill = prefill;
            }
        }
        Ok((prompt, form))
    }
}

fn take_list(list: &mut Json) -> Vec<Json> {
    match list.take() {
        Json::Array(items) => items,
        _ => Vec::new(),
    }
}

/// The text that the answer continues. An empty message asks for no more than a new turn does.
fn prefill(messages: &mut Vec<Json>, options: &mut RenderOptions) -> Result<String> {
    let Some(last) = messages.last().filter(|_| options.continue_final_message) else { return Ok(String::new()) };
    let text = last["content"].as_str().filter(|_| last["role"] == "assistant" && last.get("tool_calls").is_none());
    let refusal = "only a message of the assistant's that has text and no tool calls can be continued";
    let text = text.ok_or_else(|| Error::new(refusal))?.to_owned();
    if text.is_empty() {
        messages.pop();
        options.continue_final_message = false;
    }
    Ok(text)
}

/// Gives a message the shape that templates expect, with its calls' arguments as objects.
fn normalize(message: &Json, number: usize) -> Result<Json> {
    let invalid = |problem: &str| Error::new(format!("message {number} {problem}"));
    let mut fields = message.as_object().cloned().ok_or_else(|| invalid("is not a JSON object"))?;
    if message["role"] == "developer" {
        fields.insert("role".into(), "system".into());
    }
    if message["content"].is_null() {
        fields.insert("content".into(), "".into());
    }
    let mut calls = match fields.shift_remove("tool_calls") {
        Some(Json::Array(calls)) => calls,
        None | Some(Json::Null) => Vec::new(),
        Some(_) => return Err(invalid("has tool_calls that are not a list")),
    };
    for call in &mut calls {
        // transformers also takes a call without the wrapping.
        if call["name"].is_string() && call["function"].is_null() {
            let function = json!({"name": call["name"], "arguments": call["arguments"]});
            *call = json!({"id": call["id"], "type": "function", "function": function});
        }
        if !call["function"]["name"].is_string() {
            return Err(invalid("has a tool call without function.name"));
        }
        let arguments = &mut call["function"]["arguments"];
        *arguments = match arguments.take() {
            Json::Object(arguments) => arguments.into(),
            Json::Null => Map::new().into(),
            Json::String(text) if text.trim().is_empty() => Map::new().into(),
            Json::String(text) => match serde_json::from_str(&text) {
                Ok(Json::Object(arguments)) => arguments.into(),
                _ => json!({ UNPARSED_ARGUMENTS: text }),
            },
            other => json!({ UNPARSED_ARGUMENTS: other.to_string() }),
        };
    }
    if !calls.is_empty() {
        ensure!(message["role"] == "assistant", "message {number} has tool_calls, but is not the assistant's");
        fields.insert("tool_calls".into(), calls.into());
    }
    Ok(fields.into())
}

/// Mistral's templates insist on ids of nine letters and digits. The others are numbered as they occur.
fn shorten_ids(messages: &mut [Json]) {
    let mut known = HashMap::new();
    let mut shorten = |id: &mut Json| {
        if !id.as_str().is_some_and(|id| id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            let next = known.len();
            *id = format!("call{:05}", known.entry(id.to_string()).or_insert(next)).into();
        }
    };
    for message in messages {
        if message["role"] == "tool" {
            shorten(&mut message["tool_call_id"]);
        }
        let calls = message.get_mut("tool_calls").and_then(Json::as_array_mut);
        calls.into_iter().flatten().for_each(|call| shorten(&mut call["id"]));
    }
}
