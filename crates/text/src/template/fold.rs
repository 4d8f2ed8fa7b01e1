//! Joining messages that a template would refuse or drop for where they stand.
//!
//! Each is joined to its neighbour. Moving a later system message to the top would change the start of the prompt, and
//! with it all that the prefix cache holds of the conversation.

use serde_json::{Value as Json, json};

use super::abilities::Abilities;

pub(super) fn fold(messages: Vec<Json>, abilities: &Abilities) -> Vec<Json> {
    let folded = fold_once(messages, abilities, abilities.system);
    let drops_system = !abilities.system_without_question && folded.last().is_some_and(|last| role(last) != "user");
    if drops_system { fold_once(folded, abilities, false) } else { folded }
}

/// `shows_system`: whether a system message may stay at the start.
fn fold_once(messages: Vec<Json>, abilities: &Abilities, shows_system: bool) -> Vec<Json> {
    let mut folded: Vec<Json> = Vec::new();
    // Whether the last message was the system's, and has become the user's.
    let mut after_system = false;
    for mut message in messages {
        let is_leading = folded.iter().all(|earlier| earlier["role"] == "system");
        let has_place = if is_leading { shows_system } else { abilities.later_system };
        let was_system = message["role"] == "system" && !has_place;
        if was_system {
            message["role"] = "user".into();
        }
        if message["role"] == "assistant" && is_leading && !abilities.assistant_first {
            folded.push(json!({ "role": "user", "content": "" }));
        }
        let previous = folded.last().map_or("", role);
        let joins = match (previous, role(&message)) {
            ("system", "system") => is_leading && !abilities.two_systems,
            ("user", "user") => was_system || after_system || !abilities.two_users,
            ("assistant", "assistant") => !abilities.two_assistants,
            // As a turn of the user's, it would make reasoning templates drop the reasoning of the calls before it.
            ("tool", "user") => was_system || !abilities.user_after_tool,
            _ => false,
        };
        after_system = was_system;
        match folded.last_mut() {
            Some(last) if joins => join(last, message),
            _ => folded.push(message),
        }
    }
    folded
}

fn role(message: &Json) -> &str {
    message["role"].as_str().unwrap_or_default()
}

fn join(first: &mut Json, mut second: Json) {
    for key in ["content", "reasoning_content", "thinking", "tool_calls"] {
        match second.get_mut(key).map(Json::take) {
            Some(more) if first.get(key).is_some() => append(&mut first[key], "\n\n", more),
            Some(more) => first[key] = more,
            None => {}
        }
    }
}

/// Adds text to text, or parts to parts. If only one of the two is a list, the other becomes a part of it.
pub(super) fn append(content: &mut Json, separator: &str, more: Json) {
    let parts = |content| match content {
        Json::Array(parts) => parts,
        text => vec![json!({ "type": "text", "text": text })],
    };
    *content = match (content.take(), more) {
        (Json::String(text), more) if text.is_empty() => more,
        (content, Json::String(more)) if more.is_empty() => content,
        (Json::String(text), Json::String(more)) => format!("{text}{separator}{more}").into(),
        (content, more) => [parts(content), parts(more)].concat().into(),
    };
}
