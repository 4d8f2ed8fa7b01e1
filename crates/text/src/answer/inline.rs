//! Splitting an answer whose reasoning and tool calls stand between markers in its text.

use std::{mem, sync::Arc};

use regex_syntax::escape;

use super::{
    AnswerParser, Ending,
    calls::{CallOrigin, ToolCallParser},
    piece::{Channel, Piece, push_piece, push_pieces},
    scanner::CallScanner,
    search::Search,
};
use crate::{
    Constraint, Form,
    form::{AnswerStart, ToolUse},
    syntax::ReasoningMarkers,
};

/// The states, in the order in which an answer goes through them.
enum ParserState {
    /// Reasoning may still open. The search is for its opening marker.
    BeforeReasoning(ReasoningMarkers, Search),
    Reasoning(Reasoning),
    /// The white space after reasoning is dropped. Constrained content may itself start with white space, so before
    /// that only so many line breaks are.
    AfterReasoning {
        newlines_left: usize,
    },
    /// The text so far may be the start of a call that can only stand first: one that has no marker, or one in
    /// place of constrained content.
    MaybeLeadingCall(Search),
    Content,
    Call(ToolCallParser),
}

/// Reasoning that has opened and not closed.
struct Reasoning {
    markers: ReasoningMarkers,
    /// The search for the closing marker.
    close: Search,
    /// It looks for calls within the reasoning. `None` if no call can come.
    scanner: Option<Box<CallScanner>>,
    /// Whether anything but white space has come. White space before that is dropped.
    has_text: bool,
}

impl Reasoning {
    /// Passes on text that is no part of the closing marker.
    fn push_text(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        match &mut self.scanner {
            Some(scanner) => scanner.push(text, pieces),
            None => push_piece(pieces, Channel::Reasoning.piece(text)),
        }
    }

    fn trailing_calls(&self) -> Option<Vec<Piece>> {
        self.scanner.as_ref()?.trailing_calls()
    }

    /// Passes on what the scanner holds back, as reasoning even if it reads as calls.
    fn flush_scanner(&mut self, pieces: &mut Vec<Piece>) {
        if let Some(scanner) = &mut self.scanner {
            scanner.finish_as_text(pieces);
        }
    }
}

/// What it takes to find calls in the content.
struct CallFinder {
    tool_use: Arc<ToolUse>,
    /// The search for the marker that opens a call.
    opener: Search,
    /// It looks for calls without a marker, in the text that `opener` releases.
    scanner: CallScanner,
}

impl CallFinder {
    fn new(tool_use: &ToolUse) -> Self {
        let tool_use = Arc::new(tool_use.clone());
        let scanner = CallScanner::new(tool_use.clone(), Channel::Content);
        Self { opener: Search::for_marker(tool_use.syntax.opener), tool_use, scanner }
    }
}

pub(super) struct InlineParser {
    state: ParserState,
    /// `None` if no call can come.
    call_finder: Option<CallFinder>,
    /// Whether the content is under a constraint, so that it may spell anything, and no call follows it.
    is_constrained: bool,
    /// The calls with which the closed reasoning ended. They are the answer if nothing follows.
    calls_before_close: Option<Vec<Piece>>,
    /// The pieces that have not been returned yet.
    pieces: Vec<Piece>,
}

impl InlineParser {
    pub fn new(form: &Form, constraint: Option<&Constraint>) -> Self {
        let mut parser = Self {
            state: ParserState::Content,
            call_finder: form.permitted_tool_use().map(CallFinder::new),
            is_constrained: constraint.is_some() && form.forced_tool_use().is_none(),
            calls_before_close: None,
            pieces: Vec::new(),
        };
        parser.state = match form.reasoning {
            Some(markers) if form.start == AnswerStart::InReasoning => parser.reasoning_state(markers),
            Some(markers) => ParserState::BeforeReasoning(markers, Search::anchored(&markers.opening_regex())),
            None if form.start == AnswerStart::AfterReasoning => ParserState::AfterReasoning { newlines_left: 0 },
            None => parser.body_state(),
        };
        parser
    }

    /// The state just after the opening marker of reasoning.
    fn reasoning_state(&self, markers: ReasoningMarkers) -> ParserState {
        let new_scanner = |finder: &CallFinder| CallScanner::new(finder.tool_use.clone(), Channel::Reasoning);
        let scanner = self.call_finder.as_ref().map(new_scanner).map(Box::new);
        ParserState::Reasoning(Reasoning {
            markers,
            close: Search::for_marker(markers.close),
            scanner,
            has_text: false,
        })
    }

    /// The state at the start of the body, which is all that follows any reasoning.
    fn body_state(&self) -> ParserState {
        let Some(finder) = &self.call_finder else { return ParserState::Content };
        let ToolUse { syntax, tools } = &*finder.tool_use;
        let call_start = if self.is_constrained {
            Some(escape(syntax.opener))
        } else {
            syntax.bare_head(tools.callable().map(|tool| tool.name.as_str()))
        };
        call_start.map_or(ParserState::Content, |start| ParserState::MaybeLeadingCall(Search::anchored(&start)))
    }

    /// Moves on from an anchored search that has failed, and reads the text that it had held back in the next state.
    fn abandon_leading_search(&mut self, text: &str) {
        if matches!(self.state, ParserState::BeforeReasoning(..)) {
            self.state = self.body_state();
        } else {
            self.state = ParserState::Content;
            if self.is_constrained {
                self.call_finder = None;
            }
        }
        self.read(text);
    }

