//! Tracking users' text through a template, so that it cannot inject control tokens.
//!
//! The template is rendered a second time with *tainted* inputs, which have a [`MARK`] before each character at which a
//! protected token (a control token or a marker) could start. If that gives the same text but for the marks, then a
//! protected token that holds a marked character came from the user, and is encoded as plain text.
//!
//! A mark stands before a token and not inside it, so a template's `'</think>' in content` holds as before. The string
//! methods in `jinja` look past marks.

use std::{borrow::Cow, ops::Range};

use minijinja::Value;
use serde_json::Value as Json;

use crate::Tokenizer;

/// A Unicode noncharacter. One that the input itself holds is escaped by doubling.
pub(super) const MARK: char = '\u{fdd0}';
/// How many of the protected tokens' first characters, such as `<` and `[`, are tried as opening brackets.
const MAX_BRACKETS: usize = 16;

/// Which characters of the inputs are marked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coverage {
    /// Each character with which any protected token starts. That is safe however the template cuts and joins the text.
    AnyStart,
    /// Only the starts of whole tokens, and of tokens that the end of a string cuts short. This is for templates that
    /// measure or slice their input, and so would notice other marks.
    LikelyStart,
}

/// Puts marks into a template's inputs.
pub(super) struct Tainter<'a> {
    coverage: Coverage,
    /// The texts of the protected tokens, sorted.
    protected: &'a [Box<str>],
    /// Their first characters, sorted.
    first_chars: Vec<char>,
    max_token_bytes: usize,
    /// The markers of reasoning and calls that have a token, which the tokenizer does not call special.
    non_special_markers: Vec<&'static str>,
}

impl<'a> Tainter<'a> {
    /// `markers` are those that a system prompt may teach.
    pub fn new(tokenizer: &'a Tokenizer, markers: &[&'static str], coverage: Coverage) -> Self {
        let protected = tokenizer.protected_texts();
        let mut first_chars: Vec<char> = protected.iter().filter_map(|token| token.chars().next()).collect();
        first_chars.dedup();
        let is_non_special = |marker: &&str| tokenizer.id(marker).is_some_and(|id| !tokenizer.is_control(id));
        Self {
            coverage,
            protected,
            first_chars,
            max_token_bytes: protected.iter().map(|token| token.len()).max().unwrap_or(0),
            non_special_markers: markers.iter().copied().filter(is_non_special).collect(),
        }
    }

    /// Taints all of a template's inputs, with one exception. A system prompt may teach `<tool_call>` or `<think>`, and
    /// an earlier answer may hold them. The model knows those only as tokens, so there they stay trusted.
    pub fn taint_inputs(&self, inputs: &Json) -> Json {
        let mut tainted = self.taint_json(inputs, None);
        if let Some(Json::Array(messages)) = tainted.get_mut("messages") {
            for message in messages {
                self.trust_markers(message);
            }
        }
        tainted
    }

    fn trust_markers(&self, message: &mut Json) {
        if matches!(message["role"].as_str(), Some("system" | "assistant"))
            && let Some(Json::String(text)) = message.get_mut("content")
        {
            for marker in &self.non_special_markers {
                *text = text.replace(&format!("{MARK}{marker}"), marker);
            }
        }
    }

    /// `field_name` is the key under which `json` stands, if it is in an object.
    fn taint_json(&self, json: &Json, field_name: Option<&str>) -> Json {
        match json {
            // Templates make control tokens of these on purpose, as in `'<|' + role + '|>'`.
            Json::String(text) if matches!(field_name, Some("role" | "type")) => self.mark_starts(text, None).into(),
            Json::String(text) => self.taint_text(text).into(),
            Json::Array(items) => items.iter().map(|item| self.taint_json(item, None)).collect(),
            Json::Object(fields) => {
                fields.iter().map(|(key, value)| (self.taint_text(key), self.taint_json(value, Some(key)))).collect()
            }
            other => other.clone(),
        }
    }

    /// Marks the starts of tokens, and also the start of a text that brackets would turn into one.
    fn taint_text(&self, text: &str) -> String {
        let trimmed = text.trim_start();
        let needs_mark = self.coverage == Coverage::AnyStart && self.is_token_in_brackets(trimmed);
        self.mark_starts(text, needs_mark.then_some(text.len() - trimmed.len()))
    }

    /// Puts a mark before each character that may start a protected token, and before the one at `extra_offset`.
    fn mark_starts(&self, text: &str, extra_offset: Option<usize>) -> String {
        let mut marked = String::with_capacity(text.len());
        let trimmed_end = text.trim_end().len();
        for (offset, c) in text.char_indices() {
            let is_likely_start = || {
                // The template may trim the text, and join the rest of the token to it.
                let up_to_end = &text[offset..trimmed_end.max(offset)];
                self.starts_with_token(&text[offset..]) || self.tokens_with_prefix(up_to_end).next().is_some()
            };
            let may_start_token = self.first_chars.binary_search(&c).is_ok()
                && (self.coverage == Coverage::AnyStart || is_likely_start());
            if c == MARK || may_start_token || extra_offset == Some(offset) {
                marked.push(MARK);
            }
            marked.push(c);
        }
        marked
    }

    /// The protected tokens that start with `prefix`, in sorted order.
    fn tokens_with_prefix<'s>(&'s self, prefix: &'s str) -> impl Iterator<Item = &'s str> {
        let first = self.protected.partition_point(|token| **token < *prefix);
        self.protected[first..].iter().map(|token| &**token).take_while(move |token| token.starts_with(prefix))
    }

    fn starts_with_token(&self, text: &str) -> bool {
        for (offset, c) in text.char_indices() {
            let prefix = &text[..offset + c.len_utf8()];
            match self.tokens_with_prefix(prefix).next() {
                Some(token) if token == prefix => return true,
                Some(_) => {}
                None => return false,
            }
        }
        false
    }

    /// Whether `text` becomes a protected token when a template puts brackets around it, as some do around the name of
    /// a tool's parameter.
    fn is_token_in_brackets(&self, text: &str) -> bool {
        let head = &text[..text.floor_char_boundary(self.max_token_bytes)];
        self.first_chars.iter().take(MAX_BRACKETS).any(|bracket| {
            let opened = format!("{bracket}{head}");
            let lacks_only_bracket = |token: &str| token[opened.len()..].chars().count() == 1;
            self.starts_with_token(&opened) || self.tokens_with_prefix(&opened).any(lacks_only_bracket)
        })
    }
}

