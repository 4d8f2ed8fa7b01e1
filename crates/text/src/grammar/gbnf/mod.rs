//! GBNF grammars as Lark.
//!
//! GBNF is matched a character at a time, and Lark a lexeme at a time. Masks are only fast with long lexemes, but the
//! greedy lexer may run one past the place where the grammar needs it to end. So each expression without recursion
//! starts as one lexeme, and those that could run on are split into their parts until none can.

mod parse;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use llguidance::{
    api::TopLevelGrammar,
    derivre::{ExprRef, RegexAst, RegexBuilder},
};
use regex_syntax::hir::ClassUnicode;

use super::{
    lark::{EMPTINESS_FUEL, Lark, class_pattern, regex, repeat},
    reason,
};
use crate::{Error, Result};
use parse::{Graph, Id, Node};

/// The pairs of lexemes that are looked at, over all rounds of splitting.
const MAX_PAIRS: usize = 2_000_000;

/// Whether a grammar is GBNF, and not Lark.
pub(super) fn is_gbnf(source: &str) -> bool {
    let is_name = |name: &str| name.trim().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    source.lines().any(|line| line.split_once("::=").is_some_and(|(name, _)| is_name(name)))
}

pub(super) fn translate(source: &str) -> Result<TopLevelGrammar> {
    let Graph { nodes, root } = parse::parse(source)?;
    let count = nodes.len();
    let mut grammar = Grammar {
        nodes,
        root,
        builder: RegexBuilder::new(),
        regexes: vec![None; count],
        is_lexeme: vec![false; count],
        pairs_left: MAX_PAIRS,
    };
    grammar.find_regexes(root, &mut vec![false; count])?;
    while grammar.split_greedy_lexemes()? {}
    let mut writer =
        Writer { grammar: &grammar, lark: Lark::default(), terminals: HashMap::new(), rules: HashMap::new() };
    let start = writer.symbol(root);
    Ok(writer.lark.finish(&start))
}

struct Grammar {
    nodes: Vec<Node>,
    root: Id,
    builder: RegexBuilder,
    /// The regular expression of each node that leads to no recursion.
    regexes: Vec<Option<ExprRef>>,
    /// Whether a node is matched as one lexeme, where a rule uses it.
    is_lexeme: Vec<bool>,
    pairs_left: usize,
}

/// For each node: whether it can be empty, the lexemes that can begin it, and those that can follow it.
struct Neighbours {
    nullable: Vec<bool>,
    first: Vec<BTreeSet<Id>>,
    follow: Vec<BTreeSet<Id>>,
}

impl Grammar {
    /// A node that is still being visited has no regular expression yet, so none that leads back to it gets one.
    fn find_regexes(&mut self, id: Id, visited: &mut [bool]) -> Result<()> {
        if std::mem::replace(&mut visited[id], true) {
            return Ok(());
        }
        let node = self.nodes[id].clone();
        for &child in node.children() {
            self.find_regexes(child, visited)?;
        }
        let parts = node.children().iter().map(|&child| self.regexes[child].map(RegexAst::ExprRef));
        let Some(mut parts) = parts.collect::<Option<Vec<_>>>() else { return Ok(()) };
        let expression = match node {
            Node::Character(class) => regex(class_pattern(&class)),
            Node::Sequence(_) => RegexAst::Concat(parts),
            Node::Choice(_) => RegexAst::Or(parts),
            Node::Repeat { least, most, .. } => {
                RegexAst::Repeat(Box::new(parts.remove(0)), least, most.unwrap_or(u32::MAX))
            }
        };
        self.regexes[id] = Some(self.builder.mk(&expression).map_err(|error| Error::new(reason(error)))?);
        self.is_lexeme[id] = true;
        Ok(())
    }

    /// The root and the nodes that rules use, parents mostly before their children.
    fn in_use(&self) -> Vec<Id> {
        let mut used = vec![self.root];
        let mut seen = BTreeSet::from([self.root]);
        let mut at = 0;
        while let Some(&id) = used.get(at) {
            if !self.is_lexeme[id] {
                used.extend(self.nodes[id].children().iter().filter(|&&child| seen.insert(child)));
            }
            at += 1;
        }
        used
    }

