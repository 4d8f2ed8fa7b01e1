//! The tool-call parser, which starts just after an opening marker.
//!
//! It takes every syntax, whichever is the model's own. It cannot count on the grammar, because calls in reasoning and
//! calls that lack their marker are written with no token mask.

mod json;
mod parameter_type;
mod xml;
mod xml_value;

use std::{mem, sync::Arc};

use super::piece::{Piece, push_pieces};
use crate::{Tools, syntax::ARGS};
use json::{JsonArguments, JsonCall};
use xml::XmlCall;

/// The most bytes of a tag, a key or a name that are read before the text is taken for something else.
const MAX_HEAD_BYTES: usize = 512;
const FUNCTION_TAG: &str = "<function";

/// How a call was found.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallOrigin {
    /// It began as the model's syntax demands, so the grammar is guiding it.
    Announced,
    /// The scanner found it in free text.
    Scanned,
}

/// What a character has done to a call.
enum Progress {
    Incomplete,
    /// The call has ended. The parser also took `leftover`, which is no part of it.
    Complete {
        leftover: String,
    },
    /// The text is no call after all.
    Invalid,
}

enum CallsState {
    /// Before a call, or between two in a list.
    BetweenCalls,
    Json(JsonCall),
    Xml(XmlCall),
    /// The text so far of what names the tool: `<function=f>`, or Mistral's `f[ARGS]`.
    Head(String),
    /// Arguments that follow such a head as JSON.
    Arguments(JsonArguments),
}

/// Parses one call, or one list of JSON calls.
pub(super) struct ToolCallParser {
    tools: Arc<Tools>,
    origin: CallOrigin,
    state: CallsState,
    /// The text since the last piece or the last call. It is given back if it turns out to be no call.
    unused_text: String,
    call_count: usize,
}

impl ToolCallParser {
    pub fn new(tools: Arc<Tools>, origin: CallOrigin) -> Self {
        Self { tools, origin, state: CallsState::BetweenCalls, unused_text: String::new(), call_count: 0 }
    }

    /// How many calls have begun.
    pub fn call_count(&self) -> usize {
        self.call_count
    }

    /// Takes a character. Once the calls have ended, returns the text that was taken but is no part of them.
    pub fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Option<String> {
        self.unused_text.push(c);
        let mut new_pieces = Vec::new();
        let progress = self.step(c, &mut new_pieces);
        if !new_pieces.is_empty() {
            self.unused_text.clear();
        }
        self.call_count += new_pieces.iter().filter(|piece| matches!(piece, Piece::Call(_))).count();
        push_pieces(pieces, new_pieces);
        match progress {
            Progress::Incomplete => None,
            // Only a JSON call can be followed by another in the same list.
            Progress::Complete { leftover } if leftover.is_empty() && matches!(self.state, CallsState::Json(_)) => {
                self.state = CallsState::BetweenCalls;
                self.unused_text.clear();
                None
            }
            Progress::Complete { leftover } => Some(leftover),
            Progress::Invalid => Some(mem::take(&mut self.unused_text)),
        }
    }

    /// The pieces that complete the last call if the answer ends here. `None` if the call cannot end here.
    pub fn closing_pieces(&self) -> Option<Vec<Piece>> {
        match &self.state {
            CallsState::BetweenCalls if self.call_count > 0 => Some(Vec::new()),
            CallsState::Json(call) if call.is_fully_sent() => Some(Vec::new()),
            CallsState::Xml(call) => call.closing_pieces(),
            _ => None,
        }
    }

    fn step(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        match &mut self.state {
            CallsState::BetweenCalls => self.step_between_calls(c),
            CallsState::Json(call) => call.push(c, pieces),
            // Some models follow `<function=f>` with JSON in place of parameters.
            CallsState::Xml(call) if c == '{' && call.is_at_start() => self.begin_json_arguments(pieces),
            CallsState::Xml(call) => call.push(c, pieces),
            CallsState::Head(head) => {
                let head = mem::take(head);
                self.step_head(head, c, pieces)
            }
            CallsState::Arguments(arguments) => {
                let mut text = String::new();
                let has_ended = arguments.push(c, &mut text);
                pieces.push(Piece::Arguments(text));
                if has_ended { Progress::Complete { leftover: String::new() } } else { Progress::Incomplete }
            }
        }
    }

    fn step_between_calls(&mut self, c: char) -> Progress {
        let is_first = self.call_count == 0;
        match c {
            '{' => self.state = CallsState::Json(JsonCall::new(self.tools.clone(), self.origin)),
            '[' if is_first => {}
            ',' | ';' if !is_first => {}
            _ if c.is_whitespace() && self.unused_text.len() < MAX_HEAD_BYTES => {}
            _ if is_first && c.is_ascii_graphic() && c != ']' => self.state = CallsState::Head(c.into()),
            _ => return Progress::Invalid,
        }
        Progress::Incomplete
    }

    fn step_head(&mut self, mut head: String, c: char, pieces: &mut Vec<Piece>) -> Progress {
        let is_tag = head.starts_with('<');
        if is_tag && matches!(c, '>' | '\n') {
            let name = head.strip_prefix(FUNCTION_TAG).map(xml::tag_name);
            let Some(tool) = name.and_then(|name| self.tools.find(name)) else { return Progress::Invalid };
            pieces.push(Piece::Call(tool.name.clone()));
            let is_enforced = self.origin == CallOrigin::Announced && self.tools.enforces(tool);
            self.state = CallsState::Xml(XmlCall::new(tool, is_enforced));
            return Progress::Incomplete;
        }
        if !is_tag && c == '{' {
            let name = head.split('[').next().unwrap_or_default().trim();
            let Some(tool) = self.tools.find(name) else { return Progress::Invalid };
            pieces.push(Piece::Call(tool.name.clone()));
            return self.begin_json_arguments(pieces);
        }

        head.push(c);
        let is_plausible = if is_tag {
            head.starts_with(FUNCTION_TAG) || FUNCTION_TAG.starts_with(&head)
        } else {
            may_start_mistral_head(&head, &self.tools)
        };
        let progress =
            if is_plausible && head.len() < MAX_HEAD_BYTES { Progress::Incomplete } else { Progress::Invalid };
        self.state = CallsState::Head(head);
        progress
    }

    /// Takes the `{` of arguments that follow a head.
    fn begin_json_arguments(&mut self, pieces: &mut Vec<Piece>) -> Progress {
        self.state = CallsState::Arguments(JsonArguments::default());
        self.step('{', pieces)
    }
}

/// Whether `head` can be the start of `name[CALL_ID]id[ARGS]`.
fn may_start_mistral_head(head: &str, tools: &Tools) -> bool {
    let (name, markers) = head.split_once('[').unwrap_or((head, ""));
    // The split may have taken the bracket of `[ARGS]`.
    let after_markers = markers.split_once(&ARGS[1..]).map_or("", |(_, after)| after);
    after_markers.trim().is_empty() && tools.callable().any(|tool| tool.name.starts_with(name.trim_end()))
}

/// Text as it stands between the quotes of a JSON string.
fn escape_json(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
