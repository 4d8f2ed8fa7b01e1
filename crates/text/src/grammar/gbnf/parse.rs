//! Reading llama.cpp's GBNF into a graph of expressions.

use std::collections::HashMap;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use crate::{Error, Result, brief};

const MAX_BRACKETS: usize = 30;

/// An expression's index in [`Graph::nodes`].
pub(super) type Id = usize;

#[derive(Clone)]
pub(super) enum Node {
    /// One character of a class.
    Character(ClassUnicode),
    Sequence(Vec<Id>),
    Choice(Vec<Id>),
    Repeat {
        inner: Id,
        least: u32,
        most: Option<u32>,
    },
}

impl Node {
    pub fn children(&self) -> &[Id] {
        match self {
            Self::Character(_) => &[],
            Self::Sequence(children) | Self::Choice(children) => children,
            Self::Repeat { inner, .. } => std::slice::from_ref(inner),
        }
    }
}

/// A use of a rule is its own node, so a recursive grammar has cycles.
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    pub root: Id,
}

pub(super) fn parse(source: &str) -> Result<Graph> {
    let mut parser = Parser { rest: source, nodes: Vec::new(), rules: HashMap::new() };
    let root = parser.rule("root");
    parser.definitions().map_err(|problem| {
        let line = 1 + source[..source.len() - parser.rest.len()].matches('\n').count();
        Error::new(format!("the GBNF grammar is malformed: at line {line}, {problem}"))
    })?;
    let undefined = parser.rules.iter().filter(|&(_, &id)| parser.nodes[id].children().is_empty());
    if let Some(name) = undefined.map(|(name, _)| name).min() {
        return Err(Error::new(format!("the GBNF grammar is malformed: it does not define `{}`", brief(name))));
    }
    Ok(Graph { nodes: parser.nodes, root })
}

struct Parser<'a> {
    rest: &'a str,
    nodes: Vec<Node>,
    /// Each rule is a choice, which is empty until the rule is defined.
    rules: HashMap<&'a str, Id>,
}

impl<'a> Parser<'a> {
    fn definitions(&mut self) -> Result<(), String> {
        self.skip_space();
        while !self.rest.is_empty() {
            let name = self.name();
            if name.is_empty() || !self.eat("::=") {
                return Err("a rule must begin with `name ::=`".into());
            }
            let id = self.rule(name);
            self.nodes[id] = self.choice(0)?;
        }
        Ok(())
    }

    fn choice(&mut self, depth: usize) -> Result<Node, String> {
        if depth > MAX_BRACKETS {
            return Err(format!("brackets nest over {MAX_BRACKETS} levels deep"));
        }
        let mut options = Vec::new();
        loop {
            let mut parts = Vec::new();
            while let Some(atom) = self.atom(depth)? {
                parts.push(self.repeated(atom)?);
            }
            options.push(self.add(Node::Sequence(parts)));
            if !self.eat("|") {
                return Ok(Node::Choice(options));
            }
        }
    }

