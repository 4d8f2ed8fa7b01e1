//! Parsing arguments that are [literals](Literals), such as Python's, into a JSON object.

use std::mem;

use regex_syntax::escape;
use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::{FormatParser, Piece, Progress, escape_json, json_word, python_string::PythonString};
use crate::{
    answer::search::Search,
    syntax::{Literals, Quote},
};

enum LiteralState {
    /// Outside any key or value.
    Punctuation,
    /// The text so far of a key without quotes, a number, a word such as `true`, or a marker that opens a string.
    Word(String),
    /// Within a string. The search is for the marker that ends it.
    MarkedString(Search),
    PythonString(PythonString),
}

/// Parses the arguments of one call, from their opening bracket. Strings are passed on as they come.
pub(super) struct LiteralArguments {
    quotes: &'static [Quote],
    state: LiteralState,
    /// The bracket that closes each array or object that is open, the outermost first.
    closing_brackets: Vec<char>,
    /// Whether a key comes next, or is being read.
    is_at_key: bool,
}

impl LiteralArguments {
    pub fn new(literals: &'static Literals) -> Self {
        Self {
            quotes: literals.quotes,
            state: LiteralState::Punctuation,
            closing_brackets: Vec::new(),
            is_at_key: false,
        }
    }

    /// Appends to `json` what the character has decided.
    fn step(&mut self, c: char, json: &mut String) -> Progress {
        match &mut self.state {
            LiteralState::Punctuation => return self.step_punctuation(c, json),
            LiteralState::Word(word) => {
                let word = mem::take(word);
                return self.step_word(word, c, json);
            }
            LiteralState::MarkedString(end) => {
                let found = end.push(c);
                json.push_str(&escape_json(&found.released));
                if found.matched.is_some() {
                    self.end_string(json);
                }
            }
            LiteralState::PythonString(string) => {
                let mut text = String::new();
                let is_past_end = string.push(c, &mut text);
                json.push_str(&escape_json(&text));
                if is_past_end {
                    self.end_string(json);
                    return self.step_punctuation(c, json);
                }
            }
        }
        Progress::Incomplete
    }

    fn step_punctuation(&mut self, c: char, json: &mut String) -> Progress {
        match c {
            '(' if self.closing_brackets.is_empty() => self.open(')', json),
            '{' => self.open('}', json),
            '[' => self.open(']', json),
            ')' | '}' | ']' => {
                if self.closing_brackets.pop() != Some(c) {
                    return Progress::Invalid;
                }
                json.push(if c == ']' { ']' } else { '}' });
                self.is_at_key = false;
                if self.closing_brackets.is_empty() {
                    return Progress::ENDED;
                }
            }
            ',' => {
                json.push_str(", ");
                self.is_at_key = self.closing_brackets.last() != Some(&']');
            }
            ':' | '=' if self.is_at_key => {
                json.push_str(": ");
                self.is_at_key = false;
            }
            _ if c.is_whitespace() => {}
            _ if self.quotes.contains(&Quote::Python(c)) => {
                json.push('"');
                let string = if self.is_at_key { PythonString::key(c) } else { PythonString::value(c) };
                self.state = LiteralState::PythonString(string);
            }
            _ => self.state = LiteralState::Word(c.into()),
        }
        Progress::Incomplete
    }

    fn open(&mut self, closing_bracket: char, json: &mut String) {
        self.closing_brackets.push(closing_bracket);
        self.is_at_key = closing_bracket != ']';
        json.push(if self.is_at_key { '{' } else { '[' });
    }

    fn step_word(&mut self, mut word: String, c: char, json: &mut String) -> Progress {
        // A key may hold spaces, so only its colon ends it.
        let has_ended = match c {
            ':' | '=' => self.is_at_key,
            _ => Quote::VALUE_FOLLOWERS.contains(&c) || (c.is_whitespace() && !self.is_at_key),
        };
        if !has_ended {
            word.push(c);
            self.state = if self.quotes.iter().any(|quote| matches!(quote, Quote::Marker(marker) if *marker == word)) {
                json.push('"');
                LiteralState::MarkedString(Search::new(&escape(&word)))
            } else {
                LiteralState::Word(word)
            };
            return Progress::Incomplete;
        }
        if self.is_at_key {
            json.push_str(&Json::from(word.trim_end()).to_string());
        } else if serde_json::from_str::<IgnoredAny>(json_word(&word)).is_ok() {
            json.push_str(json_word(&word));
        } else {
            return Progress::Invalid;
        }
        self.state = LiteralState::Punctuation;
        self.step_punctuation(c, json)
    }

    fn end_string(&mut self, json: &mut String) {
        json.push('"');
        self.state = LiteralState::Punctuation;
    }
}

impl FormatParser for LiteralArguments {
    fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        let mut json = String::new();
        let progress = self.step(c, &mut json);
        pieces.push(Piece::Arguments(json));
        progress
    }
}
