//! Chooses the types that make the best GGUF of a given size, in the way of [`crate::size`].
//!
//! Each matrix's sensitivity is measured in Q4_0. The experts of one tensor share its type.

use crate::{
    Error, Options, Result,
    knapsack::{self, Candidate},
    pending::Pending,
    target::Target,
    weight_count,
};
use lowbeam_codec::Codec::{self, *};
use lowbeam_error::ensure;
use lowbeam_format::{GgufEntry, GgufWriter};
use lowbeam_plan::Plan;
use std::collections::{BTreeMap, BTreeSet};

/// The types to choose from, from the smallest, each with its squared error on a Gaussian over that of Q4_0.
const TYPES: [(Codec, f64); 10] = [
    (Q2K, 11.0),
    (Q3K, 3.2),
    (Iq4Xs, 0.88),
    (Q4K, 0.72),
    (Iq4Nl, 0.86),
    (Q5K, 0.18),
    (Q5_0, 0.24),
    (Q6K, 0.046),
    (Q8_0, 0.004),
    (F16, 0.0),
];

/// The types that each pending tensor may get.
pub struct SizeChoice {
    budget: u64,
    tensors: Vec<OpenTensor>,
}

struct OpenTensor {
    parts: Vec<String>,
    /// The first is the smallest. A candidate's loss is for a sensitivity of 1.
    types: Vec<(Codec, Candidate)>,
}

impl SizeChoice {
    /// Gives `None` if the options have no size. Fails if the pending matrices cannot fit.
    pub fn new(
        size_so_far: u64,
        entries: &[GgufEntry],
        pending: &Pending,
        plan: &Plan,
        options: &Options,
    ) -> Result<Option<Self>> {
        let Some(size) = options.size else { return Ok(None) };
        let measured: BTreeSet<&str> = crate::size::measured_matrices(plan);
        let mut tensors = Vec::new();
        for entry in entries {
            let Some(first) = pending.matrices.get(&entry.parts[0]) else { continue };
            let present = first.target.codec();
            let is_open = present == Q4_0
                && options.kept_codec(&entry.name).is_none()
                && measured.contains(entry.parts[0].as_str());
            let with_size = |&(codec, loss): &(Codec, f64)| {
                let payload_len = codec.payload_len(&entry.shape).ok()??;
                Some((codec, Candidate { size: GgufWriter::room(payload_len), loss }))
            };
            let types = if is_open { &TYPES[..] } else { &[(present, 0.0)] };
            let types = types.iter().filter_map(with_size).collect();
            tensors.push(OpenTensor { parts: entry.parts.clone(), types });
        }
        let least_size = size_so_far + tensors.iter().map(|tensor| tensor.types[0].1.size).sum::<u64>();
        ensure!(
            least_size <= size,
            Error::Option(format!(
                "as a GGUF this model needs at least {least_size} bytes, not {size}; raise the size"
            ))
        );
        Ok(Some(Self { budget: size - size_so_far, tensors }))
    }

    /// Changes the targets of the pending matrices to those that lose least within the budget.
    pub fn choose_targets(&self, sensitivities: &BTreeMap<String, f64>, pending: &mut Pending) {
        let candidates_of = |tensor: &OpenTensor| -> Vec<Candidate> {
            let sensitivity: f64 = tensor.parts.iter().filter_map(|part| sensitivities.get(part)).sum();
            tensor
                .types
                .iter()
                .map(|&(_, Candidate { size, loss })| Candidate { size, loss: loss * sensitivity })
                .collect()
        };
        let candidates: Vec<_> = self.tensors.iter().map(candidates_of).collect();
        for (tensor, chosen) in self.tensors.iter().zip(knapsack::allocate(&candidates, self.budget)) {
            for part in &tensor.parts {
                let matrix = pending.matrices.get_mut(part).expect("all parts of a tensor are pending together");
                matrix.target = Target::Fixed(tensor.types[chosen].0);
            }
        }
    }
}

/// The codec that most of the pending weights have as their target.
pub fn commonest_codec(pending: &Pending) -> Option<Codec> {
    let mut counts = BTreeMap::<Codec, usize>::new();
    for matrix in pending.matrices.values() {
        *counts.entry(matrix.target.codec()).or_default() += weight_count(&matrix.source);
    }
    counts.into_iter().max_by_key(|&(_, count)| count).map(|(codec, _)| codec)
}
