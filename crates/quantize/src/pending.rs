//! The matrices that are still to be encoded.

use crate::{
    Result,
    encode::{self, Encoded, InputInfo},
    target::Target,
    weight_count,
};
use lowbeam_codec::{Codec, Tensor};
use std::collections::BTreeMap;

/// A matrix with fewer bits a weight than this is coarse.
const COARSE_BITS: usize = 3;

#[derive(Clone)]
pub struct PendingMatrix {
    pub source: Tensor,
    pub target: Target,
    /// Whether it is the token embedding or the LM head.
    pub has_token_rows: bool,
}

#[derive(Clone, Default)]
pub struct Pending {
    /// The matrices by name.
    pub matrices: BTreeMap<String, PendingMatrix>,
    /// How much each token's row matters in the embedding and the LM head, if that has been measured.
    pub token_importance: Option<Vec<f64>>,
}

impl Pending {
    pub fn contains(&self, name: &str) -> bool {
        self.matrices.contains_key(name)
    }

    /// Whether a matrix will lose so much that the model's activations stray far from the original's.
    pub fn is_coarse(&self, name: &str) -> bool {
        self.matrices.get(name).is_some_and(|PendingMatrix { source, target, .. }| {
            8 * encode::max_payload_len(source, *target) < COARSE_BITS * weight_count(source)
        })
    }

    /// How much each row of a matrix matters, if that is known.
    pub fn row_importance(&self, matrix: &PendingMatrix) -> Option<&[f64]> {
        if matrix.has_token_rows { self.token_importance.as_deref() } else { None }
    }

    /// Encodes a matrix and takes it off the list. Gives `None` if it is not there.
    pub fn encode(&mut self, name: &str, inputs: InputInfo) -> Result<Option<Encoded>> {
        let Some(matrix) = self.matrices.remove(name) else { return Ok(None) };
        let tensor = encode::matrix(&matrix.source, matrix.target, inputs, self.row_importance(&matrix))?;
        let relative_error = encode::relative_error(&matrix.source, &tensor, inputs)?;
        Ok(Some(Encoded { tensor, relative_error }))
    }

    /// The matrix of this name, if its target is the one in which sensitivities are measured: q4tp or Q4_0.
    pub fn to_measure(&self, name: &str) -> Option<&PendingMatrix> {
        self.matrices.get(name).filter(|matrix| matches!(matrix.target, Target::Fixed(Codec::Q4tp | Codec::Q4_0)))
    }
}
