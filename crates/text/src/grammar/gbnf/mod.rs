//! Translating llama.cpp's GBNF grammars to Lark.
//!
//! GBNF is matched a character at a time, and Lark a lexeme at a time. So `parse` reads the grammar into a `graph`,
//! `lexemes` chooses which of its nodes are lexemes, and this file writes those as terminals and the others as rules.

mod graph;
mod lexemes;
mod parse;

use std::collections::HashMap;

use llguidance::api::TopLevelGrammar;

use super::lark::{Lark, class_pattern, quote, repeat};
use crate::Result;
use graph::{Graph, Node, NodeId};

/// Whether a grammar is GBNF, and not Lark: some line starts with `name ::=`.
pub(super) fn is_gbnf(source: &str) -> bool {
    let is_name = |text: &str| text.trim().chars().all(parse::is_name_char);
    source.lines().any(|line| line.split_once("::=").is_some_and(|(before, _)| is_name(before)))
}

pub(super) fn translate(source: &str) -> Result<TopLevelGrammar> {
    let graph = parse::parse(source)?;
    let mut writer = LarkWriter {
        graph: &graph,
        is_lexeme: lexemes::choose(&graph)?,
        lark: Lark::default(),
        terminals: HashMap::new(),
        rules: HashMap::new(),
    };
    let start = writer.symbol(graph.root);
    Ok(writer.lark.to_grammar(&start))
}

struct LarkWriter<'a> {
    graph: &'a Graph,
    /// Indexed by node.
    is_lexeme: Vec<bool>,
    lark: Lark,
    /// The names of the nodes that have been written as terminals.
    terminals: HashMap<NodeId, String>,
    /// The names of the nodes that have been written as rules.
    rules: HashMap<NodeId, String>,
}

impl LarkWriter<'_> {
    /// The name that stands for a node in a rule.
    fn symbol(&mut self, id: NodeId) -> String {
        if self.is_lexeme[id] {
            return self.terminal(id);
        }
        if let Some(name) = self.rules.get(&id) {
            return name.clone();
        }
        // The name is known before the rule is written, since the rule may be recursive.
        let name = self.lark.new_rule_name();
        self.rules.insert(id, name.clone());
        let body = self.expression(id, Self::symbol);
        self.lark.define(&name, &[body]);
        name
    }

    /// The name of a node as a terminal. All within a terminal is one too.
    fn terminal(&mut self, id: NodeId) -> String {
        if let Some(name) = self.terminals.get(&id) {
            return name.clone();
        }
        let definition = self.expression(id, Self::terminal);
        let name = self.lark.define_terminal(definition);
        self.terminals.insert(id, name.clone());
        name
    }

    fn expression(&mut self, id: NodeId, write_child: fn(&mut Self, NodeId) -> String) -> String {
        let node = &self.graph.nodes[id];
        let children: Vec<String> = node.children().iter().map(|&child| write_child(self, child)).collect();
        match node {
            Node::Character(class) => format!("/{}/", class_pattern(class)),
            Node::Sequence(_) if children.is_empty() => quote(""),
            Node::Sequence(_) => children.join(" "),
            Node::Choice(_) => children.join(" | "),
            Node::Repeat { count, .. } => repeat(&children[0], *count),
        }
    }
}
