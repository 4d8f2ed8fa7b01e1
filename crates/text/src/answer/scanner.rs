//! Finding tool calls where no opening marker announces them, or where the model may only be thinking aloud.
//!
//! Such a call could as well be an example in prose, and must then not be run. So its text is held back as a
//! *tentative* call, which counts only if nothing but closing tags follows it. No grammar guides these calls.

use std::{mem, sync::Arc};

use serde::de::IgnoredAny;

use super::{
    calls::{CallOrigin, ToolCallParser},
    piece::{Channel, Piece, push_piece, push_pieces},
    search::Search,
};
use crate::{
    form::ToolUse,
    syntax::{
        TOOL_CALL_END, TOOL_RESPONSE,
        xml::{FUNCTION_END, PARAMETER_END},
    },
};

/// What may be left over after a call's arguments, besides the syntax's own closer. Brackets count as tags here.
const CLOSING_TAGS: [&str; 6] = [TOOL_CALL_END, FUNCTION_END, PARAMETER_END, "}", "]", ";"];
/// Markdown's fence around a block of code.
const FENCE: &str = "```";

/// Text that reads as calls, in both of the forms in which it may yet be sent.
#[derive(Default)]
struct TentativeCalls {
    text: String,
    pieces: Vec<Piece>,
    /// Whether they count if the answer ends with them. JSON after prose does not, since that is how examples look.
    count_at_end: bool,
}

/// Passes on one channel's text, but for what may be calls.
pub(super) struct CallScanner {
    tool_use: Arc<ToolUse>,
    channel: Channel,
    /// The search for anything that may start a call.
    call_start: Search,
    tentative: TentativeCalls,
    /// It is set while a tentative call is being read.
    parser: Option<ToolCallParser>,
    /// It is set while only closing tags have followed a call, and holds the text that may be the start of another.
    partial_tag: Option<String>,
    /// Whether anything but white space has been passed on.
    has_prose: bool,
    has_overrun_turn: bool,
}

