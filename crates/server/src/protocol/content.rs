//! Extracts the text from a message's content, whichever protocol's parts it has.

use super::fields::{Field, Object};
use crate::limits;

/// A part whose type has one of these words holds something other than text.
const MEDIA_WORDS: [&str; 6] = ["image", "audio", "video", "file", "screenshot", "upload"];
/// Claude Code begins its system prompt with a line for Anthropic's accounts, which differs in each request.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// The content is a string, or a list of parts, which are joined by line breaks.
pub fn text(content: Field) -> String {
    if !content.value.is_array() {
        return content.read().unwrap_or_default();
    }
    let read_part = |part: Field| {
        if part.value.is_string() {
            return part.read();
        }
        let mut part = part.into_object()?;
        text_of_part(&part.require_string("type")?, part)
    };
    join_lines(content.into_list(limits::MESSAGES).into_iter().map(read_part))
}

/// The text of a tool's result, which some clients leave as JSON.
pub fn tool_result(content: Option<Field>) -> String {
    match content {
        Some(field) if field.value.is_string() || field.value.is_array() => text(field),
        Some(field) => field.value.to_string(),
        None => String::new(),
    }
}

/// Returns `None` for a part that is refused, or that has no text and is ignored.
pub fn text_of_part(type_name: &str, mut part: Object) -> Option<String> {
    part.accept(&["annotations", "citations", "logprobs", "parsed", "parsed_output"]);
    match type_name {
        "refusal" => part.require_string("refusal"),
        "tool_reference" => Some(format!("The tool {} is available.", part.require_string("tool_name")?)),
        "search_result" => {
            let body = part.require("content").map(text);
            Some(join_lines([part.take_as("title"), part.take_as("source"), body]))
        }
        "document" => {
            let mut source = part.require("source")?.into_object()?;
            let body = match source.require_string("type")?.as_str() {
                "text" => source.require_string("data"),
                "content" => source.require("content").map(text),
                _ => return source.refuse_type("this model reads only text; send the document's text"),
            };
            Some(join_lines([part.take_as("title"), part.take_as("context"), body]))
        }
        _ if MEDIA_WORDS.iter().any(|word| type_name.contains(word)) => part.refuse_type(format!(
            "this model reads only text, so it cannot take a part of type {type_name:?}; leave it out"
        )),
        _ if type_name.ends_with("text") || part.peek("text").is_some() => part.require_string("text"),
        _ => {
            part.ignore_as(type_name);
            None
        }
    }
}

/// Joins those of the texts that are present.
fn join_lines(texts: impl IntoIterator<Item = Option<String>>) -> String {
    texts.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

/// A system prompt without the [`BILLING_HEADER`] line, which would keep it from ever being found in the prefix cache.
pub fn without_billing_header(system: &str) -> &str {
    let Some(after_name) = system.strip_prefix(BILLING_HEADER) else { return system };
    if let Some((_header_value, rest)) = after_name.split_once('\n') {
        return rest;
    }
    // Some proxies join the blocks with nothing between them. The header's value is a list of `key=value;`.
    let is_entry = |entry: &&str| entry.ends_with(';') && entry.contains('=') && !entry.trim().contains(' ');
    let value_bytes = after_name.split_inclusive(';').take_while(is_entry).map(str::len).sum();
    &after_name[value_bytes..]
}
