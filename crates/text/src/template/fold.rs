//! Folding a message into its neighbour, where a template would refuse or drop it for where it stands.
//!
//! No message is moved. Moving a later system message to the top would change the start of the prompt, and so lose all
//! that the prefix cache holds of the conversation.

use serde_json::{Value as Json, json};

use super::{capabilities::Capabilities, messages::append_content};

/// What becomes of the system messages at the start of a conversation.
#[derive(Clone, Copy, PartialEq)]
enum LeadingSystem {
    Keep,
    MakeUser,
}

/// Returns a conversation with the same texts, in an order of roles that the template takes.
pub(super) fn fold(messages: Vec<Json>, capabilities: &Capabilities) -> Vec<Json> {
    let leading_system = if capabilities.system { LeadingSystem::Keep } else { LeadingSystem::MakeUser };
    let folded = fold_once(messages, capabilities, leading_system);
    // Only now is it known whether the last message is the user's.
    let would_drop_system =
        !capabilities.system_without_final_user && folded.last().is_some_and(|last| role(last) != "user");
    if would_drop_system { fold_once(folded, capabilities, LeadingSystem::MakeUser) } else { folded }
}

fn fold_once(messages: Vec<Json>, capabilities: &Capabilities, leading_system: LeadingSystem) -> Vec<Json> {
    let mut folded: Vec<Json> = Vec::new();
    let mut previous_was_demoted = false;
    for mut message in messages {
        let is_leading = folded.iter().all(|earlier| role(earlier) == "system");
        let may_be_system = if is_leading { leading_system == LeadingSystem::Keep } else { capabilities.later_system };
        // A system message that the template cannot show here is demoted to a user's message.
        let is_demoted = role(&message) == "system" && !may_be_system;
        if is_demoted {
            message["role"] = "user".into();
        }
        if role(&message) == "assistant" && is_leading && !capabilities.assistant_first {
            folded.push(json!({ "role": "user", "content": "" }));
        }
        let joins_previous = match (folded.last().map_or("", role), role(&message)) {
            ("system", "system") => is_leading && !capabilities.consecutive_systems,
            ("user", "user") => is_demoted || previous_was_demoted || !capabilities.consecutive_users,
            ("assistant", "assistant") => !capabilities.consecutive_assistants,
            // As a turn of its own, a demoted message would make templates drop the reasoning of the calls before it.
            ("tool", "user") => is_demoted || !capabilities.user_after_tool,
            _ => false,
        };
        previous_was_demoted = is_demoted;
        match folded.last_mut() {
            Some(previous) if joins_previous => join(previous, message),
            _ => folded.push(message),
        }
    }
    folded
}

fn role(message: &Json) -> &str {
    message["role"].as_str().unwrap_or_default()
}

/// Appends the second message's content, reasoning and calls to the first's.
fn join(first: &mut Json, mut second: Json) {
    for key in ["content", "reasoning_content", "thinking", "tool_calls"] {
        let Some(more) = second.get_mut(key).map(Json::take) else { continue };
        match first.get_mut(key) {
            Some(existing) => append_content(existing, "\n\n", more),
            None => first[key] = more,
        }
    }
}
