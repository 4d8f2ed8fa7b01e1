//! Splitting an answer's text into reasoning, content and tool calls.
//!
//! The parser is a state machine over characters, so it makes no difference how the text is cut into tokens.

use std::{mem, sync::Arc};

use regex_syntax::escape;

use super::{
    calls::{CallOrigin, ToolCallParser},
    piece::{Channel, Piece, push_piece, push_pieces},
    scanner::CallScanner,
    search::Search,
};
use crate::{
    Constraint, Form, ToolChoice, Tools,
    syntax::{self, CallSyntax, ReasoningMarkers},
};

/// Why an answer has no more text.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    /// The model ended its turn.
    ByModel,
    /// A limit or a stop string cut it short.
    Truncated,
}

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
    /// The text so far may be the start of a call that can only stand first: Llama's, which has no marker, or one in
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
    syntax: CallSyntax,
    tools: Arc<Tools>,
    /// The search for the marker that opens a call.
    opener: Search,
    /// It looks for calls without a marker, in the text that `opener` releases.
    scanner: CallScanner,
}

impl CallFinder {
    fn new(syntax: CallSyntax, tools: &Tools) -> Self {
        let tools = Arc::new(tools.clone());
        let scanner = CallScanner::new(tools.clone(), syntax, Channel::Content);
        Self { syntax, tools, opener: marker_search(syntax.opener()), scanner }
    }
}

pub(super) struct AnswerParser {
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

impl AnswerParser {
    pub fn new(form: &Form, constraint: Option<&Constraint>) -> Self {
        let tool_use = form.tool_use.as_ref().filter(|tool_use| tool_use.tools.choice != ToolChoice::None);
        let mut parser = Self {
            state: ParserState::Content,
            call_finder: tool_use.map(|tool_use| CallFinder::new(tool_use.syntax, &tool_use.tools)),
            is_constrained: constraint.is_some() && form.forced_tool_use().is_none(),
            calls_before_close: None,
            pieces: Vec::new(),
        };
        parser.state = match form.reasoning {
            Some(markers) if form.starts_in_reasoning => parser.reasoning_state(markers),
            Some(markers) => ParserState::BeforeReasoning(markers, Search::anchored(&markers.opening_regex())),
            None => parser.body_state(),
        };
        parser
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, ParserState::Reasoning(_))
    }

    /// Whether the model has gone past the end of its turn, to make up a tool's result.
    pub fn has_overrun_turn(&self) -> bool {
        self.call_finder.as_ref().is_some_and(|finder| finder.scanner.has_overrun_turn())
    }

    /// The calls at the end of the reasoning, which are the answer if it ends now.
    pub fn calls_in_reasoning(&self) -> Option<Vec<Piece>> {
        match &self.state {
            ParserState::Reasoning(reasoning) if reasoning.close.pending().trim().is_empty() => {
                reasoning.trailing_calls()
            }
            ParserState::AfterReasoning { .. } => self.calls_before_close.clone(),
            _ => None,
        }
    }

    /// Takes more text, and returns the pieces that it has decided.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.read(text);
        mem::take(&mut self.pieces)
    }

    /// Returns what was held back. A call that is cut short gets nothing more.
    pub fn finish(&mut self, ending: Ending) -> Vec<Piece> {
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

    /// The state just after the opening marker of reasoning.
    fn reasoning_state(&self, markers: ReasoningMarkers) -> ParserState {
        let new_scanner =
            |finder: &CallFinder| CallScanner::new(finder.tools.clone(), finder.syntax, Channel::Reasoning);
        let scanner = self.call_finder.as_ref().map(new_scanner).map(Box::new);
        ParserState::Reasoning(Reasoning { markers, close: marker_search(markers.close), scanner, has_text: false })
    }

    /// The state at the start of the body, which is all that follows any reasoning.
    fn body_state(&self) -> ParserState {
        let call_start = match &self.call_finder {
            Some(finder) if self.is_constrained => escape(finder.syntax.opener()),
            Some(finder) if finder.syntax == CallSyntax::Llama => {
                syntax::llama_head(finder.tools.callable().map(|tool| tool.name.as_str()))
            }
            _ => return ParserState::Content,
        };
        ParserState::MaybeLeadingCall(Search::anchored(&call_start))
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
            self.state = ParserState::Call(ToolCallParser::new(finder.tools.clone(), CallOrigin::Announced));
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
                    // Under a constraint the match is an opening marker. Otherwise it is a part of Llama's call.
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

/// A search for a marker, with the white space before it, which is dropped too.
fn marker_search(marker: &str) -> Search {
    Search::new(&format!(r"\s{{0,64}}{}", escape(marker)))
}
