//! A call that is a JSON object with a name and arguments, in either order.

use std::{mem, sync::Arc};

use serde_json::Value as Json;

use super::{MAX_HEAD_BYTES, Piece, Progress};
use crate::Tools;

/// A JSON object, passed on as it comes.
#[derive(Default)]
pub(super) struct Arguments {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Arguments {
    /// Says whether the object has ended.
    pub fn push(&mut self, c: char, text: &mut String) -> bool {
        match c {
            // Models write line breaks and tabs into strings as they are, which JSON does not allow.
            '\0'..' ' if self.in_string => text.push_str(Json::from(c.to_string()).to_string().trim_matches('"')),
            _ => text.push(c),
        }
        match c {
            _ if self.is_escaped => self.is_escaped = false,
            '\\' => self.is_escaped = true,
            '"' => self.in_string = !self.in_string,
            '{' if !self.in_string => self.depth += 1,
            '}' if !self.in_string => self.depth -= 1,
            _ => {}
        }
        self.depth == 0
    }
}

enum State {
    Between,
    /// A key, or the value of one.
    String(String),
    Arguments(Arguments),
}

/// It begins after its `{`.
pub(super) struct JsonCall {
    tools: Arc<Tools>,
    /// Whether a marker announced it. Without one, an object that has only a name is no call.
    is_announced: bool,
    state: State,
    /// The key whose value comes next.
    key: Option<String>,
    name: Option<String>,
    /// The arguments that have not been passed on, for want of the name.
    waiting: String,
    arguments_ended: bool,
    is_sent: bool,
}

impl JsonCall {
    pub fn new(tools: Arc<Tools>, is_announced: bool) -> Self {
        Self {
            tools,
            is_announced,
            state: State::Between,
            key: None,
            name: None,
            waiting: String::new(),
            arguments_ended: false,
            is_sent: false,
        }
    }

    /// Whether its name and all of its arguments have been passed on.
    pub fn has_arguments(&self) -> bool {
        self.is_sent && self.arguments_ended
    }

    pub fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        match &mut self.state {
            State::Arguments(arguments) => {
                if arguments.push(c, &mut self.waiting) {
                    self.arguments_ended = true;
                    self.state = State::Between;
                }
            }
            State::String(text) if c != '"' && text.len() < MAX_HEAD_BYTES => text.push(c),
            State::String(text) => {
                let text = mem::take(text);
                self.state = State::Between;
                match self.key.take().as_deref() {
                    None if ["name", "arguments", "parameters", "type", "id"].contains(&&*text) => {
                        self.key = Some(text)
                    }
                    Some("name") if self.name.is_none() && self.tools.find(&text).is_some() => self.name = Some(text),
                    Some("type" | "id") => {}
                    _ => return Progress::Invalid,
                }
            }
            State::Between => match c {
                '"' => self.state = State::String(String::new()),
                '{' if !self.arguments_ended && matches!(self.key.as_deref(), Some("arguments" | "parameters")) => {
                    self.key = None;
                    self.state = State::Arguments(Arguments::default());
                    return self.push(c, pieces);
                }
                ',' | ':' => {}
                _ if c.is_whitespace() => {}
                // A closing tag may stand in place of the last brace.
                '}' | '<' if self.name.is_some() && (self.arguments_ended || self.is_announced) => {
                    if !self.arguments_ended {
                        self.waiting = "{}".into();
                    }
                    self.send(pieces);
                    return Progress::Done(if c == '<' { c.into() } else { String::new() });
                }
                _ => return Progress::Invalid,
            },
        }
        self.send(pieces);
        Progress::More
    }

    fn send(&mut self, pieces: &mut Vec<Piece>) {
        let Some(name) = self.name.as_ref().filter(|_| !self.waiting.is_empty()) else { return };
        if !mem::replace(&mut self.is_sent, true) {
            pieces.push(Piece::Call(name.clone()));
        }
        pieces.push(Piece::Arguments(mem::take(&mut self.waiting)));
    }
}
