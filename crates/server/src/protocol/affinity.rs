//! The key by which a cluster sends all turns of a conversation to one replica. It is a hash of the conversation's
//! opening, which every turn repeats.

use super::{content::without_billing_header, ollama::History};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

/// How much of a raw prompt tells it from others. A shorter prompt's key changes as it grows, but it is cheap to
/// prefill again.
pub const PROMPT_OPENING_BYTES: usize = 2048;
/// The hexadecimal digits of a key.
const KEY_DIGITS: usize = 8;

/// The key of a request in any protocol, or `None` if it has no conversation and no prompt.
pub fn key(request: &Map<String, Value>) -> Option<String> {
    let field = |name: &str| request.get(name).unwrap_or(&Value::Null);
    // A request that goes on from a stored reply lacks its opening, but the reply's id holds the key.
    if let Some(id) = field("previous_response_id").as_str().or(field("thread")["previous_message_id"].as_str()) {
        return key_in_reply_id(id);
    }
    let mut opening = Vec::new();
    let conversation = [field("messages"), field("input")].into_iter().find(|value| !value.is_null());
    if let Some(cache_key) = field("prompt_cache_key").as_str() {
        opening.extend(cache_key.bytes());
    } else if let Some(conversation) = conversation {
        let messages = conversation.as_array().map_or(std::slice::from_ref(conversation), Vec::as_slice);
        let first_user_index = messages.iter().position(|message| message["role"] == "user").unwrap_or(0);
        append_text(field("system"), &mut opening);
        append_text(field("instructions"), &mut opening);
        for message in messages.iter().take(first_user_index + 1) {
            append_text(message, &mut opening);
        }
    } else {
        opening = start_of_prompt(request)?.into_bytes();
        opening.truncate(PROMPT_OPENING_BYTES);
    }
    Some(format!("{:x}", Sha256::digest(opening))[..KEY_DIGITS].to_owned())
}

/// The JSON of what comes first in the prompt of a request that has no messages.
fn start_of_prompt(request: &Map<String, Value>) -> Option<String> {
    // Ollama's `context` holds the conversation's first prompt.
    if let Some(history) = request.get("context").and_then(History::decode)
        && let Some(first_prompt) = history.texts.into_iter().next()
    {
        return Some(Value::from(first_prompt).to_string());
    }
    // In `/infill`, other files and the lines above the cursor come before the `prompt`.
    let first_file = request.get("input_extra").and_then(|files| files.get(0)?.get("text"));
    first_file.or(request.get("input_prefix")).or(request.get("prompt")).map(Value::to_string)
}

/// An id is a prefix such as `resp_`, then the key, then random characters.
fn key_in_reply_id(id: &str) -> Option<String> {
    let (_prefix, rest) = id.split_once('_')?;
    let key = rest.get(..KEY_DIGITS)?;
    key.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| key.to_owned())
}

/// Only the text and the images count, because clients respell a message from turn to turn, and move their
/// `cache_control` hints.
fn append_text(value: &Value, opening: &mut Vec<u8>) {
    match value {
        Value::String(text) => opening.extend(without_billing_header(text).bytes()),
        Value::Array(parts) => {
            for part in parts {
                append_text(part, opening);
            }
        }
        Value::Object(_) => {
            for name in ["content", "text", "images", "image_url", "source", "url", "data"] {
                append_text(&value[name], opening);
            }
        }
        _ => {}
    }
}
