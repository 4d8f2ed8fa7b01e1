//! What a template can show, found by rendering trial conversations.

use serde_json::{Map, Value as Json, json};

use super::{ChatTemplate, RenderOptions};
use crate::{Tool, syntax::Syntax};

/// The efforts of reasoning that clients ask for, the lowest first.
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
const EFFORT: &str = "reasoning_effort";

/// Each holds if the template neither raises an error nor drops any of the text.
pub(super) struct Abilities {
    /// Set if it shows tools, calls and results.
    pub syntax: Option<Syntax>,
    /// Calls and results, when there are no tools.
    pub history_alone: bool,
    pub system: bool,
    /// The same when the last message is not the user's. Mistral Nemo shows it only as a part of that.
    pub system_without_question: bool,
    pub two_systems: bool,
    pub later_system: bool,
    pub two_users: bool,
    pub two_assistants: bool,
    pub assistant_first: bool,
    pub user_after_tool: bool,
}

/// Messages with these roles, each with a text of its own.
pub(super) fn trial_messages(roles: &[&str]) -> Vec<Json> {
    roles.iter().enumerate().map(|(at, role)| json!({ "role": role, "content": format!("trial_{at}_text") })).collect()
}

impl ChatTemplate {
    /// The text of a prompt; empty if the template fails.
    pub(super) fn trial(&self, messages: &[Json], options: RenderOptions) -> String {
        let options = RenderOptions { add_generation_prompt: true, ..options };
        super::inputs(messages, &options)
            .and_then(|inputs| self.renderer(&inputs, &options.deadline)?(&inputs))
            .unwrap_or_default()
    }

    pub(super) fn try_out(&self) -> Abilities {
        let render = |messages: &[Json], tools| self.trial(messages, RenderOptions { tools, ..Default::default() });
        let shows_all = |messages: &[Json], tools| {
            let prompt = render(messages, tools);
            messages.iter().filter_map(|message| message["content"].as_str()).all(|text| prompt.contains(text))
        };
        let takes = |roles: &[&str]| shows_all(&trial_messages(roles), None);

        let name = "trial_tool";
        let id = "trial0001";
        let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A."}}});
        let tool =
            Tool { name: name.into(), description: Some("B.".into()), parameters: Some(parameters), strict: false };
        let tools = || Some(vec![tool.to_json()]);
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": {"a": "b"}}});
        let history = [
            json!({"role": "user", "content": "C?"}),
            json!({"role": "assistant", "content": "", "tool_calls": [call]}),
            json!({"role": "tool", "content": "trial_result", "tool_call_id": id, "name": name}),
            json!({"role": "user", "content": "trial_question"}),
        ];
        let syntax = |tools| {
            let prompt = render(&history[..3], tools);
            Syntax::of_call(&prompt, name).filter(|_| prompt.contains("trial_result"))
        };
        Abilities {
            syntax: syntax(tools()).filter(|_| render(&history[..1], tools()).contains(name)),
            history_alone: syntax(None).is_some(),
            system: takes(&["system", "user"]),
            system_without_question: takes(&["system", "user", "assistant"]),
            two_systems: takes(&["system", "system", "user"]),
            later_system: takes(&["system", "user", "assistant", "system", "user", "system"]),
            two_users: takes(&["user", "user"]),
            two_assistants: takes(&["user", "assistant", "assistant", "user"]),
            assistant_first: takes(&["assistant", "user"]),
            user_after_tool: shows_all(&history, tools()),
        }
    }

    /// Some templates raise an error at an effort that they do not know. They get the nearest one that they do, or none.
    pub(super) fn fit_effort(&self, variables: &mut Map<String, Json>) {
        let Some(asked) = variables.shift_remove(EFFORT) else { return };
        let mut nearest = Vec::new();
        if let Some(level) = EFFORTS.iter().position(|effort| asked == *effort) {
            // An effort that is too low for the template must not turn reasoning off.
            nearest.extend((1..EFFORTS.len()).filter(|&other| other != level));
            nearest.sort_by_key(|other| other.abs_diff(level));
        }
        let is_taken = |effort: &Json| {
            let mut variables = variables.clone();
            variables.insert(EFFORT.into(), effort.clone());
            !self.trial(&trial_messages(&["user"]), RenderOptions { variables, ..Default::default() }).is_empty()
        };
        let effort = [asked].into_iter().chain(nearest.into_iter().map(|level| EFFORTS[level].into())).find(is_taken);
        variables.extend(effort.map(|effort| (EFFORT.into(), effort)));
    }
}