    fn begin_call(&mut self) {
        if let Some(finder) = &mut self.call_finder {
            finder.scanner.finish_as_calls(&mut self.pieces);
            self.state = ParserState::Call(ToolCallParser::new(finder.tool_use.clone(), CallOrigin::Announced));
        }
    }

    /// Returns to the content. `leftover` is the text that the call's parser took but could not use.
    fn end_call(&mut self, leftover: &str, call_count: usize) {
        if let Some(finder) = &mut self.call_finder {
            finder.scanner.expect_closing_tags();
        }
        self.state = ParserState::Content;
        // An empty list is how some models say that they need no tool.
        let is_empty_list = call_count == 0 && leftover.split_whitespace().collect::<String>() == "[]";
        if !is_empty_list {
            self.read(leftover);
        }
    }

    fn read(&mut self, text: &str) {
        for c in text.chars() {
            self.step(c);
        }
    }

    fn step(&mut self, c: char) {
        match &mut self.state {
            ParserState::BeforeReasoning(markers, open) => {
                let markers = *markers;
                let found = open.push(c);
                if found.matched.is_some() {
                    self.state = self.reasoning_state(markers);
                } else if !found.released.is_empty() {
                    self.abandon_leading_search(&found.released);
                }
            }
            ParserState::Reasoning(reasoning) if !reasoning.has_text && c.is_whitespace() => {}
            ParserState::Reasoning(reasoning) => {
                reasoning.has_text = true;
                let found = reasoning.close.push(c);
                reasoning.push_text(&found.released, &mut self.pieces);
                if found.matched.is_some() {
                    self.calls_before_close = reasoning.trailing_calls();
                    reasoning.flush_scanner(&mut self.pieces);
                    self.state = ParserState::AfterReasoning { newlines_left: reasoning.markers.newlines_after };
                }
            }
            ParserState::AfterReasoning { .. } if !self.is_constrained && c.is_whitespace() => {}
            ParserState::AfterReasoning { newlines_left } if *newlines_left > 0 && c == '\n' => *newlines_left -= 1,
            ParserState::AfterReasoning { .. } => {
                self.state = self.body_state();
                self.step(c);
            }
            ParserState::MaybeLeadingCall(search) => {
                let found = search.push(c);
                if let Some(call_start) = found.matched {
                    self.begin_call();
                    // Under a constraint the match is an opening marker. Otherwise it is a part of a bare call.
                    if !self.is_constrained {
                        self.read(&call_start);
                    }
                } else if !found.released.is_empty() {
                    self.abandon_leading_search(&found.released);
                }
            }
            ParserState::Content => self.step_content(c),
            ParserState::Call(parser) => {
                if let Some(leftover) = parser.push(c, &mut self.pieces) {
                    let call_count = parser.call_count();
                    self.end_call(&leftover, call_count);
                }
            }
        }
    }

    fn step_content(&mut self, c: char) {
        let Some(finder) = &mut self.call_finder else {
            push_piece(&mut self.pieces, Piece::Text(c.into()));
            return;
        };
        if finder.scanner.has_overrun_turn() {
            return;
        }
        let found = finder.opener.push(c);
        finder.scanner.push(&found.released, &mut self.pieces);
        if found.matched.is_some() {
            self.begin_call();
        }
    }
}

impl AnswerParser for InlineParser {
    fn is_between_reasoning_markers(&self) -> bool {
        matches!(self.state, ParserState::Reasoning(_))
    }

    fn has_overrun_turn(&self) -> bool {
        self.call_finder.as_ref().is_some_and(|finder| finder.scanner.has_overrun_turn())
    }

    fn calls_in_reasoning(&self) -> Option<Vec<Piece>> {
        match &self.state {
            ParserState::Reasoning(reasoning) if reasoning.close.pending().trim().is_empty() => {
                reasoning.trailing_calls()
            }
            ParserState::AfterReasoning { .. } => self.calls_before_close.clone(),
            _ => None,
        }
    }

    fn push(&mut self, text: &str) -> Vec<Piece> {
        self.read(text);
        mem::take(&mut self.pieces)
    }

    fn finish(&mut self, ending: Ending) -> Vec<Piece> {
        if ending == Ending::ByModel
            && let Some(calls) = self.calls_in_reasoning()
        {
            self.state = ParserState::Content;
            return calls;
        }
        while let ParserState::BeforeReasoning(_, search) | ParserState::MaybeLeadingCall(search) = &mut self.state {
            let pending = search.finish();
            self.abandon_leading_search(&pending);
        }
        match mem::replace(&mut self.state, ParserState::Content) {
            ParserState::Reasoning(mut reasoning) => {
                let pending = reasoning.close.finish();
                reasoning.push_text(pending.trim_end(), &mut self.pieces);
                reasoning.flush_scanner(&mut self.pieces);
            }
            ParserState::Call(parser) if ending == Ending::ByModel => {
                push_pieces(&mut self.pieces, parser.closing_pieces().unwrap_or_default());
            }
            _ => {}
        }
        if let Some(CallFinder { opener, scanner, .. }) = &mut self.call_finder
            && !scanner.has_overrun_turn()
        {
            scanner.push(&opener.finish(), &mut self.pieces);
            match ending {
                Ending::ByModel => scanner.finish_as_calls(&mut self.pieces),
                Ending::Truncated => scanner.finish_as_text(&mut self.pieces),
            }
        }
        mem::take(&mut self.pieces)
    }
}
