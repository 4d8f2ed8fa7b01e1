//! A plan's weight matrices, and what each is for.

use std::sync::Arc;

/// The index of a matrix in [`Plan::weights`](crate::Plan::weights).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WeightId(pub usize);

/// What a matrix does in its model. Quantisation and the back ends choose their number formats by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightRole {
    /// The token embedding. With tied embeddings it is the LM head too.
    TokenEmbedding,
    /// A learned embedding of each position, or of each token type.
    PositionEmbedding,
    /// A table of hashed n-gram embeddings, or a shard of one.
    NgramEmbedding,
    /// The projection from the last hidden state to the logits.
    LmHead,
    /// An ordinary matrix of a layer or of an expert.
    Projection,
    /// A projection whose result enters a recurrent state, where an error stays.
    RecurrentInput,
    /// The projection that scores the experts of an MoE layer.
    Router,
    /// A projection to one number for each head or token, such as a decay or the weight of a shared expert.
    ScalarGate,
}

impl WeightRole {
    /// Whether the matrix has a row for each token of the vocabulary.
    pub fn is_vocabulary_table(self) -> bool {
        matches!(self, Self::TokenEmbedding | Self::LmHead)
    }

    /// Whether the matrix is so small, and its errors so costly, that it is never quantised.
    pub fn is_sensitive(self) -> bool {
        match self {
            Self::PositionEmbedding | Self::Router | Self::ScalarGate => true,
            Self::TokenEmbedding | Self::NgramEmbedding | Self::LmHead | Self::Projection | Self::RecurrentInput => {
                false
            }
        }
    }

    /// Whether later ops magnify an error in its matmul, by a choice of experts or through a recurrent state.
    pub fn needs_precise_matmul(self) -> bool {
        match self {
            Self::RecurrentInput | Self::Router | Self::ScalarGate => true,
            Self::TokenEmbedding | Self::PositionEmbedding | Self::NgramEmbedding | Self::LmHead | Self::Projection => {
                false
            }
        }
    }
}

/// What the builder was told about a matrix.
#[derive(Clone, Debug)]
pub(crate) struct WeightInfo {
    pub role: WeightRole,
    /// The name of its tensor in a converted file, whichever format it was read from.
    pub canonical_name: Arc<str>,
}
