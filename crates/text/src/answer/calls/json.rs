//! Parsing calls that are each a JSON object with a name and arguments, in either order.

use std::mem;

use super::{CallContext, CallOrigin, FormatParser, MAX_HEAD_BYTES, Piece, Progress, escape_json};

/// A JSON object that is passed on as it comes. Only its end is looked for.
#[derive(Default)]
pub(super) struct JsonArguments {
    /// How many braces are open.
    depth: usize,
    in_string: bool,
    follows_backslash: bool,
}

impl JsonArguments {
    /// Appends the character to `text`, and returns whether it ends the object. The first must be `{`.
    fn append(&mut self, c: char, text: &mut String) -> bool {
        if self.in_string && c < ' ' {
            // Models write line breaks and tabs into strings as they are, which JSON does not allow.
            text.push_str(&escape_json(&c.to_string()));
        } else {
            text.push(c);
        }
        match c {
            _ if self.follows_backslash => self.follows_backslash = false,
            '\\' => self.follows_backslash = true,
            '"' => self.in_string = !self.in_string,
            '{' if !self.in_string => self.depth += 1,
            '}' if !self.in_string => self.depth -= 1,
            _ => {}
        }
        self.depth == 0
    }
}

impl FormatParser for JsonArguments {
    fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        let mut text = String::new();
        let has_ended = self.append(c, &mut text);
        pieces.push(Piece::Arguments(text));
        if has_ended { Progress::ENDED } else { Progress::Incomplete }
    }
}

/// Parses one call, or several in a row or in a list.
pub(super) struct JsonCalls {
    context: CallContext,
    /// It is `None` before a call, and between two.
    call: Option<JsonCall>,
    has_calls: bool,
    /// How many characters of white space have come since the last call.
    space_count: usize,
}

impl JsonCalls {
    pub fn new(context: CallContext) -> Self {
        Self { context, call: None, has_calls: false, space_count: 0 }
    }

    fn step_between_calls(&mut self, c: char) -> Progress {
        match c {
            '{' => self.call = Some(JsonCall::new(self.context.clone())),
            '[' if !self.has_calls => {}
            ',' | ';' if self.has_calls => {}
            _ if c.is_whitespace() && self.space_count < MAX_HEAD_BYTES => self.space_count += 1,
            _ => return Progress::Invalid,
        }
        Progress::Incomplete
    }
}

impl FormatParser for JsonCalls {
    fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        let Some(call) = &mut self.call else { return self.step_between_calls(c) };
        match call.push(c, pieces) {
            Progress::Complete { leftover } if leftover.is_empty() => {
                self.call = None;
                self.has_calls = true;
                self.space_count = 0;
                Progress::BetweenCalls
            }
            other => other,
        }
    }

    fn closing_pieces(&self) -> Option<Vec<Piece>> {
        self.call.as_ref().map_or(self.has_calls, JsonCall::is_fully_sent).then(Vec::new)
    }
}

/// The keys that a call's object may have.
#[derive(Clone, Copy, PartialEq)]
enum Key {
    Name,
    Arguments,
    /// One whose value is a string that does not matter.
    Ignored,
}

impl Key {
    fn parse(text: &str) -> Option<Self> {
        match text {
            "name" => Some(Self::Name),
            "arguments" | "parameters" => Some(Self::Arguments),
            "type" | "id" => Some(Self::Ignored),
            _ => None,
        }
    }
}

enum JsonCallState {
    /// Outside any key or value.
    Punctuation,
    /// Within a key or a string value, whose text so far this is.
    String(String),
    Arguments(JsonArguments),
}

/// Parses one call, from just after its `{`.
struct JsonCall {
    context: CallContext,
    state: JsonCallState,
    /// The key whose value comes next.
    key: Option<Key>,
    name: Option<String>,
    has_sent_name: bool,
    /// Arguments wait here until the name is known, since that must be sent first.
    unsent_arguments: String,
    have_arguments_ended: bool,
}

impl JsonCall {
    fn new(context: CallContext) -> Self {
        Self {
            context,
            state: JsonCallState::Punctuation,
            key: None,
            name: None,
            has_sent_name: false,
            unsent_arguments: String::new(),
            have_arguments_ended: false,
        }
    }

    /// Whether its name and all of its arguments have been passed on.
    fn is_fully_sent(&self) -> bool {
        self.has_sent_name && self.have_arguments_ended
    }

    fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        let progress = self.step(c);
        if !matches!(progress, Progress::Invalid) {
            self.send(pieces);
        }
        progress
    }

    fn step(&mut self, c: char) -> Progress {
        match &mut self.state {
            JsonCallState::Punctuation => return self.step_punctuation(c),
            JsonCallState::String(text) if c != '"' && text.len() < MAX_HEAD_BYTES => text.push(c),
            JsonCallState::String(text) => {
                let text = mem::take(text);
                return self.end_string(text);
            }
            JsonCallState::Arguments(arguments) => {
                if arguments.append(c, &mut self.unsent_arguments) {
                    self.have_arguments_ended = true;
                    self.state = JsonCallState::Punctuation;
                }
            }
        }
        Progress::Incomplete
    }

    fn step_punctuation(&mut self, c: char) -> Progress {
        // Without a marker before it, an object that has only a name is no call.
        let may_end =
            self.name.is_some() && (self.have_arguments_ended || self.context.origin == CallOrigin::Announced);
        match c {
            '"' => self.state = JsonCallState::String(String::new()),
            '{' if self.key == Some(Key::Arguments) && !self.have_arguments_ended => {
                self.key = None;
                self.state = JsonCallState::Arguments(JsonArguments::default());
                return self.step(c);
            }
            ',' | ':' => {}
            _ if c.is_whitespace() => {}
            // A closing tag may stand in place of the last brace.
            '}' | '<' if may_end => {
                if !self.have_arguments_ended {
                    self.unsent_arguments = "{}".into();
                }
                return Progress::Complete { leftover: if c == '<' { c.into() } else { String::new() } };
            }
            _ => return Progress::Invalid,
        }
        Progress::Incomplete
    }

    /// Takes a whole string, as a key or as the value of the key before it.
    fn end_string(&mut self, text: String) -> Progress {
        self.state = JsonCallState::Punctuation;
        match self.key.take() {
            None => match Key::parse(&text) {
                Some(key) => self.key = Some(key),
                None => return Progress::Invalid,
            },
            Some(Key::Name) if self.name.is_none() && self.context.find_tool(&text).is_some() => self.name = Some(text),
            Some(Key::Ignored) => {}
            Some(Key::Name | Key::Arguments) => return Progress::Invalid,
        }
        Progress::Incomplete
    }

    /// Sends nothing until there are both a name and some arguments.
    fn send(&mut self, pieces: &mut Vec<Piece>) {
        let Some(name) = &self.name else { return };
        if self.unsent_arguments.is_empty() {
            return;
        }
        if !self.has_sent_name {
            pieces.push(Piece::Call(name.clone()));
            self.has_sent_name = true;
        }
        pieces.push(Piece::Arguments(mem::take(&mut self.unsent_arguments)));
    }
}
