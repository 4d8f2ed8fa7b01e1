//! Decoding one of Python's strings, a character at a time.

use std::mem;

use crate::syntax::Quote;

/// Each character that follows the backslash of a short escape, and the character that the escape stands for.
const SHORT_ESCAPES: [(char, char); 8] =
    [('\\', '\\'), ('\'', '\''), ('"', '"'), ('b', '\x08'), ('f', '\x0c'), ('n', '\n'), ('r', '\r'), ('t', '\t')];
/// Each letter that begins an escape of a code point, and the number of its hexadecimal digits.
const CODE_ESCAPES: [(char, usize); 3] = [('x', 2), ('u', 4), ('U', 8)];

/// Decodes a string from just after its opening quote. An escape that is not known stays as it is written.
pub(super) struct PythonString {
    quote: char,
    /// Whether a quote that is not escaped may be a part of the string.
    may_hold_quotes: bool,
    /// An escape that is not whole yet, or a quote and the spaces after it.
    undecided: String,
    /// The first half of a surrogate pair, which the next escape may complete.
    high_surrogate: Option<u16>,
}

impl PythonString {
    pub fn key(quote: char) -> Self {
        Self { quote, may_hold_quotes: false, undecided: String::new(), high_surrogate: None }
    }

    pub fn value(quote: char) -> Self {
        Self { may_hold_quotes: true, ..Self::key(quote) }
    }

    /// Appends to `text` what the character has decided. Returns whether the string has ended before it.
    pub fn push(&mut self, c: char, text: &mut String) -> bool {
        if self.undecided.starts_with(self.quote) {
            return self.step_after_quote(c, text);
        }
        if !self.undecided.is_empty() {
            self.step_escape(c, text);
        } else if c == self.quote || c == '\\' {
            self.undecided.push(c);
        } else {
            self.emit(&c.to_string(), text);
        }
        false
    }

    fn step_after_quote(&mut self, c: char, text: &mut String) -> bool {
        if c == ' ' && self.undecided.len() <= Quote::MAX_SPACES_AFTER {
            self.undecided.push(c);
            return false;
        }
        if !self.may_hold_quotes || c.is_whitespace() || Quote::VALUE_FOLLOWERS.contains(&c) {
            self.emit("", text);
            return true;
        }
        self.emit_undecided(text);
        self.push(c, text)
    }

    fn step_escape(&mut self, c: char, text: &mut String) {
        let letter = self.undecided.chars().nth(1);
        if letter.is_some() && !c.is_ascii_hexdigit() {
            self.emit_undecided(text);
            self.push(c, text);
            return;
        }
        self.undecided.push(c);
        let letter = letter.unwrap_or(c);
        if let Some((_, decoded)) = SHORT_ESCAPES.iter().find(|(short, _)| *short == letter) {
            self.undecided.clear();
            return self.emit(&decoded.to_string(), text);
        }
        let Some((_, digit_count)) = CODE_ESCAPES.iter().find(|(start, _)| *start == letter) else {
            return self.emit_undecided(text);
        };
        let digits = &self.undecided[2..];
        if digits.len() == *digit_count
            && let Ok(code) = u32::from_str_radix(digits, 16)
        {
            self.undecided.clear();
            self.emit_code(code, text);
        }
    }

    /// Models that have learnt from JSON write a character past U+FFFF as a surrogate pair.
    fn emit_code(&mut self, code: u32, text: &mut String) {
        match (self.high_surrogate, code) {
            (Some(high), 0xDC00..=0xDFFF) => {
                self.high_surrogate = None;
                text.push_str(&String::from_utf16_lossy(&[high, code as u16]));
            }
            (_, 0xD800..=0xDBFF) => {
                self.emit("", text);
                self.high_surrogate = Some(code as u16);
            }
            _ => self.emit(&char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER).to_string(), text),
        }
    }

    fn emit_undecided(&mut self, text: &mut String) {
        let undecided = mem::take(&mut self.undecided);
        self.emit(&undecided, text);
    }

    /// Half of a surrogate pair that `decoded` follows becomes U+FFFD.
    fn emit(&mut self, decoded: &str, text: &mut String) {
        if self.high_surrogate.take().is_some() {
            text.push(char::REPLACEMENT_CHARACTER);
        }
        text.push_str(decoded);
    }
}
