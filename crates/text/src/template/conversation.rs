//! Fitting tools and their history to a template, so that none of it is dropped.

use std::collections::HashMap;

use serde_json::{Map, Value as Json, json};

use super::{ChatTemplate, Prompt, RenderOptions, size};
use crate::{
    Error, Form, Result, Tokenizer, Tool, Tools, brief,
    syntax::{Syntax, TOOL_CALL, TOOL_CALL_END},
};

/// For models whose template has no tools, or writes calls in a syntax that is not read here.
const TOOLS_INTRODUCTION: &str = "You can call these functions:";
const TOOLS_INSTRUCTION: &str = "To call one, write:\n<tool_call>\n{\"name\": \"FUNCTION\", \"arguments\": {\"KEY\": \
    VALUE}}\n</tool_call>\nIts result comes back between <tool_response> and </tool_response>. If you need no \
    function, just answer.";

/// What a template made of a trial conversation.
pub(super) struct Abilities {
    /// Set if it shows tools, calls and results.
    syntax: Option<Syntax>,
    /// Whether it shows calls and results when there are no tools.
    has_history_alone: bool,
    has_system: bool,
}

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
        let mut options = RenderOptions { tools: None, ..options.clone() };
        let mut syntax = Syntax::Hermes;
        if !tools.list.is_empty() || messages.iter().any(|m| m["role"] == "tool" || m.get("tool_calls").is_some()) {
            let abilities = self.abilities.get_or_init(|| self.try_out(tokenizer));
            let definitions: Vec<Json> = tools.list.iter().map(Tool::to_json).collect();
            match abilities.syntax.filter(|_| abilities.has_history_alone || !definitions.is_empty()) {
                Some(own) => {
                    syntax = own;
                    options.tools = (!definitions.is_empty()).then_some(definitions);
                    if matches!(own, Syntax::MistralList | Syntax::MistralArgs) {
                        shorten_ids(&mut messages);
                    }
                }
                None => messages = spell_out(messages, &definitions, abilities.has_system)?,
            }
        }
        let prompt = self.render(tokenizer, &messages, &options)?;
        if let Some(tool) = tools.list.first().filter(|tool| !prompt.text.contains(&tool.name)) {
            return Err(tool.error("the chat template leaves it out of this conversation; add a user message"));
        }
        let end = prompt.text.trim_end();
        let thinking = self.thinking.filter(|marks| !end.ends_with(marks.close));
        let is_thinking = thinking.is_some_and(|marks| end.ends_with(marks.open));
        let tools = (!tools.list.is_empty()).then(|| (syntax, tools.clone()));
        Ok((prompt, Form { thinking, is_thinking, tools }))
    }

    fn try_out(&self, tokenizer: &Tokenizer) -> Abilities {
        let render = |messages: &[Json], tools: Option<Vec<Json>>| {
            let options = RenderOptions { add_generation_prompt: true, tools, ..RenderOptions::default() };
            self.render(tokenizer, messages, &options).map(|prompt| prompt.text).unwrap_or_default()
        };
        let (name, id) = ("trial_tool", "trial0001");
        let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A."}}});
        let tool =
            Tool { name: name.into(), description: Some("B.".into()), parameters: Some(parameters), strict: false };
        let tools = || Some(vec![tool.to_json()]);
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": {"a": "b"}}});
        let history = [
            json!({"role": "user", "content": "C?"}),
            json!({"role": "assistant", "content": "", "tool_calls": [call]}),
            json!({"role": "tool", "content": "trial_result", "tool_call_id": id, "name": name}),
        ];
        let syntax = |tools| {
            let prompt = render(&history, tools);
            Syntax::of_call(&prompt, name).filter(|_| prompt.contains("trial_result"))
        };
        let with_system = [json!({"role": "system", "content": "trial_system"}), history[0].clone()];
        Abilities {
            syntax: syntax(tools()).filter(|_| render(&history[..1], tools()).contains(name)),
            has_history_alone: syntax(None).is_some(),
            has_system: render(&with_system, None).contains("trial_system"),
        }
    }
}

/// Gives a message the shape that templates expect, with its calls' arguments as objects.
fn normalize(message: &Json, number: usize) -> Result<Json> {
    let invalid = |problem: &str| Error(format!("message {number} {problem}"));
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
        let not_an_object = |why| invalid(&format!("has a tool call whose arguments are not a JSON object{why}"));
        *arguments = match arguments.take() {
            Json::String(text) if !text.trim().is_empty() => {
                serde_json::from_str(&text).map_err(|error| not_an_object(format!(": {}", brief(error))))?
            }
            Json::String(_) | Json::Null => Map::new().into(),
            other => other,
        };
        if !arguments.is_object() {
            return Err(not_an_object(String::new()));
        }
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

/// Writes tools, calls and results into plain messages, in the Hermes syntax.
fn spell_out(messages: Vec<Json>, tools: &[Json], has_system: bool) -> Result<Vec<Json>> {
    let mut plain: Vec<Json> = Vec::new();
    let mut after_result = false;
    for mut message in messages {
        let is_result = message["role"] == "tool";
        if is_result {
            let content = format!("<tool_response>\n{}\n</tool_response>", text(&message)?);
            message = json!({"role": "user", "content": content});
        }
        let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
        for call in calls.iter().filter_map(Json::as_array).flatten() {
            let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
            let call = format!("{TOOL_CALL}\n{{\"name\": {name}, \"arguments\": {arguments}}}\n{TOOL_CALL_END}");
            append(&mut message, "\n", &call)?;
        }
        // Some templates insist that the user and the assistant take turns.
        match plain.last_mut().filter(|_| after_result && message["role"] == "user") {
            Some(last) => append(last, "\n", &text(&message)?)?,
            None => plain.push(message),
        }
        after_result = is_result;
    }
    if let Some(first) = plain.first_mut().filter(|_| !tools.is_empty()) {
        let list: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        let prompt = format!("{TOOLS_INTRODUCTION}\n<tools>\n{list}</tools>\n{TOOLS_INSTRUCTION}");
        if first["role"] == "system" {
            append(first, "\n\n", &prompt)?;
        } else if has_system {
            plain.insert(0, json!({"role": "system", "content": prompt}));
        } else {
            first["content"] = format!("{prompt}\n\n{}", text(first)?).into();
        }
    }
    Ok(plain)
}

fn append(message: &mut Json, separator: &str, more: &str) -> Result<()> {
    let mut content = match &mut message["content"] {
        Json::String(content) => std::mem::take(content),
        _ => text(message)?,
    };
    content.extend([if content.is_empty() { "" } else { separator }, more]);
    message["content"] = content.into();
    Ok(())
}

fn text(message: &Json) -> Result<String> {
    let text = match &message["content"] {
        Json::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
        content => content.as_str().map(str::to_owned),
    };
    text.ok_or_else(|| Error("with tools, this chat template takes only text as a message's content".into()))
}
