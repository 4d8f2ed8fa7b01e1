//! Parsing one parameter's value in the XML format.
//!
//! A value has no quotes and no escapes, and may itself hold tags. One line break at each of its ends belongs to the
//! syntax.

use std::sync::LazyLock;

use fancy_regex::Regex;

use super::{Piece, escape_json, parameter_type::ParameterType};
use crate::{
    answer::search::Search,
    syntax::{
        TOOL_CALL_END,
        xml::{FUNCTION_END, LOOSE_PARAMETER_END, PARAMETER_END},
    },
};

pub(super) const PARAMETER_TAG: &str = "<parameter";
/// How much of a string's end may be held back. It is more than three closing tags take, with the white space that the
/// grammar allows among them.
const MAX_UNDECIDED_BYTES: usize = 128;

/// Matches the closing tags at the end of a text: each of the three at most once, in their order.
static TRAILING_TAGS: LazyLock<Regex> = LazyLock::new(|| {
    let tags = format!(r"(?=</)({LOOSE_PARAMETER_END}\s*)?({FUNCTION_END}\s*)?({TOOL_CALL_END}\s*)?$");
    Regex::new(&tags).expect("the pattern is valid")
});

/// Turns a value into JSON. If it is always a string, the caller has sent the opening quote.
pub(super) struct XmlValue {
    parameter_type: ParameterType,
    /// The search for what ends the value.
    terminator: Search,
    /// Whether the grammar constrains the value to its schema.
    is_enforced: bool,
    /// The text that the search has released, and that has not been sent.
    unsent: String,
    /// Whether the search has released anything, so that a line break is no longer the one after the opening tag.
    has_begun: bool,
    /// Whether the value opens a `parameter` element of its own, to which a closing tag at its end then belongs.
    has_nested_parameter: bool,
}

impl XmlValue {
    /// `terminators` is the regular expression for what ends the value.
    pub fn new(parameter_type: ParameterType, terminators: &str, is_enforced: bool) -> Self {
        Self {
            parameter_type,
            terminator: Search::new(terminators),
            is_enforced,
            unsent: String::new(),
            has_begun: false,
            has_nested_parameter: false,
        }
    }

    /// Takes a character. Once the value has ended, returns the text that ended it.
    pub fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Option<String> {
        let found = self.terminator.push(c);
        self.append(&found.released);
        if let Some(terminator) = found.matched {
            if self.is_enforced && self.parameter_type.is_open_container(&self.unsent) {
                self.append(&terminator);
                return None;
            }
            let text = if terminator.starts_with('\n') { &self.unsent } else { strip_line_break(&self.unsent) };
            pieces.push(Piece::Arguments(self.final_json(text)));
            return Some(terminator);
        }
        // Only a string can be sent before it is whole.
        if self.parameter_type.is_always_string() {
            let decided: String = self.unsent.drain(..self.decided_len()).collect();
            pieces.push(Piece::Arguments(escape_json(&decided)));
        }
        None
    }

    /// The JSON of the rest of the value, if the answer ends here with closing tags that are no whole terminator.
    pub fn closing_json(&self) -> Option<String> {
        let text = format!("{}{}", self.unsent, self.strip_opening_line_break(self.terminator.pending()));
        let tags = TRAILING_TAGS.find(&text).ok()??;
        Some(self.final_json(strip_line_break(&text[..tags.start()])))
    }

    fn append(&mut self, text: &str) {
        self.unsent += self.strip_opening_line_break(text);
        self.has_begun |= !text.is_empty();
        // A tag may have begun before the new text.
        let recent_start = self.unsent.len().saturating_sub(text.len() + PARAMETER_TAG.len());
        let recent = &self.unsent[self.unsent.floor_char_boundary(recent_start)..];
        self.has_nested_parameter |= recent.contains(PARAMETER_TAG);
    }

    fn strip_opening_line_break<'a>(&self, text: &'a str) -> &'a str {
        if self.has_begun { text } else { text.strip_prefix('\n').unwrap_or(text) }
    }

    /// How much of `unsent` is surely a part of the value. A recent tag may be a closing one, so it waits, and so does
    /// a line break before it or at the end.
    fn decided_len(&self) -> usize {
        let recent_start = self.unsent.floor_char_boundary(self.unsent.len().saturating_sub(MAX_UNDECIDED_BYTES));
        let recent = &self.unsent[recent_start..];
        let tag_start = recent.find('<').unwrap_or(recent.len());
        recent_start + strip_line_break(&recent[..tag_start]).len()
    }

    /// The JSON that completes the value, whose unsent end is `text`.
    fn final_json(&self, mut text: &str) -> String {
        // Models sometimes close a value twice.
        if !self.has_nested_parameter
            && let Some(closed_once) = text.strip_suffix(PARAMETER_END).and_then(|text| text.strip_suffix('\n'))
        {
            text = closed_once;
        }
        self.parameter_type.member_end(text)
    }
}

fn strip_line_break(text: &str) -> &str {
    text.strip_suffix('\n').unwrap_or(text)
}
