//! The messages of a conversation, kept as the JSON that the chat template gets.

use crate::{
    error::{Error, ErrorKind, Result},
    image::Image,
};
use serde_json::{Value, json};

/// One turn of a conversation. Its text is always text: nothing in it becomes a control token.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub(super) json: Value,
    /// One for each part of the content whose type is `image`, in their order.
    images: Vec<Image>,
}

impl Message {
    /// Instructions for the model, which go first.
    pub fn system(text: &str) -> Self {
        Self::new("system", text)
    }

    /// What the user says.
    pub fn user(text: &str) -> Self {
        Self::new("user", text)
    }

    /// What the model has said.
    pub fn assistant(text: &str) -> Self {
        Self::new("assistant", text)
    }

    /// Reads a JSON list of `{"role": …, "content": …}`. Further keys go to the chat template as they are. A part
    /// of the type `image_url` is an image, and must have a `data:` URL.
    pub fn parse_list(json: &str) -> Result<Vec<Self>> {
        let invalid = |problem: String| {
            let expected = r#"expected a JSON list such as [{"role": "user", "content": "Hello"}]"#;
            Error::new(ErrorKind::InvalidInput, format!("{problem}; {expected}"))
        };
        let parsed = serde_json::from_str(json.trim_start_matches('\u{feff}'));
        let list = match parsed.map_err(|error| invalid(error.to_string()))? {
            Value::Array(list) if !list.is_empty() => list,
            Value::Array(_) => return Err(invalid("there are no messages".into())),
            _ => return Err(invalid("the messages are not a list".into())),
        };
        let mut messages = Vec::new();
        for (number, message) in (1..).zip(list) {
            let (message, images) = without_image_urls(message)
                .map_err(|error| Error::new(ErrorKind::InvalidInput, format!("message {number}: {error}")))?;
            let checked = Self::checked(message, images);
            messages.push(checked.map_err(|fault| invalid(format!("message {number} {fault}")))?);
        }
        Ok(messages)
    }

    /// Takes one message in the form that [`parse_list`](Self::parse_list) reads.
    pub fn from_json(message: Value) -> Result<Self> {
        let (message, images) = without_image_urls(message)?;
        Self::from_json_with_images(message, images)
    }

    /// Takes a message whose content is a list of parts. Each `{"type": "image"}` stands for the next of `images`.
    pub fn from_json_with_images(message: Value, images: Vec<Image>) -> Result<Self> {
        let checked = Self::checked(message, images);
        checked.map_err(|fault| Error::new(ErrorKind::InvalidInput, format!("a message {fault}")))
    }

    /// Adds an image before the message's text, and after any images that it begins with.
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Self {
        let mut parts = match self.json["content"].take() {
            Value::Array(parts) => parts,
            Value::String(text) if !text.is_empty() => vec![json!({"type": "text", "text": text})],
            _ => Vec::new(),
        };
        let index = parts.iter().take_while(|part| is_image(part)).count();
        parts.insert(index, json!({"type": "image"}));
        self.json["content"] = parts.into();
        self.images.insert(index, image);
        self
    }

    /// The error says what the message lacks, as the rest of a sentence about it.
    fn checked(message: Value, images: Vec<Image>) -> std::result::Result<Self, &'static str> {
        if !message["role"].is_string() {
            return Err("has no \"role\"");
        }
        let content = &message["content"];
        let has_only_tool_calls = content.is_null() && message["tool_calls"].is_array();
        if !(content.is_string() || content.is_array() || has_only_tool_calls) {
            return Err("has no text as its \"content\"");
        }
        let image_parts = content.as_array().map_or(0, |parts| parts.iter().filter(|part| is_image(part)).count());
        if image_parts != images.len() {
            return Err("does not come with one image for each of its parts of the type \"image\"");
        }
        Ok(Self { json: message, images })
    }

    /// `system`, `user`, `assistant`, or whatever a parsed message has.
    pub fn role(&self) -> &str {
        self.json["role"].as_str().unwrap_or_default()
    }

    /// The text, unless a parsed message has none or has it in several parts.
    pub fn text(&self) -> Option<&str> {
        let Value::Array(parts) = &self.json["content"] else { return self.json["content"].as_str() };
        let mut texts = parts.iter().filter(|part| !is_image(part));
        let first = texts.next()?;
        first["text"].as_str().filter(|_| texts.next().is_none())
    }

    /// Its images, in their order.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// Removes its text, and keeps any images.
    pub(super) fn clear_text(&mut self) {
        match &mut self.json["content"] {
            Value::Array(parts) if !self.images.is_empty() => parts.retain(is_image),
            content => *content = "".into(),
        }
    }

    fn new(role: &str, text: &str) -> Self {
        Self { json: json!({ "role": role, "content": text }), images: Vec::new() }
    }
}

fn is_image(part: &Value) -> bool {
    part["type"] == "image"
}

/// Takes out the images of OpenAI's parts, and leaves `{"type": "image"}` in the place of each.
fn without_image_urls(mut message: Value) -> Result<(Value, Vec<Image>)> {
    let mut images = Vec::new();
    let parts = message.get_mut("content").and_then(Value::as_array_mut);
    for part in parts.into_iter().flatten().filter(|part| part["type"] == "image_url") {
        let url = part["image_url"].get("url").unwrap_or(&part["image_url"]);
        images.push(Image::from_base64(url.as_str().unwrap_or_default())?);
        *part = json!({"type": "image"});
    }
    Ok((message, images))
}