impl CallScanner {
    pub fn new(tool_use: Arc<ToolUse>, channel: Channel) -> Self {
        let call_start = match channel {
            Channel::Reasoning => format!("{}|<function=", regex_syntax::escape(tool_use.syntax.opener)),
            // In content the answer's parser finds the opening marker itself.
            Channel::Content => {
                format!(r#"({FENCE}(json|xml)?\s{{1,4}})?(<function=|(\[\s{{0,16}})?\{{\s{{0,16}}"name")"#)
            }
        };
        Self {
            tool_use,
            channel,
            call_start: Search::new(&format!(r"\s{{0,16}}({call_start})")),
            tentative: TentativeCalls::default(),
            parser: None,
            partial_tag: None,
            has_prose: false,
            has_overrun_turn: false,
        }
    }

    /// Whether the model has begun to make up a tool's result after a call, which ends its turn.
    pub fn has_overrun_turn(&self) -> bool {
        self.has_overrun_turn
    }

    /// Says that a call has just ended, so that closing tags which come next are no text.
    pub fn expect_closing_tags(&mut self) {
        self.partial_tag = Some(String::new());
    }

    pub fn push(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        for c in text.chars() {
            if let Some(parser) = &mut self.parser {
                self.tentative.text.push(c);
                if let Some(leftover) = parser.push(c, &mut self.tentative.pieces) {
                    self.end_tentative_call(&leftover, pieces);
                }
            } else {
                let found = self.call_start.push(c);
                self.push_between_calls(&found.released, pieces);
                if let Some(start) = found.matched {
                    self.begin_tentative_call(&start, pieces);
                }
            }
        }
    }

    /// The tentative calls, if they would count were the text to end here.
    pub fn trailing_calls(&self) -> Option<Vec<Piece>> {
        if !self.tentative.count_at_end {
            return None;
        }
        let mut pieces = self.tentative.pieces.clone();
        if let Some(parser) = &self.parser {
            push_pieces(&mut pieces, parser.closing_pieces()?);
        } else {
            let after_calls = format!("{}{}", self.partial_tag.as_deref()?, self.call_start.pending());
            if !self.skip_closing_tags(&after_calls).is_empty() {
                return None;
            }
        }
        are_whole_calls(&pieces).then_some(pieces)
    }

    /// Passes on all that is held back: as calls if they count, and otherwise as text.
    pub fn finish_as_calls(&mut self, pieces: &mut Vec<Piece>) {
        let Some(calls) = self.trailing_calls() else { return self.finish_as_text(pieces) };
        pieces.extend(calls);
        self.call_start.finish();
        self.tentative = TentativeCalls::default();
        self.parser = None;
        self.partial_tag = None;
    }

    /// Passes on all that is held back, as text.
    pub fn finish_as_text(&mut self, pieces: &mut Vec<Piece>) {
        let pending = self.call_start.finish();
        self.push_between_calls(&pending, pieces);
        self.reject_tentative(pieces);
        self.parser = None;
        self.partial_tag = None;
    }

    /// `start` is the match of the search. Only the call itself goes to the parser, with no marker or fence.
    fn begin_tentative_call(&mut self, start: &str, pieces: &mut Vec<Piece>) {
        let call_offset = if start.ends_with(self.tool_use.syntax.opener) {
            start.len()
        } else {
            start.find(['<', '[', '{']).unwrap_or(0)
        };
        let (lead_in, call) = start.split_at(call_offset);
        if self.tentative.text.is_empty() {
            let is_bare_json = call.ends_with('"');
            self.tentative.count_at_end = !(is_bare_json && self.has_prose);
        }
        self.tentative.text += lead_in;
        self.parser = Some(ToolCallParser::new(self.tool_use.clone(), CallOrigin::Scanned));
        self.push(call, pieces);
    }

    /// `leftover` is the text that the parser took but could not use.
    fn end_tentative_call(&mut self, leftover: &str, pieces: &mut Vec<Piece>) {
        let has_calls =
            self.parser.take().is_some_and(|parser| parser.call_count() > 0) && are_whole_calls(&self.tentative.pieces);
        // Of a failed attempt, only a tag that has just begun is scanned again.
        let to_rescan = match leftover.rfind('<') {
            _ if has_calls => leftover,
            Some(tag_start) if tag_start > 0 => &leftover[tag_start..],
            _ => "",
        };
        self.tentative.text.truncate(self.tentative.text.len() - to_rescan.len());
        if has_calls {
            self.expect_closing_tags();
        } else {
            self.reject_tentative(pieces);
            self.partial_tag = None;
        }
        self.push(to_rescan, pieces);
    }

    /// Takes text that starts no call. After a call, it decides whether that counts.
    fn push_between_calls(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        let Some(partial_tag) = &self.partial_tag else { return self.emit_text(text, pieces) };
        let after_call = format!("{partial_tag}{text}");
        let rest = self.skip_closing_tags(&after_call);
        let closing_tags = &after_call[..after_call.len() - rest.len()];
        if !self.tentative.text.is_empty() {
            self.tentative.text += closing_tags;
            // Prose has no closing marker without an opening one.
            let has_closer =
                [TOOL_CALL_END, self.tool_use.syntax.closer].iter().any(|closer| closing_tags.contains(closer));
            if self.channel == Channel::Content && has_closer {
                self.accept_tentative(pieces);
            }
        }
        let may_become = |tag: &str| tag.starts_with(rest) && tag != rest;
        if self.channel == Channel::Content && rest.starts_with(TOOL_RESPONSE) {
            self.accept_tentative(pieces);
            self.has_overrun_turn = true;
        } else if self.closing_tags().chain([TOOL_RESPONSE, FENCE]).any(may_become) {
            self.partial_tag = Some(rest.into());
        } else {
            self.partial_tag = None;
            self.reject_tentative(pieces);
            self.emit_text(rest, pieces);
        }
    }

    fn closing_tags(&self) -> impl Iterator<Item = &'static str> {
        CLOSING_TAGS.into_iter().chain([self.tool_use.syntax.closer])
    }

    /// Skips white space and closing tags. A fence is one if the tentative calls began with a fence.
    fn skip_closing_tags<'a>(&self, mut text: &'a str) -> &'a str {
        let fence = self.tentative.text.trim_start().starts_with(FENCE).then_some(FENCE);
        loop {
            text = text.trim_start();
            match self.closing_tags().chain(fence).find_map(|tag| text.strip_prefix(tag)) {
                Some(rest) => text = rest,
                None => return text,
            }
        }
    }

    /// Passes on the tentative calls as calls.
    fn accept_tentative(&mut self, pieces: &mut Vec<Piece>) {
        pieces.extend(mem::take(&mut self.tentative).pieces);
    }

    /// Passes on the tentative calls as text.
    fn reject_tentative(&mut self, pieces: &mut Vec<Piece>) {
        let text = mem::take(&mut self.tentative).text;
        self.emit_text(&text, pieces);
    }

    fn emit_text(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        self.has_prose |= !text.trim().is_empty();
        push_piece(pieces, self.channel.piece(text));
    }
}

/// Whether the pieces are one or more calls, each with JSON as its arguments.
fn are_whole_calls(pieces: &[Piece]) -> bool {
    let is_whole = |call: &[Piece]| match call {
        [Piece::Call(_), Piece::Arguments(json)] => serde_json::from_str::<IgnoredAny>(json).is_ok(),
        _ => false,
    };
    !pieces.is_empty() && pieces.chunks(2).all(is_whole)
}
