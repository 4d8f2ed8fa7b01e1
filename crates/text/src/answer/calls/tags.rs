//! Parsing arguments that are keys and values between tags, into a JSON object.

use regex_syntax::escape;
use serde_json::Value as Json;

use super::{FormatParser, Piece, Progress, escape_json, parameter_type::ParameterType};
use crate::{Tool, answer::search::Search, syntax::ParameterTags};

/// Parses the arguments of one call, with the tag that ends them.
pub(super) struct TaggedArguments {
    tags: &'static ParameterTags,
    /// The schema of the tool's parameters, or null.
    schema: Json,
    /// Whether the grammar constrains the call to its schema.
    is_enforced: bool,
    /// The search for a key with its tags, or for the end of the call.
    next_tag: Search,
    /// The search for what ends a value.
    terminator: Search,
    /// It is set while a value is being read.
    value: Option<TaggedValue>,
    /// Whether a parameter has begun, and so the object's `{` has been sent.
    has_parameters: bool,
}

struct TaggedValue {
    parameter_type: ParameterType,
    /// The text that has not been sent. Only a value that is always a string is sent before it is whole.
    unsent: String,
}

impl TaggedArguments {
    pub fn new(tags: &'static ParameterTags, tool: &Tool, is_enforced: bool) -> Self {
        let key = format!("{}{}*{}", escape(tags.key_start), ParameterTags::key_character(), tags.after_key());
        let terminator = if is_enforced {
            escape(tags.value_end)
        } else {
            format!("{}|{}", tags.value_end_and(tags.key_start), tags.value_end_and(tags.call_end))
        };
        Self {
            tags,
            schema: tool.parameters.clone().unwrap_or_default(),
            is_enforced,
            next_tag: Search::anchored(&format!(r"\s*({key}|{})", escape(tags.call_end))),
            terminator: Search::new(&terminator),
            value: None,
            has_parameters: false,
        }
    }

    fn step_tag(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        let found = self.next_tag.push(c);
        let Some(tag) = found.matched else {
            return if found.released.is_empty() { Progress::Incomplete } else { Progress::Invalid };
        };
        let after_key_start = tag.trim_start().strip_prefix(self.tags.key_start);
        let Some((key, _)) = after_key_start.and_then(|text| text.split_once(self.tags.key_end)) else {
            pieces.push(Piece::Arguments(if self.has_parameters { "}" } else { "{}" }.into()));
            return Progress::ENDED;
        };
        let parameter_type = ParameterType::new(&self.schema, key);
        pieces.push(Piece::Arguments(parameter_type.member_start(key, self.has_parameters)));
        self.has_parameters = true;
        self.value = Some(TaggedValue { parameter_type, unsent: String::new() });
        Progress::Incomplete
    }
}

impl FormatParser for TaggedArguments {
    fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        let Some(TaggedValue { parameter_type, unsent }) = &mut self.value else { return self.step_tag(c, pieces) };
        let found = self.terminator.push(c);
        if parameter_type.is_always_string() {
            pieces.push(Piece::Arguments(escape_json(&found.released)));
        } else {
            unsent.push_str(&found.released);
        }
        let Some(terminator) = found.matched else { return Progress::Incomplete };
        if self.is_enforced && parameter_type.is_open_container(unsent) {
            unsent.push_str(&terminator);
            return Progress::Incomplete;
        }
        pieces.push(Piece::Arguments(parameter_type.member_end(unsent)));
        self.value = None;

        // The terminator may include the tag that follows the value.
        let mut progress = Progress::Incomplete;
        for c in terminator[self.tags.value_end.len()..].chars() {
            progress = self.step_tag(c, pieces);
        }
        progress
    }
}
