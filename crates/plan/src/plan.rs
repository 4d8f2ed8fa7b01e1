//! A model as a list of ops over numbered values.

use crate::{Index, Op, Result, share::Share};
use lowbeam_codec::Matrix;

/// The result of the node with this number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WeightId(pub usize);

/// Which of a step's rows a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    Tokens,
    /// Those whose logits are wanted.
    Outputs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rows: Rows,
    /// For a routed value, the number of consecutive rows that each token has: one a chosen expert.
    pub choices: Option<usize>,
    pub width: usize,
}

impl Shape {
    /// The rows of this value in a step of so many tokens and outputs.
    pub fn row_count(&self, tokens: usize, outputs: usize) -> usize {
        self.choices.unwrap_or(1) * if self.rows == Rows::Tokens { tokens } else { outputs }
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub shape: Shape,
}

/// The ops after the model's logits, which guess the tokens after the next. Only drafting steps run them.
#[derive(Clone, Copy, Debug)]
pub struct DraftHead {
    /// The model's logits.
    pub after: Value,
    /// What its `Recall` reads after a step of the model, and after one of its own.
    pub recalled: Value,
    pub carried: Value,
}

/// A checked list of ops in running order, made by a [`Builder`](crate::Builder).
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) nodes: Vec<Node>,
    pub(crate) weights: Vec<Matrix>,
    pub(crate) byte_cache: bool,
    pub(crate) head: Option<DraftHead>,
    pub(crate) share: Share,
}

impl Plan {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn weights(&self) -> &[Matrix] {
        &self.weights
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.nodes[value.0].shape
    }

    /// The model's logits.
    pub fn output(&self) -> Value {
        self.logits(false)
    }

    pub fn logits(&self, drafting: bool) -> Value {
        self.head.filter(|_| !drafting).map_or(Value(self.nodes.len() - 1), |head| head.after)
    }

    pub fn draft_head(&self) -> Option<DraftHead> {
        self.head
    }

    /// Whether a step of this kind makes the value.
    pub fn runs(&self, value: Value, drafting: bool) -> bool {
        (value > self.output()) == drafting
    }

    /// Makes attention round each key and value to whole 127ths of its greatest magnitude, and so keep a byte a number.
    pub fn with_byte_cache(self, byte_cache: bool) -> Self {
        Self { byte_cache, ..self }
    }

    pub fn has_byte_cache(&self) -> bool {
        self.byte_cache
    }

    /// The number of logits in a row.
    pub fn output_width(&self) -> usize {
        self.shape(self.output()).width
    }

    /// The rows of the smallest table looked up by `index`: the bound on token ids, or on positions.
    pub fn table_rows(&self, index: Index) -> Option<usize> {
        let rows = |op: &Op| match *op {
            Op::Embed { table, index: by, .. } if by == index => Some(self.weights[table.0].rows()),
            _ => None,
        };
        self.ops().filter_map(rows).min()
    }

    /// Whether some layer attends to every position, and so needs full pages.
    pub fn has_full_attention(&self) -> bool {
        self.ops().any(|op| matches!(op, Op::Attention { attention, .. } if attention.window.is_none()))
    }

    /// The widest sliding window, if some layer has one and so needs window pages.
    pub fn window(&self) -> Option<usize> {
        self.ops().filter_map(|op| if let Op::Attention { attention, .. } = op { attention.window } else { None }).max()
    }

    /// Whether a sequence has recurrent state, which cannot be cut back.
    pub fn is_recurrent(&self) -> bool {
        self.ops().any(|op| matches!(op, Op::Conv { .. } | Op::Delta { .. }))
    }

    /// The bytes of weights that decoding one token reads, with the chosen experts at their mean size.
    pub fn bytes_per_token(&self) -> usize {
        self.per_token(Matrix::stored_bytes, |_| true)
    }

    /// The same for one step of the draft head.
    pub fn draft_bytes(&self) -> usize {
        self.nodes[self.output().0 + 1..].iter().map(|node| self.cost(node, Matrix::stored_bytes)).sum()
    }

    /// The multiply-adds with weights that one prompt token takes, less those made only for wanted logits.
    pub fn products_per_token(&self) -> usize {
        self.per_token(|matrix| matrix.rows() * matrix.cols(), |shape| shape.rows == Rows::Tokens)
    }

    /// Swaps each matrix for one of the same shape: how a model is quantised while it loads.
    pub fn map_weights(&mut self, mut map: impl FnMut(&Matrix) -> Result<Matrix>) -> Result<()> {
        for weight in &mut self.weights {
            let new = map(weight)?;
            crate::ensure!((new.rows(), new.cols()) == (weight.rows(), weight.cols()), "{} changed shape", new.name());
            *weight = new;
        }
        Ok(())
    }

    fn per_token(&self, cost: impl Fn(&Matrix) -> usize, counted: impl Fn(Shape) -> bool) -> usize {
        let counted = self.nodes[..=self.output().0].iter().filter(|node| counted(node.shape));
        counted.map(|node| self.cost(node, &cost)).sum()
    }

    fn cost(&self, node: &Node, cost: impl Fn(&Matrix) -> usize) -> usize {
        let cost = |id: &WeightId| cost(&self.weights[id.0]);
        match &node.op {
            Op::Linear { weight, .. } => cost(weight),
            Op::Experts { weights, .. } => {
                weights.iter().map(cost).sum::<usize>() / weights.len() * node.shape.choices.unwrap_or(1)
            }
            _ => 0,
        }
    }

    /// Those that the device holds.
    pub(crate) fn ops(&self) -> impl Iterator<Item = &Op> {
        self.nodes.iter().enumerate().filter(|&(at, _)| self.holds(Value(at))).map(|(_, node)| &node.op)
    }
}
