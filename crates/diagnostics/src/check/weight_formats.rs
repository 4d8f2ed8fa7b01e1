//! The brief check that a GPU must pass before it first runs weights of some format. Each format has kernels of its
//! own, and the check of a GPU's first use has time for only a few. An encoder's attention is checked in the same way.

use super::first_use::{CHECKED_CODECS, run_briefly};
use super::{Check, Verdict};
use crate::conformance::{Case, cases, linear_case};
use lowbeam_codec::Codec;
use lowbeam_plan::{Backend, Plan};
use std::collections::BTreeSet;
use std::fmt;

const PERMUTATION_CASE: &str = "basis of 1300 columns in blocks of 1";
const HADAMARD_CASE: &str = "basis in order, Q1_0 in blocks of 1024";
const ENCODER_CASE: &str = "encoder attention, 3/3 heads of 64";

/// A way to store weights, or to attend, that a GPU's first check leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WeightFormat {
    Codec(Codec),
    PermutedColumns,
    HadamardBasis,
    BidirectionalAttention,
}

impl WeightFormat {
    pub fn of_plan(plan: &Plan) -> BTreeSet<Self> {
        let mut formats = BTreeSet::new();
        for matrix in plan.weights() {
            let codec = matrix.codec();
            // A GPU holds all floats as f16.
            if !codec.is_float() && !CHECKED_CODECS.contains(&codec) {
                formats.insert(Self::Codec(codec));
            }
            if let Some(transform) = matrix.input_transform() {
                formats.insert(if transform.block_len() == 1 { Self::PermutedColumns } else { Self::HadamardBasis });
            }
        }
        if plan.is_bidirectional() {
            formats.insert(Self::BidirectionalAttention);
        }
        formats
    }

    fn case(self) -> Case {
        let named = |name: &str| cases().into_iter().find(|case| case.name == name).expect("a test finds each case");
        match self {
            Self::Codec(codec) => linear_case(codec, 37, 1024),
            Self::PermutedColumns => named(PERMUTATION_CASE),
            Self::HadamardBasis => named(HADAMARD_CASE),
            Self::BidirectionalAttention => named(ENCODER_CASE),
        }
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Codec(codec) => codec.fmt(f),
            Self::PermutedColumns => f.pad("permuted columns"),
            Self::HadamardBasis => f.pad("a Hadamard basis"),
            Self::BidirectionalAttention => f.pad("bidirectional attention"),
        }
    }
}

/// Compares a device with the reference on one case for each format.
pub fn check_weight_formats(backend: &(dyn Backend + Sync), formats: &[WeightFormat]) -> Verdict {
    let checks: Vec<Check> = formats.iter().map(|format| Check::of_decoding(format.case())).collect();
    run_briefly(&checks, backend)
}

#[cfg(test)]
mod tests {
    use super::*;
    use lowbeam_plan::reference::Reference;

    #[test]
    fn each_format_is_checked_by_a_case_that_has_it() {
        let formats = [
            WeightFormat::Codec("awq".parse().unwrap()),
            WeightFormat::PermutedColumns,
            WeightFormat::HadamardBasis,
            WeightFormat::BidirectionalAttention,
        ];
        for format in formats {
            assert!(WeightFormat::of_plan(&format.case().plan().unwrap()).contains(&format), "{format}");
        }
        assert!(matches!(check_weight_formats(&Reference, &formats), Verdict::Passed));
    }
}
