//! The text of a message's content, in any protocol's parts.

use super::fields::{Field, Object};
use crate::limits;

/// The types of parts that hold something other than text.
const MEDIA: [&str; 6] = ["image", "audio", "video", "file", "screenshot", "upload"];
/// Claude Code begins its system prompt with a line for Anthropic's accounts, which differs in each request.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// A string, or a list of parts, which are joined by line breaks.
pub fn text(content: Field) -> String {
    if !content.value.is_array() {
        return content.read().unwrap_or_default();
    }
    let read = |part: Field| match part.value.is_string() {
        true => part.read(),
        false => {
            let mut part = part.object()?;
            text_of_part(&part.string("type")?, part)
        }
    };
    content.list(limits::MESSAGES).into_iter().filter_map(read).collect::<Vec<_>>().join("\n")
}

/// A tool's result, which some clients leave as JSON.
pub fn result(content: Option<Field>) -> String {
    match content {
        Some(field) if field.value.is_string() || field.value.is_array() => text(field),
        other => other.map_or_else(String::new, |field| field.value.to_string()),
    }
}

/// `None` for a part that is refused, or that has no text and is ignored.
pub fn text_of_part(kind: &str, mut part: Object) -> Option<String> {
    part.skip(&["annotations", "citations", "logprobs", "parsed", "parsed_output"]);
    match kind {
        "refusal" => part.string("refusal"),
        "tool_reference" => Some(format!("The tool {} is available.", part.string("tool_name")?)),
        "search_result" => {
            let body = part.need("content").map(text);
            Some([part.get("title"), part.get("source"), body].into_iter().flatten().collect::<Vec<_>>().join("\n"))
        }
        "document" => {
            let mut source = part.need("source")?.object()?;
            let body = match source.string("type")?.as_str() {
                "text" => source.string("data"),
                "content" => source.need("content").map(text),
                _ => return source.unsupported("this model reads only text; send the document's text"),
            };
            Some([part.get("title"), part.get("context"), body].into_iter().flatten().collect::<Vec<_>>().join("\n"))
        }
        _ if MEDIA.iter().any(|medium| kind.contains(medium)) => part.unsupported(format!(
            "this model reads only text, so it cannot take a part of type {kind:?}; leave it out"
        )),
        _ if kind.ends_with("text") || part.peek("text").is_some() => part.string("text"),
        _ => {
            part.ignore_as(kind);
            None
        }
    }
}

/// A system prompt without the stamp that would keep it from ever being found in the prefix cache.
pub fn without_stamp(system: &str) -> &str {
    let Some(stamp) = system.strip_prefix(BILLING_LINE) else { return system };
    if let Some((_, rest)) = stamp.split_once('\n') {
        return rest;
    }
    // Proxies join the blocks with nothing between them. The stamp is a list of `key=value;`.
    let is_entry = |entry: &&str| entry.ends_with(';') && entry.contains('=') && !entry.trim().contains(' ');
    &stamp[stamp.split_inclusive(';').take_while(is_entry).map(str::len).sum()..]
}
