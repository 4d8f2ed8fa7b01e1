//! Writing tools, calls and results into plain messages, where a template would leave them out.

use serde_json::{Value as Json, json};

use super::messages::append_content;
use crate::syntax::{FALLBACK, Supplement, Syntax, TOOL_RESPONSE, TOOL_RESPONSE_END};

/// Without this, small models answer a result with the same call again.
const AFTER_RESULTS: &str = "Now answer in plain words, or make a different call if one is needed.";

/// The syntax of a conversation's calls, and what lowbeam writes because the template does not.
#[derive(Clone, Copy)]
pub(super) struct ToolRendering {
    pub syntax: &'static Syntax,
    pub tools: Option<Supplement>,
    pub calls: Option<Supplement>,
    /// Whether the tools' results become messages of the user's.
    pub results_as_user: bool,
}

impl ToolRendering {
    /// This needs nothing of the template.
    pub fn fallback() -> Self {
        Self {
            syntax: &FALLBACK,
            tools: FALLBACK.tools_supplement,
            calls: FALLBACK.calls_supplement,
            results_as_user: true,
        }
    }

    /// Adds the supplements to the messages. Tools that it describes are taken out of `tools`.
    pub fn apply(&self, mut messages: Vec<Json>, tools: &mut Json) -> Vec<Json> {
        if let Some(supplement) = self.calls {
            for message in &mut messages {
                inline_calls(message, supplement);
            }
        }
        if self.results_as_user {
            messages = inline_results(messages);
        }
        if let Some(supplement) = self.tools
            && let Json::Array(tools) = tools.take()
        {
            if messages.first().is_none_or(|first| first["role"] != "system") {
                messages.insert(0, json!({"role": "system", "content": ""}));
            }
            append(&mut messages[0], supplement, &tools);
        }
        messages
    }
}

/// Moves a message's `tool_calls` to the end of its content.
fn inline_calls(message: &mut Json, supplement: Supplement) {
    let Some(fields) = message.as_object_mut() else { return };
    if let Some(Json::Array(calls)) = fields.shift_remove("tool_calls") {
        append(message, supplement, &calls);
    }
}

/// `items` are tools or calls.
fn append(message: &mut Json, supplement: Supplement, items: &[Json]) {
    let functions: Vec<&Json> = items.iter().map(|item| &item["function"]).collect();
    append_content(&mut message["content"], supplement.separator, (supplement.write)(&functions).into());
}

/// Returns a conversation with no `tool` role.
fn inline_results(messages: Vec<Json>) -> Vec<Json> {
    let mut plain: Vec<Json> = Vec::new();
    let mut follows_result = false;
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let is_result = message["role"] == "tool";
        if is_result {
            message = result_as_user_message(message);
            let is_last_result = messages.peek().is_none_or(|next| next["role"] != "tool");
            if is_last_result {
                append_content(&mut message["content"], "\n", AFTER_RESULTS.into());
            }
        }
        // Results in a row, and a user's message after them, make one turn.
        match plain.last_mut() {
            Some(last) if follows_result && message["role"] == "user" => {
                append_content(&mut last["content"], "\n", message["content"].take());
            }
            _ => plain.push(message),
        }
        follows_result = is_result;
    }
    plain
}

fn result_as_user_message(mut result: Json) -> Json {
    let mut content = TOOL_RESPONSE.into();
    append_content(&mut content, "\n", result["content"].take());
    append_content(&mut content, "\n", TOOL_RESPONSE_END.into());
    json!({"role": "user", "content": content})
}
