//! Reading tool calls. Their grammar has made them well-formed, so this only picks out the names and the arguments.

use std::mem;

use serde_json::Value as Json;

use super::{Piece, Search, add};
use crate::{
    Tools,
    grammar::xml::Spelling,
    syntax::{self, MAX_HEAD_SPACES, PARAMETER_END, Syntax},
};

enum State {
    /// Skipping to the next call.
    Between(Search),
    /// A JSON call, before its arguments.
    Head(String),
    /// After `[TOOL_CALLS]`.
    Name(String),
    /// Up to the end of the next JSON object, which is the arguments.
    Object { depth: usize, in_string: bool, is_escaped: bool },
    /// In XML, what has come since the last tag or value.
    Tag(String),
    /// In XML, a parameter's value. It is `None` until the line of its tag ends.
    Value(Spelling, Search, Option<String>),
}

/// How a text compares with the heads of JSON calls.
#[derive(PartialEq)]
pub(super) enum Head {
    /// That of the tool with this index.
    Whole(usize),
    Partial,
    Other,
}

pub(super) struct Calls {
    pub syntax: Syntax,
    pub tools: Tools,
    /// The words of each head, with its tool's index.
    heads: Vec<(usize, Vec<String>)>,
    state: State,
    /// In XML, the index of the tool that is being called, and whether it has an argument yet.
    current: (usize, bool),
}

impl Calls {
    pub fn new(syntax: Syntax, tools: Tools) -> Self {
        let heads = tools.list.iter().enumerate();
        let heads =
            heads.flat_map(|(at, tool)| syntax::heads(syntax, &tool.name).into_iter().map(move |head| (at, head)));
        Self { syntax, heads: heads.collect(), tools, state: State::Between(Search::default()), current: (0, false) }
    }

    pub fn head(&self, text: &str) -> Head {
        let compare = |(tool, words): &(usize, Vec<String>)| {
            let mut rest = text;
            for word in words {
                let trimmed = rest.trim_start_matches([' ', '\n']);
                if rest.len() - trimmed.len() > MAX_HEAD_SPACES {
                    return None;
                }
                match trimmed.strip_prefix(word) {
                    Some(after) => rest = after,
                    None => return word.starts_with(trimmed).then_some(Head::Partial),
                }
            }
            Some(Head::Whole(*tool))
        };
        self.heads.iter().find_map(compare).unwrap_or(Head::Other)
    }

    pub fn step(&mut self, c: char, pieces: &mut Vec<Piece>) {
        let object = || State::Object { depth: 0, in_string: false, is_escaped: false };
        match &mut self.state {
            State::Between(search) => match self.syntax {
                Syntax::Xml => self.state = State::Tag(c.into()),
                Syntax::MistralArgs if search.push(c, syntax::TOOL_CALLS, false).1 => {
                    self.state = State::Name(String::new());
                }
                _ if c == '{' => self.state = State::Head(c.into()),
                _ => {}
            },
            State::Head(held) => {
                let mut held = mem::take(held);
                held.push(c);
                self.state = match if c == ':' { self.head(&held) } else { Head::Partial } {
                    Head::Whole(tool) => {
                        pieces.push(Piece::Call(self.tools.list[tool].name.clone()));
                        object()
                    }
                    _ => State::Head(held),
                };
            }
            State::Name(name) if c == '[' => {
                pieces.push(Piece::Call(name.trim().into()));
                self.state = object();
            }
            State::Name(name) => name.push(c),
            State::Object { depth: 0, .. } if c != '{' => {}
            State::Object { depth, in_string, is_escaped } => {
                add(pieces, Piece::Arguments(c.into()));
                match c {
                    _ if *is_escaped => *is_escaped = false,
                    '\\' => *is_escaped = true,
                    '"' => *in_string = !*in_string,
                    '{' if !*in_string => *depth += 1,
                    '}' if !*in_string => *depth -= 1,
                    _ => {}
                }
                if *depth == 0 {
                    self.state = State::Between(Search::default());
                }
            }
            State::Tag(held) if c == '>' => {
                let tag = mem::take(held);
                self.tag(tag.trim_start(), pieces);
            }
            State::Tag(held) => held.push(c),
            State::Value(_, _, value @ None) => *value = Some(String::new()),
            State::Value(spelling, search, Some(value)) => {
                let (text, found) = search.push(c, PARAMETER_END, false);
                // Only a string can be sent before it is whole.
                let json = if let Spelling::Text = spelling {
                    let quoted = Json::from(text).to_string();
                    quoted[1..quoted.len() - usize::from(!found)].into()
                } else {
                    value.push_str(&text);
                    if found { spelling.to_json(value) } else { String::new() }
                };
                add(pieces, Piece::Arguments(json));
                if found {
                    self.state = State::Tag(String::new());
                }
            }
        }
    }

    /// `tag` lacks its `>`.
    fn tag(&mut self, tag: &str, pieces: &mut Vec<Piece>) {
        let (tool, has_arguments) = &mut self.current;
        if let Some(name) = tag.strip_prefix("<function=") {
            self.current = (self.tools.list.iter().position(|tool| tool.name == name).unwrap_or(0), false);
            pieces.extend([Piece::Call(name.into()), Piece::Arguments("{".into())]);
        } else if let Some(key) = tag.strip_prefix("<parameter=") {
            let tool = &self.tools.list[*tool];
            let spelling = Spelling::of(tool, key, self.tools.enforces(tool));
            let comma = if mem::replace(has_arguments, true) { ", " } else { "" };
            let quote = if let Spelling::Text = spelling { "\"" } else { "" };
            add(pieces, Piece::Arguments(format!("{comma}{}: {quote}", Json::from(key))));
            self.state = State::Value(spelling, Search::default(), None);
        } else if tag == "</function" {
            add(pieces, Piece::Arguments("}".into()));
        }
    }
}
