//! The tool-call parser, which starts just after an opening marker.
//!
//! It takes JSON and XML besides the model's own format. It cannot count on the grammar, because calls in reasoning and
//! calls that lack their marker are written with no token mask.

mod json;
mod literals;
mod named;
mod parameter_type;
mod python_string;
mod tags;
mod xml;
mod xml_value;

use std::{mem, sync::Arc};

use super::piece::{Piece, push_pieces};
use crate::{Tool, form::ToolUse, syntax::CallFormat};
use json::JsonCalls;
use named::NamedCallParser;
use xml::XmlFunction;

/// The most bytes of a tag, a key or a name that are read before the text is taken for something else.
const MAX_HEAD_BYTES: usize = 512;

/// How a call was found.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallOrigin {
    /// It began as the model's syntax demands, so the grammar is guiding it.
    Announced,
    /// The scanner found it in free text.
    Scanned,
}

/// What the parser of each format knows of the calls that it reads.
#[derive(Clone)]
struct CallContext {
    tool_use: Arc<ToolUse>,
    origin: CallOrigin,
}

impl CallContext {
    fn find_tool(&self, name: &str) -> Option<&Tool> {
        self.tool_use.tools.find(name)
    }

    /// Whether the grammar constrains a call of the tool to its schema. Values must then end exactly where they do in
    /// that.
    fn is_enforced(&self, tool: &Tool) -> bool {
        self.origin == CallOrigin::Announced && self.tool_use.tools.enforces(tool)
    }
}

/// What a character has done to the text that is being parsed.
enum Progress {
    Incomplete,
    /// A call has ended, and another may follow in the same list.
    BetweenCalls,
    /// It has ended. The parser also took `leftover`, which is no part of it.
    Complete {
        leftover: String,
    },
    /// It is not in the parser's format after all.
    Invalid,
}

impl Progress {
    /// The character was the last one.
    const ENDED: Self = Self::Complete { leftover: String::new() };
}

/// Parses calls in one format, or a call's arguments, a character at a time.
trait FormatParser: Send {
    fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress;

    /// The pieces that complete the last call if the answer ends here. `None` if the call cannot end here.
    fn closing_pieces(&self) -> Option<Vec<Piece>> {
        None
    }
}

/// Parses the calls that follow one opener.
pub(super) struct ToolCallParser {
    /// A parser for each format that the text may still be in. The first to begin a call is then the only one.
    candidates: Vec<Box<dyn FormatParser>>,
    /// The text since the last piece or the last call. It is given back if it turns out to be no call.
    unused_text: String,
    call_count: usize,
}

impl ToolCallParser {
    pub fn new(tool_use: Arc<ToolUse>, origin: CallOrigin) -> Self {
        let own_format = &tool_use.syntax.format;
        let context = CallContext { tool_use, origin };
        let mut candidates: Vec<Box<dyn FormatParser>> =
            vec![Box::new(JsonCalls::new(context.clone())), Box::new(XmlFunction::new(context.clone()))];
        if let CallFormat::Named(format) = own_format {
            candidates.push(Box::new(NamedCallParser::new(format, context)));
        }
        Self { candidates, unused_text: String::new(), call_count: 0 }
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
        if !new_pieces.is_empty() || matches!(progress, Progress::BetweenCalls) {
            self.unused_text.clear();
        }
        self.call_count += new_pieces.iter().filter(|piece| matches!(piece, Piece::Call(_))).count();
        push_pieces(pieces, new_pieces);
        match progress {
            Progress::Incomplete | Progress::BetweenCalls => None,
            Progress::Complete { leftover } => Some(leftover),
            Progress::Invalid => Some(mem::take(&mut self.unused_text)),
        }
    }

    /// The pieces that complete the last call if the answer ends here. `None` if the call cannot end here.
    pub fn closing_pieces(&self) -> Option<Vec<Piece>> {
        self.candidates.iter().find_map(|candidate| candidate.closing_pieces())
    }

    fn step(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        for mut candidate in mem::take(&mut self.candidates) {
            let progress = candidate.push(c, pieces);
            if self.call_count > 0 || !pieces.is_empty() {
                self.candidates = vec![candidate];
                return progress;
            }
            if matches!(progress, Progress::Incomplete) {
                self.candidates.push(candidate);
            }
        }
        if self.candidates.is_empty() { Progress::Invalid } else { Progress::Incomplete }
    }
}

/// Text as it stands between the quotes of a JSON string.
fn escape_json(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// JSON's word for Python's `True`, `False` or `None`, or else the same text. Templates print these three as Python
/// does, so models write them so.
fn json_word(text: &str) -> &str {
    match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    }
}
