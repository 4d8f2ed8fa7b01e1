//! Choosing which expressions of a GBNF grammar are matched as one lexeme.
//!
//! Token masks are only fast with long lexemes, but the greedy lexer may run one past the place where the grammar needs
//! it to end. In `[a-z]+ "s"`, a lexeme for `[a-z]+` would swallow the `s`. So each expression without recursion starts
//! as one lexeme, and those that could run on are split into their parts until none can.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};
use lowbeam_error::ensure;
use regex_syntax::hir::ClassUnicode;

use super::graph::{Graph, Node, NodeId};
use crate::{
    Error, Result,
    grammar::{
        describe_error,
        lark::{EMPTINESS_FUEL, class_pattern, regex, repeat_regex},
    },
};

/// The limit on all rounds of splitting together. A unit is one pair of lexemes that is looked at.
const MAX_WORK: usize = 2_000_000;
/// How many entries of the FIRST and FOLLOW sets cost one unit of work, in each pass over them.
const SET_ENTRIES_PER_UNIT: usize = 16;
/// The work that goes into proving that a lexeme cannot run on, in derivre's units.
const OVERRUN_FUEL: u64 = 10 * EMPTINESS_FUEL;

type LexemeSet = BTreeSet<NodeId>;

/// For each node, whether it is matched as one lexeme where a rule uses it.
pub(super) fn choose(graph: &Graph) -> Result<Vec<bool>> {
    let node_count = graph.nodes.len();
    let mut splitter = Splitter {
        graph,
        builder: RegexBuilder::new(),
        regexes: vec![None; node_count],
        is_lexeme: vec![false; node_count],
        work_left: MAX_WORK,
    };
    splitter.build_regexes(graph.root, &mut vec![false; node_count])?;
    while splitter.split_greedy_lexemes()? {}
    Ok(splitter.is_lexeme)
}

struct Splitter<'a> {
    graph: &'a Graph,
    builder: RegexBuilder,
    /// The regular expression of each node that leads to no recursion.
    regexes: Vec<Option<ExprRef>>,
    is_lexeme: Vec<bool>,
    work_left: usize,
}

/// The FIRST and FOLLOW sets of parsing theory, indexed by node.
struct FirstFollow {
    /// Whether the node can match the empty text.
    nullable: Vec<bool>,
    /// The lexemes that can begin it.
    first: Vec<LexemeSet>,
    /// The lexemes that can come after it.
    follow: Vec<LexemeSet>,
}

impl FirstFollow {
    /// Works out `nullable` and `first` of a node that is no lexeme, from those of its children.
    fn update_first(&mut self, id: NodeId, node: &Node) {
        let children = node.children();
        let mut leading_children = children;
        self.nullable[id] = match node {
            Node::Choice(_) => children.iter().any(|&child| self.nullable[child]),
            Node::Repeat { count, .. } if count.min == 0 => true,
            _ => match children.iter().position(|&child| !self.nullable[child]) {
                Some(first_not_nullable) => {
                    leading_children = &children[..=first_not_nullable];
                    false
                }
                None => true,
            },
        };
        self.first[id] = leading_children.iter().flat_map(|&child| &self.first[child]).copied().collect();
    }

    /// Adds to `follow` of each child of a node that is no lexeme.
    fn update_follow(&mut self, id: NodeId, node: &Node) {
        let may_repeat = matches!(node, Node::Repeat { count, .. } if count.max.is_none_or(|max| max > 1));
        let mut following = self.follow[id].clone();
        for &child in node.children().iter().rev() {
            if may_repeat {
                following.extend(&self.first[child]);
            }
            self.follow[child].extend(&following);
            if matches!(node, Node::Sequence(_)) {
                if !self.nullable[child] {
                    following.clear();
                }
                following.extend(&self.first[child]);
            }
        }
    }

    /// A measure that grows whenever anything changes.
    fn entry_count(&self, ids: &[NodeId]) -> usize {
        let nullable_count = ids.iter().filter(|&&id| self.nullable[id]).count();
        nullable_count + ids.iter().map(|&id| self.first[id].len() + self.follow[id].len()).sum::<usize>()
    }
}