    /// `None` at the end of a sequence.
    fn atom(&mut self, depth: usize) -> Result<Option<Id>, String> {
        self.skip_space();
        let before = self.rest;
        let id = if self.eat("\"") {
            let mut characters = Vec::new();
            while !self.take('"') {
                let character = self.character()?;
                characters
                    .push(self.add(Node::Character(ClassUnicode::new([ClassUnicodeRange::new(character, character)]))));
            }
            self.add(Node::Sequence(characters))
        } else if self.eat("[") {
            let class = self.class()?;
            self.add(Node::Character(class))
        } else if self.eat(".") {
            self.add(Node::Character(ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)])))
        } else if self.eat("(") {
            let group = self.choice(depth + 1)?;
            if !self.eat(")") {
                return Err("a `(` is not closed".into());
            }
            self.add(group)
        } else if self.rest.starts_with(['<', '!']) {
            return Err("a token such as <think> cannot be named; write its text in quotes".into());
        } else {
            let name = self.name();
            // A name before `::=` begins the next rule.
            if name.is_empty() || self.eat("::=") {
                self.rest = before;
                return Ok(None);
            }
            self.rule(name)
        };
        Ok(Some(id))
    }

    fn repeated(&mut self, mut inner: Id) -> Result<Id, String> {
        loop {
            let (least, most) = if self.eat("*") {
                (0, None)
            } else if self.eat("+") {
                (1, None)
            } else if self.eat("?") {
                (0, Some(1))
            } else if self.eat("{") {
                self.counts().ok_or("a repetition must be `{m}`, `{m,}` or `{m,n}`, with m at most n")?
            } else {
                return Ok(inner);
            };
            inner = match most {
                Some(0) => self.add(Node::Sequence(Vec::new())),
                _ => self.add(Node::Repeat { inner, least, most }),
            };
        }
    }

    fn counts(&mut self) -> Option<(u32, Option<u32>)> {
        let (counts, rest) = self.rest.split_once('}')?;
        let (least, most) = counts.split_once(',').unwrap_or((counts, counts));
        let least = least.trim().parse().ok()?;
        let most = if most.trim().is_empty() { None } else { Some(most.trim().parse().ok()?) };
        self.rest = rest;
        most.is_none_or(|most| least <= most).then_some((least, most))
    }

    /// A class of characters, after its `[`.
    fn class(&mut self) -> Result<ClassUnicode, String> {
        let is_negated = self.take('^');
        let mut ranges = Vec::new();
        while !self.take(']') {
            let first = self.character()?;
            let last = if !self.rest.starts_with("-]") && self.take('-') { self.character()? } else { first };
            if last < first {
                return Err("a range of characters runs backwards".into());
            }
            ranges.push(ClassUnicodeRange::new(first, last));
        }
        let mut class = ClassUnicode::new(ranges);
        if is_negated {
            class.negate();
        }
        Ok(class)
    }

    /// A character of a string or a class.
    fn character(&mut self) -> Result<char, String> {
        Ok(match self.next()? {
            '\\' => match self.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'x' => self.hexadecimal(2)?,
                'u' => self.hexadecimal(4)?,
                'U' => self.hexadecimal(8)?,
                other if other.is_ascii_punctuation() => other,
                other => return Err(format!("`\\{}` is no escape", other.escape_debug())),
            },
            other => other,
        })
    }

    fn hexadecimal(&mut self, digits: usize) -> Result<char, String> {
        let code = self.rest.get(..digits).and_then(|code| u32::from_str_radix(code, 16).ok());
        let character = code.and_then(char::from_u32).ok_or(format!("an escape needs {digits} hexadecimal digits"))?;
        self.rest = &self.rest[digits..];
        Ok(character)
    }

    fn next(&mut self) -> Result<char, String> {
        let character = self.rest.chars().next().ok_or("a string or a class of characters is not closed")?;
        self.take(character);
        Ok(character)
    }

    fn name(&mut self) -> &'a str {
        let end = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
        let (name, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest;
        name
    }

    /// Takes the very next character if it is this one.
    fn take(&mut self, character: char) -> bool {
        self.rest.strip_prefix(character).map(|rest| self.rest = rest).is_some()
    }

    /// Takes a word if it comes next, after any white space and comments.
    fn eat(&mut self, word: &str) -> bool {
        self.skip_space();
        self.rest.strip_prefix(word).map(|rest| self.rest = rest).is_some()
    }

    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once(['\n', '\r']).map_or("", |(_, rest)| rest).trim_start();
        }
    }

    fn add(&mut self, node: Node) -> Id {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn rule(&mut self, name: &'a str) -> Id {
        let known = self.rules.get(name).copied();
        let id = known.unwrap_or_else(|| self.add(Node::Choice(Vec::new())));
        self.rules.insert(name, id);
        id
    }
}
