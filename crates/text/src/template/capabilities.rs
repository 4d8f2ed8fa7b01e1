//! What a template can show, found by rendering probe conversations and looking for their texts.

use serde_json::{Map, Value as Json, json};

use super::{ChatTemplate, RenderOptions, inputs};
use crate::{Tool, syntax::CallSyntax};

/// The template variable that says how long to reason.
const REASONING_EFFORT: &str = "reasoning_effort";
/// The efforts that clients ask for, the lowest first.
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

const PROBE_TOOL: &str = "trial_tool";
const PROBE_RESULT: &str = "trial_result";
/// It has the nine letters and digits that Mistral's templates demand.
const PROBE_CALL_ID: &str = "trial0001";

/// Each flag names a kind of conversation. It is set if the template renders that with no error and drops no text.
pub(super) struct Capabilities {
    /// How the template writes calls. It is `None` unless it shows tools, results, and calls in a known syntax.
    pub call_syntax: Option<CallSyntax>,
    /// Earlier calls and results, when no tools are offered.
    pub calls_without_tools: bool,
    /// A system message at the start.
    pub system: bool,
    /// A system message at the start, when the last message is not the user's. Mistral Nemo shows the system prompt
    /// only within a final user message.
    pub system_without_final_user: bool,
    /// Two system messages at the start.
    pub consecutive_systems: bool,
    /// A system message after other roles have spoken.
    pub later_system: bool,
    pub consecutive_users: bool,
    pub consecutive_assistants: bool,
    /// An assistant's message before any of the user's.
    pub assistant_first: bool,
    /// A user's message straight after a tool's result.
    pub user_after_tool: bool,
}

/// Messages with these roles, each with a text of its own.
pub(super) fn probe_messages(roles: &[&str]) -> Vec<Json> {
    let message = |(index, role)| json!({ "role": role, "content": format!("trial_{index}_text") });
    roles.iter().enumerate().map(message).collect()
}

impl ChatTemplate {
    /// The text of a prompt that ends with the generation prompt. It is empty if the template fails.
    pub(super) fn probe(&self, messages: &[Json], options: RenderOptions) -> String {
        let options = RenderOptions { add_generation_prompt: true, ..options };
        inputs::build(messages, &options)
            .and_then(|inputs| self.renderer(&inputs, &options.deadline)?.render(&inputs))
            .unwrap_or_default()
    }

    pub(super) fn probe_capabilities(&self) -> Capabilities {
        let render = |messages: &[Json], tools| self.probe(messages, RenderOptions { tools, ..Default::default() });
        let shows_all = |messages: &[Json], tools| {
            let prompt = render(messages, tools);
            messages.iter().filter_map(|message| message["content"].as_str()).all(|text| prompt.contains(text))
        };
        let shows_roles = |roles: &[&str]| shows_all(&probe_messages(roles), None);

        let tools = || Some(vec![probe_tool().to_json()]);
        let conversation = probe_tool_conversation();
        let up_to_question = &conversation[..1];
        let up_to_result = &conversation[..3];
        let detect_syntax = |tools| {
            let prompt = render(up_to_result, tools);
            CallSyntax::detect(&prompt, PROBE_TOOL).filter(|_| prompt.contains(PROBE_RESULT))
        };
        let shows_tools = || render(up_to_question, tools()).contains(PROBE_TOOL);
        Capabilities {
            call_syntax: detect_syntax(tools()).filter(|_| shows_tools()),
            calls_without_tools: detect_syntax(None).is_some(),
            system: shows_roles(&["system", "user"]),
            system_without_final_user: shows_roles(&["system", "user", "assistant"]),
            consecutive_systems: shows_roles(&["system", "system", "user"]),
            later_system: shows_roles(&["system", "user", "assistant", "system", "user", "system"]),
            consecutive_users: shows_roles(&["user", "user"]),
            consecutive_assistants: shows_roles(&["user", "assistant", "assistant", "user"]),
            assistant_first: shows_roles(&["assistant", "user"]),
            user_after_tool: shows_all(&conversation, tools()),
        }
    }

    /// Some templates raise an error at a `reasoning_effort` that they do not know. This replaces it by the nearest one
    /// that the template takes, or else removes it.
    pub(super) fn adapt_reasoning_effort(&self, variables: &mut Map<String, Json>) {
        let Some(requested) = variables.shift_remove(REASONING_EFFORT) else { return };
        for effort in efforts_to_try(requested) {
            let mut with_effort = variables.clone();
            with_effort.insert(REASONING_EFFORT.into(), effort.clone());
            let options = RenderOptions { variables: with_effort, ..Default::default() };
            if !self.probe(&probe_messages(&["user"]), options).is_empty() {
                variables.insert(REASONING_EFFORT.into(), effort);
                return;
            }
        }
    }
}

/// The requested effort, and then the others by their distance from it.
fn efforts_to_try(requested: Json) -> Vec<Json> {
    let Some(level) = EFFORTS.iter().position(|effort| requested == *effort) else { return vec![requested] };
    // This leaves out "none": an effort that is too low for the template must not turn reasoning off.
    let mut other_levels: Vec<usize> = (1..EFFORTS.len()).filter(|&other| other != level).collect();
    other_levels.sort_by_key(|other| other.abs_diff(level));
    let mut efforts = vec![requested];
    efforts.extend(other_levels.into_iter().map(|other| Json::from(EFFORTS[other])));
    efforts
}

fn probe_tool() -> Tool {
    let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A."}}});
    Tool { name: PROBE_TOOL.into(), description: Some("B.".into()), parameters: Some(parameters), strict: false }
}

/// A question, a call, its result, and another question.
fn probe_tool_conversation() -> [Json; 4] {
    let function = json!({"name": PROBE_TOOL, "arguments": {"a": "b"}});
    let call = json!({"id": PROBE_CALL_ID, "type": "function", "function": function});
    [
        json!({"role": "user", "content": "C?"}),
        json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        json!({"role": "tool", "content": PROBE_RESULT, "tool_call_id": PROBE_CALL_ID, "name": PROBE_TOOL}),
        json!({"role": "user", "content": "trial_question"}),
    ]
}
