//! The variables that a chat template is given, as transformers prepares them.

use lowbeam_error::ensure;
use serde_json::{Map, Value as Json};

use super::{MAX_DEPTH, RenderOptions, messages::append_content};
use crate::{Error, Result};

/// A Unicode noncharacter that is put after a message which is to be continued, so that the prompt can be cut there.
/// It also keeps the template from trimming the message's end.
pub(super) const CONTINUE_HERE: char = '\u{fdd1}';

/// The fields in which clients send a message's reasoning, in order of preference.
pub(super) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// What any value is taken to cost as text, besides its strings.
const BYTES_PER_VALUE: usize = 4;

/// The variables as one JSON object.
pub(super) fn build(messages: &[Json], options: &RenderOptions) -> Result<Json> {
    ensure!(!messages.is_empty(), "the conversation has no messages");
    let mut prepared = Vec::new();
    for (number, message) in (1..).zip(messages) {
        let fields = message.as_object().ok_or_else(|| Error::new(format!("message {number} is not a JSON object")))?;
        prepared.push(prepare_message(fields));
    }
    if options.continue_final_message
        && let Some(last) = prepared.last_mut()
    {
        append_content(&mut last["content"], "", CONTINUE_HERE.to_string().into());
    }
    let add_generation_prompt = options.add_generation_prompt && !options.continue_final_message;

    let mut inputs = options.variables.clone();
    inputs.entry("documents").or_insert(Json::Null);
    inputs.insert("messages".into(), prepared.into());
    inputs.insert("tools".into(), options.tools.clone().into());
    inputs.insert("add_generation_prompt".into(), add_generation_prompt.into());
    Ok(inputs.into())
}

/// Drops null fields, and gives any reasoning both of the names under which templates read it.
fn prepare_message(fields: &Map<String, Json>) -> Json {
    let reasoning = REASONING_FIELDS.iter().find_map(|&name| fields.get(name).filter(|value| !value.is_null()));
    let mut message = Map::new();
    // This comes first, so that a `thinking` of the message's own replaces it.
    if let Some(reasoning) = reasoning {
        message.insert("thinking".into(), reasoning.clone());
    }
    for (name, value) in fields {
        if !value.is_null() {
            message.insert(name.clone(), value.clone());
        }
    }
    if let Some(reasoning) = reasoning {
        message.insert("reasoning_content".into(), reasoning.clone());
    }
    message.into()
}

/// Fails if `json` nests too deep for code that recurses over it.
pub(super) fn check_depth(json: &Json) -> Result<()> {
    approximate_bytes(json)?;
    Ok(())
}

/// About how long `json` is as text. Fails if it nests too deep.
pub(super) fn approximate_bytes(json: &Json) -> Result<usize> {
    bytes_at_depth(json, 0)
}

fn bytes_at_depth(json: &Json, depth: usize) -> Result<usize> {
    ensure!(depth <= MAX_DEPTH, "the messages or tools nest over {MAX_DEPTH} levels deep");
    let mut bytes = BYTES_PER_VALUE;
    match json {
        Json::String(text) => bytes += text.len(),
        Json::Array(items) => {
            for item in items {
                bytes += bytes_at_depth(item, depth + 1)?;
            }
        }
        Json::Object(fields) => {
            for (key, value) in fields {
                bytes += key.len() + bytes_at_depth(value, depth + 1)?;
            }
        }
        Json::Null | Json::Bool(_) | Json::Number(_) => {}
    }
    Ok(bytes)
}
