//! Splitting an answer's text into reasoning, content and calls. It goes by characters, so cuts make no difference.

use std::mem;

use super::{
    Form, Piece, Search, add,
    calls::{Calls, Head},
};
use crate::{
    ToolChoice,
    syntax::{Syntax, Thinking},
};

/// How much white space may precede reasoning, in bytes.
const MAX_LEADING_SPACES: usize = 16;

enum State {
    /// Reasoning may still open.
    Start(Thinking, String),
    Reasoning {
        marks: Thinking,
        search: Search,
        has_begun: bool,
    },
    /// Dropping up to so many white-space characters.
    Gap(usize),
    /// The content so far may be the start of a call.
    Lead(String),
    /// With a search if a call may follow.
    Content(Option<Search>),
    Calls,
}

pub(super) struct Parser {
    state: State,
    /// Unless none can come.
    calls: Option<Calls>,
    /// Whether a grammar is followed, which fixes the white space around reasoning.
    is_guided: bool,
    /// Whether the content is under a constraint, so that it may spell anything, and no call follows it.
    is_constrained: bool,
    pieces: Vec<Piece>,
}

impl Parser {
    pub fn new(form: Form, is_constrained: bool) -> Self {
        let is_guided = is_constrained || form.tools.is_some();
        let tools = form.tools.filter(|(_, tools)| tools.choice != ToolChoice::None);
        let calls = tools.map(|(syntax, tools)| Calls::new(syntax, tools));
        let mut parser = Self { state: State::Calls, calls, is_guided, is_constrained, pieces: Vec::new() };
        parser.state = match form.thinking {
            Some(marks) if form.is_thinking => reasoning(marks),
            Some(marks) => State::Start(marks, String::new()),
            None => parser.body(),
        };
        parser
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning { .. })
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.read(text);
        mem::take(&mut self.pieces)
    }

    /// What was held. Of a call that is cut short, only what has been sent remains.
    pub fn finish(&mut self) -> Vec<Piece> {
        if let State::Start(_, held) = &mut self.state {
            let held = mem::take(held);
            self.state = self.body();
            self.read(&held);
        }
        match mem::replace(&mut self.state, State::Content(None)) {
            State::Reasoning { mut search, .. } => {
                add(&mut self.pieces, Piece::Reasoning(search.finish().trim_end().into()));
            }
            State::Lead(held) => add(&mut self.pieces, Piece::Text(held)),
            State::Content(Some(mut search)) => add(&mut self.pieces, Piece::Text(search.finish())),
            _ => {}
        }
        mem::take(&mut self.pieces)
    }

    /// The state after any reasoning.
    fn body(&self) -> State {
        match &self.calls {
            None => State::Content(None),
            Some(calls) if calls.tools.is_forced() => State::Calls,
            Some(calls) if self.is_constrained || calls.syntax == Syntax::Llama => State::Lead(String::new()),
            Some(_) => State::Content(Some(Search::default())),
        }
    }

    fn read(&mut self, text: &str) {
        text.chars().for_each(|c| self.step(c));
    }

    fn step(&mut self, c: char) {
        match (&mut self.state, &mut self.calls) {
            (State::Start(marks, held), _) => {
                held.push(c);
                let word = if self.is_guided { held.as_str() } else { held.trim_start() };
                if word == marks.open {
                    self.state = reasoning(*marks);
                } else if !marks.open.starts_with(word) || held.len() > MAX_LEADING_SPACES + marks.open.len() {
                    let held = mem::take(held);
                    self.state = self.body();
                    self.read(&held);
                }
            }
            (State::Reasoning { marks, search, has_begun }, _) => {
                *has_begun |= !c.is_whitespace();
                if *has_begun {
                    let (text, found) = search.push(c, marks.close, true);
                    add(&mut self.pieces, Piece::Reasoning(text));
                    if found {
                        self.state = State::Gap(if self.is_guided { marks.gap.len() } else { usize::MAX });
                    }
                }
            }
            (State::Gap(left), _) if *left > 0 && c.is_whitespace() => *left -= 1,
            (State::Gap(_), _) => {
                self.state = self.body();
                self.step(c);
            }
            (State::Lead(held), Some(calls)) => {
                held.push(c);
                let opener = calls.syntax.opener();
                let head = match calls.syntax {
                    Syntax::Llama => calls.head(held),
                    _ if held == opener => Head::Whole(0),
                    _ if opener.starts_with(&**held) => Head::Partial,
                    _ => Head::Other,
                };
                let next = match head {
                    Head::Partial => return,
                    Head::Whole(_) => State::Calls,
                    Head::Other => State::Content((!self.is_constrained).then(Search::default)),
                };
                let held = mem::take(held);
                self.state = next;
                self.read(&held);
            }
            (State::Content(Some(search)), Some(calls)) => {
                let opener = calls.syntax.opener();
                let (text, found) = search.push(c, opener, true);
                add(&mut self.pieces, Piece::Text(text));
                if found {
                    self.state = State::Calls;
                    self.read(opener);
                }
            }
            (State::Calls, Some(calls)) => calls.step(c, &mut self.pieces),
            _ => add(&mut self.pieces, Piece::Text(c.into())),
        }
    }
}

fn reasoning(marks: Thinking) -> State {
    State::Reasoning { marks, search: Search::default(), has_begun: false }
}
