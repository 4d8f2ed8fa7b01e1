//! Extracts the text and the images from a message's content, whichever protocol's parts it has.

use super::{
    fields::{Field, Object},
    images,
};
use crate::limits;
use lowbeam::{Image, Model};
use serde_json::{Value, json};

/// A part whose type has one of these words holds something other than text.
const MEDIA_WORDS: [&str; 6] = ["image", "audio", "video", "file", "screenshot", "upload"];
/// Claude Code begins its system prompt with a line for Anthropic's accounts, which differs in each request.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// What a message says. No text in it is empty, or follows another.
#[derive(Default)]
pub struct Content(Vec<Part>);

enum Part {
    Text(String),
    Image(Image),
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self(if text.is_empty() { Vec::new() } else { vec![Part::Text(text)] })
    }
}

impl From<Image> for Content {
    fn from(image: Image) -> Self {
        Self(vec![Part::Image(image)])
    }
}

/// Texts that meet are joined by line breaks.
impl FromIterator<Content> for Content {
    fn from_iter<I: IntoIterator<Item = Content>>(pieces: I) -> Self {
        let mut joined = Self::default();
        for piece in pieces {
            joined.append("\n", piece);
        }
        joined
    }
}

impl Content {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_images(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Image(_)))
    }

    /// `separator` goes between two texts that meet.
    pub fn append(&mut self, separator: &str, more: Self) {
        for part in more.0 {
            match (self.0.last_mut(), part) {
                (Some(Part::Text(text)), Part::Text(more)) => text.extend([separator, &more]),
                (_, part) => self.0.push(part),
            }
        }
    }

    /// Returns whether it began with the [`BILLING_HEADER`].
    pub fn remove_billing_header(&mut self) -> bool {
        let Some(Part::Text(text)) = self.0.first() else { return false };
        let rest = without_billing_header(text);
        let had_header = rest.len() < text.len();
        if had_header {
            self.0.splice(..1, Self::from(rest.to_owned()).0);
        }
        had_header
    }

    /// The content as the library takes it, and its images. It is a string unless it has any.
    pub fn into_json(self) -> (Value, Vec<Image>) {
        let mut parts = Vec::new();
        let mut images = Vec::new();
        for part in self.0 {
            match part {
                Part::Text(text) => parts.push(json!({ "type": "text", "text": text })),
                Part::Image(image) => {
                    parts.push(json!({ "type": "image" }));
                    images.push(image);
                }
            }
        }
        if !images.is_empty() {
            return (parts.into(), images);
        }
        (parts.pop().map_or("".into(), |mut only| only["text"].take()), images)
    }
}

/// The content is a string, or a list of parts. An image is refused unless `model` takes it.
pub fn read(content: Field, model: &Model) -> Content {
    if !content.value.is_array() {
        return content.read::<String>().unwrap_or_default().into();
    }
    let read_item = |part: Field| {
        if part.value.is_string() {
            return part.read::<String>().map(Content::from);
        }
        let mut part = part.into_object()?;
        read_part(&part.require_string("type")?, part, model)
    };
    content.into_list(limits::MESSAGES).into_iter().filter_map(read_item).collect()
}

/// Like [`read`], for reasoning, which can be only text.
pub fn text(content: Field, model: &Model) -> String {
    let place = content.place();
    match read(content, model).into_json() {
        (Value::String(text), _) => text,
        _ => place.refuse("can hold no image").unwrap_or_default(),
    }
}

/// A tool's result, which some clients leave as JSON.
pub fn tool_result(content: Option<Field>, model: &Model) -> Content {
    match content {
        Some(field) if field.value.is_string() || field.value.is_array() => read(field, model),
        Some(field) => field.value.to_string().into(),
        None => Content::default(),
    }
}

/// Returns `None` for a part that is refused, or that says nothing and is ignored.
pub fn read_part(type_name: &str, mut part: Object, model: &Model) -> Option<Content> {
    part.accept(&["annotations", "citations", "logprobs", "parsed", "parsed_output"]);
    let text = match type_name {
        "image" | "image_url" | "input_image" => return images::read_part(part, model).map(Content::from),
        "refusal" => part.require_string("refusal"),
        "tool_reference" => Some(format!("The tool {} is available.", part.require_string("tool_name")?)),
        "search_result" => {
            let body = read(part.require("content")?, model);
            return Some(with_headings(part, ["title", "source"], body));
        }
        "document" => {
            let mut source = part.require("source")?.into_object()?;
            let body = match source.require_string("type")?.as_str() {
                "text" => source.require_string("data")?.into(),
                "content" => read(source.require("content")?, model),
                _ => return source.refuse_type("this server reads no files; send the document's text"),
            };
            return Some(with_headings(part, ["title", "context"], body));
        }
        _ if MEDIA_WORDS.iter().any(|word| type_name.contains(word)) => part.refuse_type(format!(
            "this server reads only text and images, so it cannot take a part of type {type_name:?}; leave it out"
        )),
        _ if type_name.ends_with("text") || part.peek("text").is_some() => part.require_string("text"),
        _ => {
            part.ignore_as(type_name);
            None
        }
    };
    text.map(Content::from)
}

/// Puts those of these fields that the part has before its body, each on a line.
fn with_headings(mut part: Object, names: [&str; 2], body: Content) -> Content {
    names.into_iter().filter_map(|name| part.take_as::<String>(name)).map(Content::from).chain([body]).collect()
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