impl Splitter<'_> {
    /// Makes a lexeme of every node from `id` down that leads to no recursion. A node that is still being visited has
    /// no regular expression yet, so none that leads back to it gets one.
    fn build_regexes(&mut self, id: NodeId, visited: &mut [bool]) -> Result<()> {
        if visited[id] {
            return Ok(());
        }
        visited[id] = true;
        let node = &self.graph.nodes[id];
        for &child in node.children() {
            self.build_regexes(child, visited)?;
        }
        let parts = node.children().iter().map(|&child| self.regexes[child].map(RegexAst::ExprRef));
        let Some(mut parts) = parts.collect::<Option<Vec<_>>>() else { return Ok(()) };
        let expression = match node {
            Node::Character(class) => regex(class_pattern(class)),
            Node::Sequence(_) => RegexAst::Concat(parts),
            Node::Choice(_) => RegexAst::Or(parts),
            Node::Repeat { count, .. } => repeat_regex(parts.remove(0), *count),
        };
        self.regexes[id] = Some(self.builder.mk(&expression).map_err(|error| Error::new(describe_error(error)))?);
        self.is_lexeme[id] = true;
        Ok(())
    }

    /// Splits each lexeme that could swallow a shorter one and the start of what follows that. Returns whether any was.
    fn split_greedy_lexemes(&mut self) -> Result<bool> {
        let used = self.used_nodes();
        let sets = self.first_and_follow(&used)?;
        // A lexeme's rivals are those that are allowed in the same place as it, and include itself.
        let mut rivals = HashMap::<NodeId, LexemeSet>::new();
        for allowed in &self.allowed_sets(&used, &sets)? {
            for &id in allowed {
                let can_split = !self.graph.nodes[id].children().is_empty();
                if can_split {
                    rivals.entry(id).or_default().extend(allowed);
                }
            }
        }
        let mut has_split = false;
        for (id, rivals) in rivals {
            if self.can_swallow(id, &rivals, &sets) {
                self.is_lexeme[id] = false;
                has_split = true;
            }
        }
        Ok(has_split)
    }

    /// The root and the nodes that rules use, breadth first.
    fn used_nodes(&self) -> Vec<NodeId> {
        let mut used = vec![self.graph.root];
        let mut seen = BTreeSet::from([self.graph.root]);
        let mut next = 0;
        while let Some(&id) = used.get(next) {
            if !self.is_lexeme[id] {
                used.extend(self.graph.nodes[id].children().iter().filter(|&&child| seen.insert(child)));
            }
            next += 1;
        }
        used
    }

    fn has_nullable_regex(&self, id: NodeId) -> bool {
        self.regexes[id].is_some_and(|regex| self.builder.is_nullable(regex))
    }

    /// Grows the sets until they stop changing.
    fn first_and_follow(&mut self, used: &[NodeId]) -> Result<FirstFollow> {
        let nodes = &self.graph.nodes;
        let mut sets = FirstFollow {
            nullable: vec![false; nodes.len()],
            first: vec![LexemeSet::new(); nodes.len()],
            follow: vec![LexemeSet::new(); nodes.len()],
        };
        let mut previous_count = 0;
        loop {
            for &id in used.iter().rev() {
                if self.is_lexeme[id] {
                    sets.nullable[id] = self.has_nullable_regex(id);
                    sets.first[id].insert(id);
                } else {
                    sets.update_first(id, &nodes[id]);
                }
            }
            for &id in used.iter().filter(|&&id| !self.is_lexeme[id]) {
                sets.update_follow(id, &nodes[id]);
            }
            let count = sets.entry_count(used);
            if count == previous_count {
                return Ok(sets);
            }
            previous_count = count;
            self.spend(count / SET_ENTRIES_PER_UNIT)?;
        }
    }

    /// The sets of lexemes that can be allowed at one place in a text: at its start, or after a lexeme. Two lexemes of
    /// one set may both match, and what follows either is then allowed.
    fn allowed_sets(&mut self, used: &[NodeId], sets: &FirstFollow) -> Result<BTreeSet<LexemeSet>> {
        let lexemes: Vec<NodeId> = used.iter().copied().filter(|&id| self.is_lexeme[id]).collect();
        let first_chars: HashMap<NodeId, ClassUnicode> =
            lexemes.iter().map(|&id| (id, self.first_chars([id]))).collect();
        // Lexemes that may match the same text are merged into one group, which is named by one of them.
        let mut group_of: HashMap<NodeId, NodeId> = lexemes.iter().map(|&id| (id, id)).collect();
        loop {
            let mut after_group = BTreeMap::<NodeId, LexemeSet>::new();
            for id in &lexemes {
                after_group.entry(group_of[id]).or_default().extend(&sets.follow[*id]);
            }
            let mut allowed_sets: BTreeSet<LexemeSet> = after_group.into_values().collect();
            allowed_sets.insert(sets.first[self.graph.root].clone());

            let mut has_merged = false;
            for allowed in &allowed_sets {
                self.spend(allowed.len() * allowed.len())?;
                has_merged |= merge_overlapping_groups(allowed, &first_chars, &mut group_of);
            }
            if !has_merged {
                return Ok(allowed_sets);
            }
        }
    }

    /// Whether a match of `lexeme` can begin with a whole rival, and go on with a character that can follow the rival.
    fn can_swallow(&self, lexeme: NodeId, rivals: &LexemeSet, sets: &FirstFollow) -> bool {
        let expression = |id: NodeId| self.regexes[id].map_or(RegexAst::NoMatch, RegexAst::ExprRef);
        let mut overruns = Vec::new();
        for &rival in rivals {
            let mut whole_rival = expression(rival);
            // The lexer never makes an empty lexeme.
            if sets.nullable[rival] {
                whole_rival = RegexAst::And(vec![whole_rival, regex("(?s:.+)")]);
            }
            let next_chars = self.first_chars(sets.follow[rival].iter().copied());
            overruns.push(RegexAst::Concat(vec![whole_rival, regex(class_pattern(&next_chars))]));
        }
        let starts_with_overrun = RegexAst::Concat(vec![RegexAst::Or(overruns), regex("(?s:.*)")]);
        let mut builder = self.builder.clone();
        let swallowing = builder
            .mk(&RegexAst::And(vec![expression(lexeme), starts_with_overrun]))
            .and_then(|built| builder.into_regex_limited(built, OVERRUN_FUEL));
        // Where that is too costly to decide, splitting is the safe choice.
        !swallowing.is_ok_and(|mut regex| regex.always_empty())
    }

    /// The characters that can begin any of these lexemes.
    fn first_chars(&self, lexemes: impl IntoIterator<Item = NodeId>) -> ClassUnicode {
        let mut characters = ClassUnicode::empty();
        let mut seen = BTreeSet::new();
        let mut to_visit = Vec::from_iter(lexemes);
        while let Some(id) = to_visit.pop() {
            let node = &self.graph.nodes[id];
            if let Node::Character(class) = node {
                characters.union(class);
            }
            for &child in node.children() {
                if seen.insert(child) {
                    to_visit.push(child);
                }
                if matches!(node, Node::Sequence(_)) && !self.has_nullable_regex(child) {
                    break;
                }
            }
        }
        characters
    }

    fn spend(&mut self, work: usize) -> Result<()> {
        ensure!(work <= self.work_left, "the GBNF grammar is too intricate; simplify it, or write it in Lark");
        self.work_left -= work;
        Ok(())
    }
}

/// Merges the groups of any two `lexemes` that can begin with the same character. Returns whether any were.
fn merge_overlapping_groups(
    lexemes: &LexemeSet,
    first_chars: &HashMap<NodeId, ClassUnicode>,
    group_of: &mut HashMap<NodeId, NodeId>,
) -> bool {
    let mut has_merged = false;
    for a in lexemes {
        for b in lexemes.range(..a) {
            let surviving_group = group_of[a];
            let absorbed_group = group_of[b];
            if surviving_group != absorbed_group && overlap(&first_chars[a], &first_chars[b]) {
                for group in group_of.values_mut().filter(|group| **group == absorbed_group) {
                    *group = surviving_group;
                }
                has_merged = true;
            }
        }
    }
    has_merged
}

fn overlap(a: &ClassUnicode, b: &ClassUnicode) -> bool {
    let mut both = a.clone();
    both.intersect(b);
    !both.ranges().is_empty()
}