/// The byte offsets in a prompt of the characters that were marked, in ascending order.
#[derive(Default)]
pub(super) struct TaintedOffsets(Vec<usize>);

impl TaintedOffsets {
    /// Compares the two renderings of a prompt. `None` if they differ by more than the marks.
    pub fn find(tainted: &str, plain: &str) -> Option<Self> {
        let (unmarked, offsets) = remove_marks(tainted);
        (unmarked == plain).then_some(Self(offsets))
    }

    /// Whether the range holds a marked character.
    pub fn touches(&self, range: Range<usize>) -> bool {
        let first = self.0.partition_point(|&offset| offset < range.start);
        self.0.get(first).is_some_and(|&offset| offset < range.end)
    }

    /// Replaces ranges of `text`, which are in order and hold no marked character. Returns the new text and offsets.
    pub fn replace_untainted<'a>(
        mut self,
        text: &str,
        replacements: impl Iterator<Item = (Range<usize>, &'a String)>,
    ) -> (String, Self) {
        let mut replaced = String::with_capacity(text.len());
        let mut offsets = self.0.iter_mut().peekable();
        let mut copy = |kept: Range<usize>, replacement: &str| {
            while let Some(offset) = offsets.next_if(|offset| **offset < kept.end) {
                *offset = *offset - kept.start + replaced.len();
            }
            replaced += &text[kept];
            replaced += replacement;
        };
        let mut start = 0;
        for (range, replacement) in replacements {
            copy(start..range.start, replacement);
            start = range.end;
        }
        copy(start..text.len(), "");
        // The offsets that are left lie past the end, where a prompt that is to be continued has been cut.
        let cut_count = offsets.len();
        self.0.truncate(self.0.len() - cut_count);
        (replaced, self)
    }
}

/// `text` without its marks, and the byte offset in that of each marked character.
fn remove_marks(text: &str) -> (String, Vec<usize>) {
    let mut plain = String::with_capacity(text.len());
    let mut offsets = Vec::new();
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        // A doubled mark stands for the character itself.
        if c != MARK || chars.next_if_eq(&MARK).is_some() {
            plain.push(c);
        } else {
            offsets.push(plain.len());
        }
    }
    (plain, offsets)
}

/// Removes the marks from a string. Any other value stays as it is.
pub(super) fn unmarked(value: &Value) -> Value {
    match value.as_str() {
        Some(text) if text.contains(MARK) => remove_marks(text).0.into(),
        _ => value.clone(),
    }
}

/// The ranges of `text` that equal `needle` but for marks, left to right. Each includes the mark of its first
/// character. A needle that has marks itself must match exactly.
pub(super) fn find_ignoring_marks(text: &str, needle: &str) -> Vec<Range<usize>> {
    // For each mark, the offset in `bare` of the character that follows it.
    let mut marked_offsets = Vec::new();
    if !needle.contains(MARK) {
        for (marks_before, (offset, _)) in text.match_indices(MARK).enumerate() {
            marked_offsets.push(offset - marks_before * MARK.len_utf8());
        }
    }
    let bare = if marked_offsets.is_empty() { Cow::from(text) } else { text.replace(MARK, "").into() };
    let offset_in_text = |bare_offset: usize| {
        let marks_before = marked_offsets.partition_point(|&marked| marked < bare_offset);
        bare_offset + marks_before * MARK.len_utf8()
    };
    bare.match_indices(needle).map(|(start, _)| offset_in_text(start)..offset_in_text(start + needle.len())).collect()
}
