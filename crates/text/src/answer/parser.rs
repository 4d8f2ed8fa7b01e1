//! Splitting an answer's text into reasoning, content and calls. It goes by characters, so cuts make no difference.

use std::{mem, sync::Arc};

use regex_syntax::escape;

use super::{
    Form, Piece, add,
    calls::CallReader,
    scanner::{Place, Scanner},
    search::Search,
};
use crate::{
    ToolChoice, Tools,
    syntax::{self, MAX_SPACES_BEFORE_REASONING, Syntax, Thinking},
};

/// The white space before a marker, which is dropped.
const SPACE_BEFORE_MARKER: &str = r"\s{0,64}";

enum State {
    /// Reasoning may still open.
    Start(Thinking, Search),
    Reasoning {
        marks: Thinking,
        end: Search,
        scanner: Option<Box<Scanner>>,
        has_begun: bool,
    },
    /// Dropping the white space after reasoning: under a constraint, only so many line breaks.
    Gap(usize),
    /// The content so far may be the start of a call, which can come nowhere else in this form.
    Lead(Search),
    Content,
    Call(CallReader),
}

/// What is needed to find calls in the content.
struct Calling {
    syntax: Syntax,
    tools: Arc<Tools>,
    opener: Search,
    scanner: Scanner,
}

pub(super) struct Parser {
    state: State,
    /// Unless no call can come.
    calling: Option<Calling>,
    /// Whether the content is under a constraint, so that it may spell anything, and no call follows it.
    is_constrained: bool,
    /// The calls that closed reasoning ended with. They are the answer if nothing follows.
    reasoned_calls: Option<Vec<Piece>>,
    pieces: Vec<Piece>,
}

