//! Puts back the characters that CommonMark takes for markup, where a model meant them as they stand: in `2**3 + 4**2`,
//! `__init__`, `5~10 or 20~30` and `C:\Users\me\.ssh`.

use super::ends_in_escape;
use pulldown_cmark::{Event, Tag, TagEnd};
use std::ops::Range;

/// How far to each side of a backslash its word is read.
const MAX_WORD_BYTES: usize = 128;

/// `source` is the text that the events were parsed from.
pub fn restore<'a>(events: impl Iterator<Item = (Event<'a>, Range<usize>)>, source: &str) -> Vec<Event<'a>> {
    let mut restored = Vec::new();
    let mut is_in_code = false;
    for (event, range) in events {
        // The start and the end of an emphasis have the same range, so both get the same verdict.
        let span = Span { before: &source[..range.start], text: &source[range.clone()], after: &source[range.end..] };
        let marker = match &event {
            Event::Start(Tag::Emphasis) | Event::End(TagEnd::Emphasis) if span.is_arithmetic("*") => "*",
            Event::Start(Tag::Strong) | Event::End(TagEnd::Strong) if span.is_power() => "**",
            Event::Start(Tag::Strong) | Event::End(TagEnd::Strong) if span.is_python_name() => "__",
            Event::Start(Tag::Strikethrough) | Event::End(TagEnd::Strikethrough) if !span.text.starts_with("~~") => "~",
            _ => "",
        };
        if !marker.is_empty() {
            restored.push(Event::Text(marker.into()));
            continue;
        }

        let backslash = match &event {
            Event::Text(_) if !is_in_code && span.is_escaped() => Some(range.start - 1),
            Event::HardBreak if span.text.starts_with('\\') => Some(range.start),
            _ => None,
        };
        if backslash.is_some_and(|offset| keeps_backslashes(word_around(source, offset))) {
            restored.push(Event::Text("\\".into()));
        }
        if let Event::Start(Tag::CodeBlock(_)) | Event::End(TagEnd::CodeBlock) = event {
            is_in_code = matches!(event, Event::Start(_));
        }
        restored.push(event);
    }
    restored
}

/// The source of an event, with all that stands around it.
struct Span<'a> {
    before: &'a str,
    text: &'a str,
    after: &'a str,
}

impl Span<'_> {
    /// What stands between the two markers, if the span has them.
    fn inside(&self, marker: &str) -> Option<&str> {
        self.text.strip_prefix(marker)?.strip_suffix(marker)
    }

    /// Whether the markers touch operands on the outside, or the last one stands between an operand and a number.
    fn is_arithmetic(&self, marker: &str) -> bool {
        let Some(inside) = self.inside(marker).filter(|inside| !inside.starts_with("**")) else { return false };
        let is_between_operands = self.before.ends_with(ends_operand) && self.after.starts_with(begins_operand);
        is_between_operands
            || (inside.ends_with(ends_operand) && self.after.starts_with(|next: char| next.is_numeric()))
    }

    /// Double stars also mark letters within a word, as in `**H**yper**T**ext`.
    fn is_power(&self) -> bool {
        let has_only_letters = self.inside("**").is_some_and(|inside| inside.chars().all(char::is_alphabetic));
        self.is_arithmetic("**") && !(has_only_letters && self.after.starts_with(char::is_alphabetic))
    }

    fn is_python_name(&self) -> bool {
        self.inside("__").is_some_and(|name| name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_'))
    }

    /// The parser leaves an escape's backslash out, and begins a new text after it.
    fn is_escaped(&self) -> bool {
        self.text.starts_with(|first: char| first.is_ascii_punctuation()) && ends_in_escape(self.before)
    }
}

fn ends_operand(character: char) -> bool {
    character.is_ascii_alphanumeric() || ")]πθλ²³".contains(character)
}

fn begins_operand(character: char) -> bool {
    character.is_ascii_alphanumeric() || "(πθλ".contains(character)
}

fn word_around(text: &str, offset: usize) -> &str {
    let from = text.ceil_char_boundary(offset.saturating_sub(MAX_WORD_BYTES));
    let to = text.floor_char_boundary(offset + MAX_WORD_BYTES);
    let start = from + text[from..offset].trim_end_matches(|character: char| !character.is_whitespace()).len();
    let end = text[offset..to].find(char::is_whitespace).map_or(to, |length| offset + length);
    &text[start..end]
}

/// Whether a word is a Windows path or a regular expression, in which no backslash is Markdown's.
fn keeps_backslashes(word: &str) -> bool {
    // A doubled backslash tells nothing, since careful Markdown has them in paths too.
    let word = word.replace(r"\\", "/");
    let begins_name = |after: &str| {
        after.starts_with(char::is_alphanumeric)
            || after.strip_prefix('.').is_some_and(|name| name.starts_with(char::is_alphabetic))
    };
    let has_drive = matches!(word.as_bytes(), [b'A'..=b'Z', b':', b'\\', ..]);
    has_drive || word.split('\\').skip(1).any(begins_name)
}
