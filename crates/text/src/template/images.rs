//! The places of images in a prompt.
//!
//! A message has a part `{"type": "image"}` for each image, and the template writes its family's *placeholder* for it.
//! Where the template would not, lowbeam writes that into the message's text. Each placeholder is then *expanded* into
//! the text that the model's processor puts in its place.

use lowbeam_error::ensure;
use serde_json::{Value as Json, json};

use super::{
    ChatTemplate,
    capabilities::{Capabilities, probe_messages},
    messages::{push_part, text_part},
    taint::TaintedOffsets,
    tool_support::probe_tool_conversation,
};
use crate::Result;

const PROBE_CAPTION: &str = "trial_caption";

/// The text that stands for a conversation's images. Its tokens must be [protected](crate::Tokenizer::protect).
#[derive(Clone, Debug, Default)]
pub struct ImageSlots {
    /// What the family's template writes for one image, such as `<image>`. It is empty if the model takes none.
    pub placeholder: String,
    /// What replaces each placeholder, in the order of the images.
    pub expansions: Vec<String>,
}

impl ImageSlots {
    /// Writes the placeholders into the text of each message, unless its role is among `shown_roles`.
    pub(super) fn write_placeholders(&self, messages: &mut [Json], shown_roles: &[&str]) {
        if self.expansions.is_empty() {
            return;
        }
        let is_image = |part: &Json| part["type"] == "image";
        for message in messages {
            let is_shown = shown_roles.iter().any(|role| message["role"] == *role);
            let Some(Json::Array(parts)) = message.get_mut("content") else { continue };
            if is_shown || !parts.iter().any(is_image) {
                continue;
            }
            let mut joined = Vec::new();
            for part in parts.drain(..) {
                push_part(&mut joined, if is_image(&part) { text_part(&self.placeholder) } else { part });
            }
            message["content"] = if joined.len() == 1 { joined[0]["text"].take() } else { joined.into() };
        }
    }

    /// Expands the placeholders of a rendered prompt, and moves its taint along. One that a message spells stays text.
    pub(super) fn expand(&self, text: String, taint: TaintedOffsets) -> Result<(String, TaintedOffsets)> {
        if self.placeholder.is_empty() {
            return Ok((text, taint));
        }
        let found = text.match_indices(&self.placeholder).map(|(start, found)| start..start + found.len());
        let places: Vec<_> = found.filter(|range| !taint.touches(range.clone())).collect();
        ensure!(
            places.len() == self.expansions.len(),
            "the chat template shows {} images, but the conversation has {}; put each in a user's message",
            places.len(),
            self.expansions.len()
        );
        Ok(taint.replace_untainted(&text, places.into_iter().zip(&self.expansions)))
    }
}

impl ChatTemplate {
    /// The roles in whose messages the template itself writes an image's placeholder, and also the text after it.
    pub(super) fn roles_with_images(&self, images: &ImageSlots, capabilities: &Capabilities) -> Vec<&'static str> {
        if images.expansions.is_empty() {
            return Vec::new();
        }
        let shows_image = |role: &&str| {
            let (mut messages, index) = match *role {
                "user" => (probe_messages(&["user"]), 0),
                "system" => (probe_messages(&["system", "user"]), 0),
                "assistant" => (probe_messages(&["user", "assistant", "user"]), 1),
                _ => (probe_tool_conversation(capabilities.needs_string_arguments)[..3].to_vec(), 2),
            };
            messages[index]["content"] = json!([{"type": "image"}, text_part(PROBE_CAPTION)]);
            let prompt = self.probe_with_tools(&messages, None);
            prompt.contains(PROBE_CAPTION) && prompt.matches(&images.placeholder).count() == 1
        };
        ["system", "user", "assistant", "tool"].into_iter().filter(shows_image).collect()
    }

    /// Whether the template drops a content that is a string, and shows it as a list of parts. Some that were written
    /// for a processor of images do.
    pub(super) fn probe_needs_parts(&self) -> bool {
        let shows = |content: Json| {
            self.probe_with_tools(&[json!({"role": "user", "content": content})], None).contains(PROBE_CAPTION)
        };
        !shows(PROBE_CAPTION.into()) && shows(json!([text_part(PROBE_CAPTION)]))
    }
}

/// A template's inputs, with each content that is a string as a list of one part.
pub(super) fn with_parts(mut inputs: Json) -> Json {
    for message in inputs["messages"].as_array_mut().into_iter().flatten() {
        if let Some(text) = message["content"].as_str() {
            message["content"] = json!([text_part(text)]);
        }
    }
    inputs
}
