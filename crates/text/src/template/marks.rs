//! Following users' text through a template.
//!
//! The template is rendered a second time, with a mark before each character of its inputs at which a control token
//! could start. If that gives the same text but for the marks, then a control token that holds a marked character is
//! the user's. A mark stands before a token and not inside it, so `'</think>' in content` holds as before; the string
//! methods look past marks. Here a control token is also any other marker of the template.

use std::{borrow::Cow, ops::Range};

use minijinja::Value;
use serde_json::Value as Json;

use crate::{Tokenizer, syntax::MARKERS};

/// A noncharacter. One that the input itself holds is doubled.
pub(super) const MARK: char = '\u{fdd0}';
/// How many kinds of brackets, like `<` with `>`, the control tokens are tried with.
const MAX_BRACKETS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    /// Each character that starts any control token, which holds however the template cuts and joins the text.
    AnyStart,
    /// Only whole tokens, and parts at the end of a string: for templates that measure or slice their input.
    LikelyStart,
}

pub(super) struct Marker<'a> {
    /// Sorted.
    controls: &'a [Box<str>],
    reach: Reach,
    /// The first characters of the control tokens.
    starts: Vec<char>,
    longest: usize,
    /// The markers of reasoning and calls that the tokenizer does not call special.
    teachable: Vec<&'static str>,
}

impl<'a> Marker<'a> {
    pub fn new(tokenizer: &'a Tokenizer, reach: Reach) -> Self {
        let controls = tokenizer.added().guarded();
        let mut starts: Vec<char> = controls.iter().filter_map(|control| control.chars().next()).collect();
        starts.dedup();
        let longest = controls.iter().map(|control| control.len()).max().unwrap_or(0);
        let is_plain = |marker: &&str| tokenizer.id(marker).is_some_and(|id| !tokenizer.is_control(id));
        Self { controls, reach, starts, longest, teachable: MARKERS.into_iter().filter(is_plain).collect() }
    }

    /// Marks all of a template's inputs, with one exception. A system prompt may teach `<tool_call>` or `<think>`, and
    /// an earlier answer may hold them, and the model knows both only as tokens.
    pub fn mark_inputs(&self, inputs: &Json) -> Json {
        let mut marked = self.mark_json(inputs, None);
        for message in marked.get_mut("messages").and_then(Json::as_array_mut).into_iter().flatten() {
            if matches!(message["role"].as_str(), Some("system" | "assistant"))
                && let Some(Json::String(text)) = message.get_mut("content")
            {
                for marker in &self.teachable {
                    *text = text.replace(&format!("{MARK}{marker}"), marker);
                }
            }
        }
        marked
    }

    /// `key` is the name of the field that holds `json`.
    fn mark_json(&self, json: &Json, key: Option<&str>) -> Json {
        match json {
            // Templates do make control tokens of these, as in `'<|' + role + '|>'`.
            Json::String(text) => self.mark(text, !matches!(key, Some("role" | "type"))).into(),
            Json::Array(items) => items.iter().map(|item| self.mark_json(item, None)).collect(),
            Json::Object(fields) => {
                fields.iter().map(|(key, value)| (self.mark(key, true), self.mark_json(value, Some(key)))).collect()
            }
            other => other.clone(),
        }
    }

    fn mark(&self, text: &str, guard_inside: bool) -> String {
        let mut marked = String::with_capacity(text.len());
        let first = text.len() - text.trim_start().len();
        let last = text.trim_end().len();
        for (at, c) in text.char_indices() {
            let starts = || {
                self.starts.binary_search(&c).is_ok()
                    && (self.reach == Reach::AnyStart
                        || self.starts_with_control(&text[at..])
                        || self.after(&text[at..last.max(at)]).next().is_some())
            };
            let continues =
                || at == first && guard_inside && self.reach == Reach::AnyStart && self.is_inside(&text[at..]);
            if c == MARK || starts() || continues() {
                marked.push(MARK);
            }
            marked.push(c);
        }
        marked
    }

    /// The control tokens that start with `prefix`.
    fn after<'s>(&'s self, prefix: &'s str) -> impl Iterator<Item = &'s str> {
        let from = self.controls.partition_point(|control| **control < *prefix);
        self.controls[from..].iter().map(|control| &**control).take_while(move |control| control.starts_with(prefix))
    }

    fn starts_with_control(&self, text: &str) -> bool {
        let prefixes = text.char_indices().map(|(at, c)| &text[..at + c.len_utf8()]);
        let mut shortest = prefixes.map_while(|prefix| Some((prefix, self.after(prefix).next()?)));
        shortest.any(|(prefix, control)| prefix == control)
    }

    /// Whether `text` becomes a control token when a template puts brackets around it, as around a tool's parameter.
    fn is_inside(&self, text: &str) -> bool {
        let head = &text[..text.floor_char_boundary(self.longest)];
        self.starts.iter().take(MAX_BRACKETS).any(|start| {
            let opened = format!("{start}{head}");
            self.starts_with_control(&opened)
                || self.after(&opened).any(|control| control[opened.len()..].chars().count() == 1)
        })
    }
}

/// `text` without its marks, and the byte offset in the result of each marked character.
fn separate(text: &str) -> (String, Vec<usize>) {
    let (mut plain, mut marks) = (String::with_capacity(text.len()), Vec::new());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        if c != MARK || chars.next_if_eq(&MARK).is_some() {
            plain.push(c);
        } else {
            marks.push(plain.len());
        }
    }
    (plain, marks)
}

/// A string without its marks; any other value as it is.
pub(super) fn unmark_value(value: &Value) -> Value {
    value.as_str().filter(|text| text.contains(MARK)).map_or_else(|| value.clone(), |text| separate(text).0.into())
}

/// Where the marks of `marked` lie in `plain`, in order, if they are all that tells the two apart.
pub(super) fn positions(marked: &str, plain: &str) -> Option<Vec<usize>> {
    let (unmarked, marks) = separate(marked);
    (unmarked == plain).then_some(marks)
}

/// The ranges of `text` that hold `sought` but for marks, left to right, each with the mark of its first character.
pub(super) fn find_all<'a>(text: &'a str, sought: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
    let marks: Vec<usize> =
        if sought.contains(MARK) { Vec::new() } else { text.match_indices(MARK).map(|(at, _)| at).collect() };
    let bare = if marks.is_empty() { Cow::from(text) } else { text.replace(MARK, "").into() };
    let found: Vec<usize> = bare.match_indices(sought).map(|(at, _)| at).collect();
    // The offset in `bare` of the character after each mark.
    let marks: Vec<usize> = marks.iter().enumerate().map(|(before, at)| at - before * MARK.len_utf8()).collect();
    let offset = move |at: usize| at + marks.partition_point(|&mark| mark < at) * MARK.len_utf8();
    found.into_iter().map(move |at| offset(at)..offset(at + sought.len()))
}
