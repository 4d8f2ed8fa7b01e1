//! Reading tool calls, from just after their opening marker.
//!
//! The reader goes by what it sees, whatever the model's own syntax is. It cannot count on the grammar: calls in
//! reasoning, and those that lack their marker, are written with no mask.

mod json;
mod value;
mod xml;

use std::{mem, sync::Arc};

use super::{Piece, add};
use crate::{Tools, syntax::ARGS};
use json::{Arguments, JsonCall};
use xml::XmlCall;

/// The most bytes of a tag, a key or a name that are read before the text is taken for something else.
const MAX_HEAD_BYTES: usize = 512;

/// What a character has done to a call.
enum Progress {
    More,
    /// The call has ended, and this text came after it.
    Done(String),
    /// The text is no call after all.
    Invalid,
}

enum State {
    /// Before a call, or between two in a list.
    Between,
    Json(JsonCall),
    Xml(XmlCall),
    /// The head of `<function=f>` or of Mistral's `f[ARGS]`, which ends with the tool's name.
    Head(String),
    /// Arguments that follow such a head as JSON.
    Arguments(Arguments),
}

pub(super) struct CallReader {
    tools: Arc<Tools>,
    /// Whether the grammar holds these calls to their schemas, where their tools ask for that.
    is_guided: bool,
    state: State,
    /// The text since the last call, for as long as it has given no piece.
    unread: String,
    /// The calls that have begun.
    pub calls: usize,
}

impl CallReader {
    pub fn new(tools: Arc<Tools>, is_guided: bool) -> Self {
        Self { tools, is_guided, state: State::Between, unread: String::new(), calls: 0 }
    }

    /// Once the calls have ended, gives back the text that was no part of them.
    pub fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Option<String> {
        self.unread.push(c);
        let mut new = Vec::new();
        let progress = self.step(c, &mut new);
        if !new.is_empty() {
            self.unread.clear();
        }
        self.calls += new.iter().filter(|piece| matches!(piece, Piece::Call(_))).count();
        new.into_iter().for_each(|piece| add(pieces, piece));
        match progress {
            Progress::More => None,
            // Only a JSON call can have another in the same list.
            Progress::Done(rest) if rest.is_empty() && matches!(self.state, State::Json(_)) => {
                self.state = State::Between;
                self.unread.clear();
                None
            }
            Progress::Done(rest) => Some(rest),
            Progress::Invalid => Some(mem::take(&mut self.unread)),
        }
    }

    /// The pieces that complete the last call if the answer ends here. `None` if it cannot end here.
    pub fn last_pieces(&self) -> Option<Vec<Piece>> {
        match &self.state {
            State::Between => (self.calls > 0).then(Vec::new),
            State::Json(call) => call.has_arguments().then(Vec::new),
            State::Xml(call) => call.last_pieces(),
            State::Head(_) | State::Arguments(_) => None,
        }
    }

    fn step(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        match &mut self.state {
            State::Between => match c {
                '{' => self.state = State::Json(JsonCall::new(self.tools.clone(), self.is_guided)),
                ',' | ';' if self.calls > 0 => {}
                '[' if self.calls == 0 => {}
                _ if c.is_whitespace() && self.unread.len() < MAX_HEAD_BYTES => {}
                _ if self.calls == 0 && (c == '<' || c.is_ascii_graphic() && c != ']') => {
                    self.state = State::Head(c.into())
                }
                _ => return Progress::Invalid,
            },
            State::Json(call) => return call.push(c, pieces),
            State::Xml(call) if c == '{' && call.is_untouched() => {
                self.state = State::Arguments(Arguments::default());
                return self.step(c, pieces);
            }
            State::Xml(call) => return call.push(c, pieces),
            State::Head(head) => {
                let head = mem::take(head);
                return self.head(head, c, pieces);
            }
            State::Arguments(arguments) => {
                let mut text = String::new();
                let is_whole = arguments.push(c, &mut text);
                pieces.push(Piece::Arguments(text));
                if is_whole {
                    return Progress::Done(String::new());
                }
            }
        }
        Progress::More
    }

    fn head(&mut self, mut head: String, c: char, pieces: &mut Vec<Piece>) -> Progress {
        let is_tag = head.starts_with('<');
        let name = match c {
            '>' | '\n' if is_tag => head.strip_prefix("<function").map(xml::attribute),
            '{' if !is_tag => head.split('[').next().map(str::trim),
            _ => {
                head.push(c);
                let is_plausible = match is_tag {
                    true => head.starts_with("<function") || "<function".starts_with(&head),
                    false => is_mistral_head(&head, &self.tools),
                };
                let is_plausible = is_plausible && head.len() < MAX_HEAD_BYTES;
                self.state = State::Head(head);
                return if is_plausible { Progress::More } else { Progress::Invalid };
            }
        };
        let Some(tool) = name.and_then(|name| self.tools.find(name)) else { return Progress::Invalid };
        pieces.push(Piece::Call(tool.name.clone()));
        if is_tag {
            self.state = State::Xml(XmlCall::new(tool.clone(), self.is_guided && self.tools.enforces(tool)));
            return Progress::More;
        }
        self.state = State::Arguments(Arguments::default());
        self.step(c, pieces)
    }
}

/// Whether `head` can begin `name[CALL_ID]id[ARGS]`.
fn is_mistral_head(head: &str, tools: &Tools) -> bool {
    let (name, markers) = head.split_once('[').unwrap_or((head, ""));
    let after_markers = markers.split_once(&ARGS[1..]).map_or("", |(_, after)| after);
    after_markers.trim().is_empty() && tools.callable().any(|tool| tool.name.starts_with(name.trim_end()))
}