    fn is_nullable_lexeme(&self, id: Id) -> bool {
        self.regexes[id].is_some_and(|regex| self.builder.is_nullable(regex))
    }

    /// The FIRST and FOLLOW sets of parsing theory, grown until they stop changing.
    fn neighbours(&mut self, used: &[Id]) -> Result<Neighbours> {
        let count = self.nodes.len();
        let mut nullable = vec![false; count];
        let mut first = vec![BTreeSet::new(); count];
        let mut follow = vec![BTreeSet::new(); count];
        let mut total = 0;
        loop {
            for &id in used.iter().rev() {
                if self.is_lexeme[id] {
                    nullable[id] = self.is_nullable_lexeme(id);
                    first[id].insert(id);
                    continue;
                }
                let node = &self.nodes[id];
                let children = node.children();
                let solid = children.iter().position(|&child| !nullable[child]);
                let (is_nullable, leading) = match node {
                    Node::Choice(_) => (children.iter().any(|&child| nullable[child]), children),
                    Node::Repeat { least: 0, .. } => (true, children),
                    _ => (solid.is_none(), solid.map_or(children, |at| &children[..=at])),
                };
                nullable[id] = is_nullable;
                first[id] = leading.iter().flat_map(|&child| &first[child]).copied().collect();
            }
            for &id in used.iter().filter(|&&id| !self.is_lexeme[id]) {
                let node = &self.nodes[id];
                let mut next = follow[id].clone();
                for &child in node.children().iter().rev() {
                    if matches!(node, Node::Repeat { most: None | Some(2..), .. }) {
                        next.extend(&first[child]);
                    }
                    follow[child].extend(&next);
                    if matches!(node, Node::Sequence(_)) {
                        if !nullable[child] {
                            next.clear();
                        }
                        next.extend(&first[child]);
                    }
                }
            }
            let size = used.iter().map(|&id| usize::from(nullable[id]) + first[id].len() + follow[id].len()).sum();
            if std::mem::replace(&mut total, size) == size {
                return Ok(Neighbours { nullable, first, follow });
            }
            self.spend(size / 16)?;
        }
    }

    /// Splits each lexeme that could swallow a shorter one and the start of what follows that. Says whether any was.
    fn split_greedy_lexemes(&mut self) -> Result<bool> {
        let used = self.in_use();
        let neighbours = self.neighbours(&used)?;
        let places = self.places(&used, &neighbours)?;
        let mut rivals = HashMap::<Id, BTreeSet<Id>>::new();
        for place in &places {
            for &id in place.iter().filter(|&&id| !self.nodes[id].children().is_empty()) {
                rivals.entry(id).or_default().extend(place);
            }
        }
        let mut any_split = false;
        for (id, rivals) in rivals {
            if self.can_swallow(id, &rivals, &neighbours) {
                self.is_lexeme[id] = false;
                any_split = true;
            }
        }
        Ok(any_split)
    }

    /// The sets of lexemes that can be allowed at one place in a text: at its start, or after a lexeme. Two lexemes of one
    /// place may both match, and what follows either is then allowed.
    fn places(&mut self, used: &[Id], neighbours: &Neighbours) -> Result<Vec<BTreeSet<Id>>> {
        let lexemes: Vec<Id> = used.iter().copied().filter(|&id| self.is_lexeme[id]).collect();
        let initials: HashMap<Id, ClassUnicode> = lexemes.iter().map(|&id| (id, self.initials([id]))).collect();
        // Lexemes that may match the same text are in one group, and a group has one place after it.
        let mut groups: HashMap<Id, Id> = lexemes.iter().map(|&id| (id, id)).collect();
        loop {
            let mut after = BTreeMap::<Id, BTreeSet<Id>>::new();
            for id in &lexemes {
                after.entry(groups[id]).or_default().extend(&neighbours.follow[*id]);
            }
            let places: BTreeSet<_> = after.into_values().chain([neighbours.first[self.root].clone()]).collect();
            let mut has_merged = false;
            for place in &places {
                self.spend(place.len() * place.len())?;
                for (a, b) in place.iter().flat_map(|a| place.range(..a).map(move |b| (a, b))) {
                    let (kept, merged) = (groups[a], groups[b]);
                    if kept != merged && overlap(&initials[a], &initials[b]) {
                        groups.values_mut().filter(|group| **group == merged).for_each(|group| *group = kept);
                        has_merged = true;
                    }
                }
            }
            if !has_merged {
                return Ok(places.into_iter().collect());
            }
        }
    }