impl Parser {
    pub fn new(form: &Form, is_constrained: bool) -> Self {
        let tools = form.tools.as_ref().filter(|(_, tools)| tools.choice != ToolChoice::None);
        let calling = tools.map(|(syntax, tools)| {
            let tools = Arc::new(tools.clone());
            let opener = Search::new(&format!("{SPACE_BEFORE_MARKER}{}", escape(syntax.opener())));
            Calling { syntax: *syntax, scanner: Scanner::new(tools.clone(), *syntax, Place::Content), tools, opener }
        });
        let is_constrained = is_constrained && !tools.is_some_and(|(_, tools)| tools.is_forced());
        let mut parser =
            Self { state: State::Content, calling, is_constrained, reasoned_calls: None, pieces: Vec::new() };
        parser.state = match form.thinking {
            Some(marks) if form.is_thinking => parser.reasoning(marks),
            Some(marks) => {
                let open = format!(r"\s{{0,{MAX_SPACES_BEFORE_REASONING}}}{}", escape(marks.open));
                State::Start(marks, Search::anchored(&open))
            }
            None => parser.body(),
        };
        parser
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning { .. })
    }

    /// Whether the model has gone on past the end of its turn.
    pub fn is_over(&self) -> bool {
        self.calling.as_ref().is_some_and(|calling| calling.scanner.is_over)
    }

    /// The calls at the end of the reasoning, which are the answer if it ends now.
    pub fn calls_in_reasoning(&self) -> Option<Vec<Piece>> {
        match &self.state {
            State::Reasoning { scanner, end, .. } if end.held().trim().is_empty() => scanner.as_ref()?.calls_at_end(),
            State::Gap(_) => self.reasoned_calls.clone(),
            _ => None,
        }
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.read(text);
        mem::take(&mut self.pieces)
    }

    /// What was held. `has_ended`: whether the model ended the answer. Of a call that is cut short, only what has been
    /// sent remains.
    pub fn finish(&mut self, has_ended: bool) -> Vec<Piece> {
        if let Some(calls) = self.calls_in_reasoning().filter(|_| has_ended) {
            self.state = State::Content;
            return calls;
        }
        while let State::Start(_, search) | State::Lead(search) = &mut self.state {
            let held = search.finish();
            self.give_up_search(&held);
        }
        match mem::replace(&mut self.state, State::Content) {
            State::Reasoning { mut end, mut scanner, .. } => {
                pass(scanner.as_deref_mut(), Place::Reasoning, end.finish().trim_end(), &mut self.pieces);
                scanner.iter_mut().for_each(|scanner| scanner.finish(false, &mut self.pieces));
            }
            State::Call(reader) if has_ended => {
                reader.last_pieces().into_iter().flatten().for_each(|piece| add(&mut self.pieces, piece));
            }
            _ => {}
        }
        if let Some(Calling { opener, scanner, .. }) = self.calling.as_mut().filter(|calling| !calling.scanner.is_over)
        {
            scanner.push(&opener.finish(), &mut self.pieces);
            scanner.finish(has_ended, &mut self.pieces);
        }
        mem::take(&mut self.pieces)
    }

    fn reasoning(&self, marks: Thinking) -> State {
        let end = Search::new(&format!("{SPACE_BEFORE_MARKER}{}", escape(marks.close)));
        let scanner = self.calling.as_ref().map(|it| Scanner::new(it.tools.clone(), it.syntax, Place::Reasoning));
        State::Reasoning { marks, end, scanner: scanner.map(Box::new), has_begun: false }
    }

    /// The state after any reasoning.
    fn body(&self) -> State {
        match &self.calling {
            Some(calling) if self.is_constrained => State::Lead(Search::anchored(&escape(calling.syntax.opener()))),
            Some(Calling { syntax: Syntax::Llama, tools, .. }) => {
                State::Lead(Search::anchored(&syntax::llama_head(tools.callable().map(|tool| tool.name.as_str()))))
            }
            _ => State::Content,
        }
    }

    /// Reads the text that the search at the start has found to be no marker.
    fn give_up_search(&mut self, text: &str) {
        if matches!(self.state, State::Start(..)) {
            self.state = self.body();
        } else {
            self.state = State::Content;
            self.calling.take_if(|_| self.is_constrained);
        }
        self.read(text);
    }

    fn begin_call(&mut self) {
        if let Some(calling) = &mut self.calling {
            calling.scanner.finish(true, &mut self.pieces);
            self.state = State::Call(CallReader::new(calling.tools.clone(), true));
        }
    }

    fn read(&mut self, text: &str) {
        text.chars().for_each(|c| self.step(c));
    }

    fn step(&mut self, c: char) {
        match &mut self.state {
            State::Start(marks, open) => {
                let marks = *marks;
                let found = open.push(c);
                if found.matched.is_some() {
                    self.state = self.reasoning(marks);
                } else if !found.before.is_empty() {
                    self.give_up_search(&found.before);
                }
            }
            State::Reasoning { has_begun: false, .. } if c.is_whitespace() => {}
            State::Reasoning { marks, end, scanner, has_begun } => {
                *has_begun = true;
                let found = end.push(c);
                pass(scanner.as_deref_mut(), Place::Reasoning, &found.before, &mut self.pieces);
                if found.matched.is_some() {
                    self.reasoned_calls = scanner.as_deref().and_then(Scanner::calls_at_end);
                    scanner.iter_mut().for_each(|scanner| scanner.finish(false, &mut self.pieces));
                    self.state = State::Gap(marks.gap);
                }
            }
            State::Gap(_) if !self.is_constrained && c.is_whitespace() => {}
            State::Gap(left @ 1..) if c == '\n' => *left -= 1,
            State::Gap(_) => {
                self.state = self.body();
                self.step(c);
            }
            State::Lead(start) => {
                let found = start.push(c);
                if let Some(start) = found.matched {
                    self.begin_call();
                    // An opening marker has done its job, but Llama's head is a part of the call.
                    self.read(if self.is_constrained { "" } else { &start });
                } else if !found.before.is_empty() {
                    self.give_up_search(&found.before);
                }
            }
            State::Content => match &mut self.calling {
                None => add(&mut self.pieces, Piece::Text(c.into())),
                Some(calling) if calling.scanner.is_over => {}
                Some(calling) => {
                    let found = calling.opener.push(c);
                    calling.scanner.push(&found.before, &mut self.pieces);
                    if found.matched.is_some() {
                        self.begin_call();
                    }
                }
            },
            State::Call(reader) => {
                let Some(unread) = reader.push(c, &mut self.pieces) else { return };
                let is_empty_list = reader.calls == 0 && unread.split_whitespace().collect::<String>() == "[]";
                self.calling.iter_mut().for_each(|calling| calling.scanner.follow_call());
                self.state = State::Content;
                self.read(if is_empty_list { "" } else { &unread });
            }
        }
    }
}

/// Gives text to a scanner for calls, or if there is none, straight to the pieces.
fn pass(scanner: Option<&mut Scanner>, place: Place, text: &str, pieces: &mut Vec<Piece>) {
    match scanner {
        Some(scanner) => scanner.push(text, pieces),
        None => add(pieces, place.piece(text)),
    }
}
