//! A GBNF grammar as a graph of expressions.

use regex_syntax::hir::ClassUnicode;

use crate::schema::CountRange;

/// An expression's index in [`Graph::nodes`].
pub(super) type NodeId = usize;

pub(super) enum Node {
    /// One character of a class.
    Character(ClassUnicode),
    /// With no children, this is the empty text.
    Sequence(Vec<NodeId>),
    Choice(Vec<NodeId>),
    Repeat {
        inner: NodeId,
        count: CountRange,
    },
}

impl Node {
    pub fn children(&self) -> &[NodeId] {
        match self {
            Self::Character(_) => &[],
            Self::Sequence(children) | Self::Choice(children) => children,
            Self::Repeat { inner, .. } => std::slice::from_ref(inner),
        }
    }
}

/// Every use of a rule refers to the rule's one node, so a recursive grammar has cycles.
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    pub root: NodeId,
}
