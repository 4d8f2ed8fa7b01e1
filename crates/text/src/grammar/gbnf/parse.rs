//! Reading llama.cpp's GBNF into a graph of expressions.

use std::collections::HashMap;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::graph::{Graph, Node, NodeId};
use crate::{Error, Result, excerpt, schema::CountRange};

/// How deep brackets may nest.
const MAX_BRACKETS: usize = 30;

pub(super) fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-' || c == '_'
}

pub(super) fn parse(source: &str) -> Result<Graph> {
    let mut parser = GbnfParser { rest: source, nodes: Vec::new(), rules: HashMap::new() };
    let root = parser.rule("root");
    parser.definitions().map_err(|problem| {
        let line = 1 + source[..source.len() - parser.rest.len()].matches('\n').count();
        Error::new(format!("the GBNF grammar is malformed: at line {line}, {problem}"))
    })?;
    let undefined = parser.rules.iter().filter(|&(_, &id)| parser.nodes[id].children().is_empty());
    if let Some(name) = undefined.map(|(name, _)| name).min() {
        return Err(Error::new(format!("the GBNF grammar is malformed: it does not define `{}`", excerpt(name))));
    }
    Ok(Graph { nodes: parser.nodes, root })
}

/// A recursive-descent parser. Its errors are phrases, to which [`parse`] adds the line.
struct GbnfParser<'a> {
    /// The source that has not been read.
    rest: &'a str,
    nodes: Vec<Node>,
    /// Each rule is a choice, which is empty until the rule is defined.
    rules: HashMap<&'a str, NodeId>,
}

impl<'a> GbnfParser<'a> {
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

    /// Sequences separated by `|`, within `depth` brackets.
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

    /// A string, a class, a group in brackets or a rule's name. `None` at the end of a sequence.
    fn atom(&mut self, depth: usize) -> Result<Option<NodeId>, String> {
        self.skip_space();
        let before = self.rest;
        let id = if self.eat("\"") {
            self.literal()?
        } else if self.eat("[") {
            let class = self.class()?;
            self.add(Node::Character(class))
        } else if self.eat(".") {
            self.add_range('\0', char::MAX)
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

    /// A string in quotes, after its opening one.
    fn literal(&mut self) -> Result<NodeId, String> {
        let mut characters = Vec::new();
        while !self.eat_char('"') {
            let c = self.character()?;
            characters.push(self.add_range(c, c));
        }
        Ok(self.add(Node::Sequence(characters)))
    }

    /// Wraps an atom in the repetitions that follow it.
    fn repeated(&mut self, mut inner: NodeId) -> Result<NodeId, String> {
        loop {
            let count = if self.eat("*") {
                CountRange::ANY
            } else if self.eat("+") {
                CountRange { min: 1, max: None }
            } else if self.eat("?") {
                CountRange { min: 0, max: Some(1) }
            } else if self.eat("{") {
                self.count_range().ok_or("a repetition must be `{m}`, `{m,}` or `{m,n}`, with m at most n")?
            } else {
                return Ok(inner);
            };
            inner = match count.max {
                Some(0) => self.add(Node::Sequence(Vec::new())),
                _ => self.add(Node::Repeat { inner, count }),
            };
        }
    }

    /// The bounds of a repetition, after its `{`.
    fn count_range(&mut self) -> Option<CountRange> {
        let (bounds, rest) = self.rest.split_once('}')?;
        let (min, max) = bounds.split_once(',').unwrap_or((bounds, bounds));
        let min = min.trim().parse().ok()?;
        let max = if max.trim().is_empty() { None } else { Some(max.trim().parse().ok()?) };
        self.rest = rest;
        let count = CountRange { min, max };
        (!count.is_empty()).then_some(count)
    }

    /// A class of characters, after its `[`.
    fn class(&mut self) -> Result<ClassUnicode, String> {
        let is_negated = self.eat_char('^');
        let mut ranges = Vec::new();
        while !self.eat_char(']') {
            let first = self.character()?;
            let last = if !self.rest.starts_with("-]") && self.eat_char('-') { self.character()? } else { first };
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

    /// A character of a string or a class, which may be escaped.
    fn character(&mut self) -> Result<char, String> {
        Ok(match self.next_char()? {
            '\\' => match self.next_char()? {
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

    fn next_char(&mut self) -> Result<char, String> {
        let c = self.rest.chars().next().ok_or("a string or a class of characters is not closed")?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    /// A rule's name. It is empty if none comes next.
    fn name(&mut self) -> &'a str {
        let end = self.rest.find(|c| !is_name_char(c)).unwrap_or(self.rest.len());
        let (name, rest) = self.rest.split_at(end);
        self.rest = rest;
        name
    }

    /// Takes the very next character if it is this one.
    fn eat_char(&mut self, c: char) -> bool {
        let Some(rest) = self.rest.strip_prefix(c) else { return false };
        self.rest = rest;
        true
    }

    /// Takes a symbol if it comes next, after any white space and comments.
    fn eat(&mut self, symbol: &str) -> bool {
        self.skip_space();
        let Some(rest) = self.rest.strip_prefix(symbol) else { return false };
        self.rest = rest;
        true
    }

    /// Skips white space and comments.
    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once(['\n', '\r']).map_or("", |(_, rest)| rest).trim_start();
        }
    }

    fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Adds a node for one character from `first` to `last`.
    fn add_range(&mut self, first: char, last: char) -> NodeId {
        self.add(Node::Character(ClassUnicode::new([ClassUnicodeRange::new(first, last)])))
    }

    /// The node of a rule, which is added when the rule is first mentioned.
    fn rule(&mut self, name: &'a str) -> NodeId {
        if let Some(&id) = self.rules.get(name) {
            return id;
        }
        let id = self.add(Node::Choice(Vec::new()));
        self.rules.insert(name, id);
        id
    }
}
