//! A tiny random model of each family, with float and with quantised weights.

use super::tolerance::{FLOAT_MODEL, QUANTISED_MODEL};
use crate::conformance::Case;
use lowbeam_codec::Codec;
use lowbeam_models::{TINY_FAMILIES, random_tiny};

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for &family in TINY_FAMILIES {
        for (codec, tolerance) in [(Codec::Bf16, FLOAT_MODEL), (Codec::Q4tp, QUANTISED_MODEL)] {
            let build_plan = move || Ok(random_tiny(family, codec)?.plan);
            cases.push(Case { pooled: true, ..Case::new(format!("model {family} {codec}"), tolerance, build_plan) });
        }
    }
    cases
}