    /// Whether a match of `long` can begin with a whole rival, and go on with a character that can follow the rival.
    fn can_swallow(&self, long: Id, rivals: &BTreeSet<Id>, neighbours: &Neighbours) -> bool {
        let expression = |id: Id| self.regexes[id].map_or(RegexAst::NoMatch, RegexAst::ExprRef);
        let overruns = rivals.iter().map(|&rival| {
            let next = self.initials(neighbours.follow[rival].iter().copied());
            let whole = match neighbours.nullable[rival] {
                true => RegexAst::And(vec![expression(rival), regex("(?s:.+)")]),
                false => expression(rival),
            };
            RegexAst::Concat(vec![whole, regex(class_pattern(&next))])
        });
        let overrun = RegexAst::Concat(vec![RegexAst::Or(overruns.collect()), regex("(?s:.*)")]);
        let mut builder = self.builder.clone();
        let both = builder.mk(&RegexAst::And(vec![expression(long), overrun]));
        let both = both.and_then(|both| builder.into_regex_limited(both, 10 * EMPTINESS_FUEL));
        // Where that is too costly to decide, splitting is the safe choice.
        !both.is_ok_and(|mut both| both.always_empty())
    }

    /// The characters that can begin any of these lexemes.
    fn initials(&self, lexemes: impl IntoIterator<Item = Id>) -> ClassUnicode {
        let mut characters = ClassUnicode::empty();
        let mut seen = BTreeSet::new();
        let mut waiting = Vec::from_iter(lexemes);
        while let Some(id) = waiting.pop() {
            let node = &self.nodes[id];
            if let Node::Character(class) = node {
                characters.union(class);
            }
            for &child in node.children() {
                waiting.extend(seen.insert(child).then_some(child));
                if matches!(node, Node::Sequence(_)) && !self.is_nullable_lexeme(child) {
                    break;
                }
            }
        }
        characters
    }

    fn spend(&mut self, pairs: usize) -> Result<()> {
        ensure!(pairs <= self.pairs_left, "the GBNF grammar is too intricate; simplify it, or write it in Lark");
        self.pairs_left -= pairs;
        Ok(())
    }
}

fn overlap(a: &ClassUnicode, b: &ClassUnicode) -> bool {
    let mut both = a.clone();
    both.intersect(b);
    !both.ranges().is_empty()
}

struct Writer<'a> {
    grammar: &'a Grammar,
    lark: Lark,
    terminals: HashMap<Id, String>,
    rules: HashMap<Id, String>,
}

impl Writer<'_> {
    /// What stands for a node in a rule.
    fn symbol(&mut self, id: Id) -> String {
        if self.grammar.is_lexeme[id] {
            return self.terminal(id);
        }
        if let Some(name) = self.rules.get(&id) {
            return name.clone();
        }
        let name = self.lark.name();
        self.rules.insert(id, name.clone());
        let body = self.expression(id, Self::symbol);
        self.lark.define(&name, &[body]);
        name
    }

    fn terminal(&mut self, id: Id) -> String {
        if !self.terminals.contains_key(&id) {
            let definition = self.expression(id, Self::terminal);
            self.terminals.insert(id, self.lark.terminal_of(definition));
        }
        self.terminals[&id].clone()
    }

    fn expression(&mut self, id: Id, child: fn(&mut Self, Id) -> String) -> String {
        let node = &self.grammar.nodes[id];
        let parts: Vec<String> = node.children().iter().map(|&id| child(self, id)).collect();
        match node {
            Node::Character(class) => format!("/{}/", class_pattern(class)),
            Node::Sequence(_) if parts.is_empty() => r#""""#.into(),
            Node::Sequence(_) => parts.join(" "),
            Node::Choice(_) => parts.join(" | "),
            Node::Repeat { least, most, .. } => repeat(&parts[0], *least, *most),
        }
    }
}
