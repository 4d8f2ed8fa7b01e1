//! What a template can show, found by rendering probe conversations and looking for their texts.

use serde_json::{Value as Json, json};

use super::{
    ChatTemplate, RenderOptions, history, inputs,
    supplements::ToolRendering,
    tool_support::{PROBE_RESULT, probe_tool_conversation, probe_tools},
};
use crate::Tokenizer;

const PROBE_CONTENT: &str = "trial_content";
const PROBE_REASONING: &str = "trial_reasoning";

/// A flag that names a kind of conversation is set if the template renders that with no error and drops no text.
pub(super) struct Capabilities {
    /// How a conversation that offers tools is rendered in the model's own syntax, if it can be.
    pub with_tools: Option<ToolRendering>,
    /// How earlier calls and results are, when no tools are offered.
    pub without_tools: Option<ToolRendering>,
    /// Several calls in one message.
    pub parallel_calls: bool,
    /// Whether a call's arguments must be a string of JSON.
    pub needs_string_arguments: bool,
    /// Whether the content of a message with calls is refused, dropped or put after the results, but its reasoning not.
    pub needs_preamble_as_reasoning: bool,
    /// Whether reasoning is shown only if it is a part of the content.
    pub needs_reasoning_as_part: bool,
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

    pub(super) fn probe_capabilities(&self, tokenizer: &Tokenizer) -> Capabilities {
        let shows_all = |messages: &[Json], tools| {
            let prompt = self.probe_with_tools(messages, tools);
            messages.iter().filter_map(|message| message["content"].as_str()).all(|text| prompt.contains(text))
        };
        let shows_roles = |roles: &[&str]| shows_all(&probe_messages(roles), None);

        let needs_string_arguments = self.recognized.is_some_and(|recognized| recognized.needs_string_arguments);
        let conversation = probe_tool_conversation(needs_string_arguments);
        Capabilities {
            with_tools: self.probe_tool_rendering(tokenizer, probe_tools()),
            without_tools: self.probe_tool_rendering(tokenizer, None),
            parallel_calls: self.shows_parallel_calls(&conversation),
            needs_string_arguments,
            needs_preamble_as_reasoning: self.needs_preamble_as_reasoning(&conversation),
            needs_reasoning_as_part: self.needs_reasoning_as_part(&conversation),
            system: shows_roles(&["system", "user"]),
            system_without_final_user: shows_roles(&["system", "user", "assistant"]),
            consecutive_systems: shows_roles(&["system", "system", "user"]),
            later_system: shows_roles(&["system", "user", "assistant", "system", "user", "system"]),
            consecutive_users: shows_roles(&["user", "user"]),
            consecutive_assistants: shows_roles(&["user", "assistant", "assistant", "user"]),
            assistant_first: shows_roles(&["assistant", "user"]),
            user_after_tool: shows_all(&conversation, probe_tools()),
        }
    }

    fn shows_parallel_calls(&self, [question, answer, result, _]: &[Json; 4]) -> bool {
        let second_name = "trial_second";
        let first_call = &answer["tool_calls"][0];
        let mut second_call = first_call.clone();
        second_call["function"]["name"] = second_name.into();
        let mut answer = answer.clone();
        answer["tool_calls"] = json!([first_call, second_call]);
        let prompt = self.probe_with_tools(&[question.clone(), answer, result.clone(), result.clone()], probe_tools());
        prompt.contains(second_name)
    }

    fn needs_preamble_as_reasoning(&self, conversation: &[Json; 4]) -> bool {
        let shows_before_result = |text: &str, content: &str| {
            let prompt = self.probe_answer(conversation, reasoned_answer(conversation, content));
            prompt.split_once(PROBE_RESULT).is_some_and(|(before, _)| before.contains(text))
        };
        !shows_before_result(PROBE_CONTENT, PROBE_CONTENT) && shows_before_result(PROBE_REASONING, "")
    }

    fn needs_reasoning_as_part(&self, conversation: &[Json; 4]) -> bool {
        let Some(markers) = self.reasoning_markers else { return false };
        let mut answer = reasoned_answer(conversation, PROBE_CONTENT);
        if self.probe_answer(conversation, answer.clone()).contains(PROBE_REASONING) {
            return false;
        }
        history::move_reasoning_to_content(&mut answer);
        // The marker tells a template that knows such parts from one that prints any list.
        self.probe_answer(conversation, answer).contains(&format!("{}{PROBE_REASONING}", markers.open))
    }

    /// The prompt for the trial call and its result, with `answer` as the message that makes the call.
    fn probe_answer(&self, [question, _, result, _]: &[Json; 4], answer: Json) -> String {
        self.probe_with_tools(&[question.clone(), answer, result.clone()], probe_tools())
    }
}

/// The message that makes the trial call, with reasoning and this content.
fn reasoned_answer([_, answer, ..]: &[Json; 4], content: &str) -> Json {
    let mut answer = answer.clone();
    answer["content"] = content.into();
    answer["reasoning_content"] = PROBE_REASONING.into();
    answer
}
