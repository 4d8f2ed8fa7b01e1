//! The activations that pass from op to op. Each is a matrix of `[rows, width]` f32 numbers.

/// The result of the op with this index in its plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// Which of a step's rows a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// A row for every token of the step.
    Tokens,
    /// A row for each token whose logits are wanted.
    Outputs,
}

/// The shape of a value, less the number of rows, which each step decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rows: Rows,
    /// Inside an MoE layer, each token has this many consecutive rows: one for each expert that it is routed to.
    pub choices: Option<usize>,
    pub width: usize,
}

impl Shape {
    /// The number of this value's rows in a step with so many tokens and outputs.
    pub fn row_count(&self, tokens: usize, outputs: usize) -> usize {
        let count = match self.rows {
            Rows::Tokens => tokens,
            Rows::Outputs => outputs,
        };
        count * self.choices.unwrap_or(1)
    }
}
