//! Quantisation types by name, and quantising while loading.

use crate::error::{Error, ErrorKind, OrKind, Result};
use lowbeam_error::ensure;
use lowbeam_plan::Plan;
use std::{fmt, str::FromStr};

/// A quantisation type, or a type of float: how weights are encoded. It parses from and displays as its name: `q4tp`,
/// `q8_2f`, `f16`, `Q4_K` and so on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Codec(pub(crate) lowbeam_codec::Codec);

impl Codec {
    /// `q4tp`: a little over 4 bits a weight.
    pub const Q4TP: Self = Self(lowbeam_codec::Codec::Q4tp);
    /// `q8_2f`: 8 bits a weight, nearly without loss.
    pub const Q8_2F: Self = Self(lowbeam_codec::Codec::Q8TwoField);

    /// Refuses a codec that is too slow to encode while a model loads.
    pub(crate) fn check_usable_at_load(self) -> Result<()> {
        ensure!(
            self.0.is_float() || self == Self::Q4TP || self == Self::Q8_2F,
            Error::invalid_option(format!("{self} cannot be made while loading; use q4tp or q8_2f"))
        );
        Ok(())
    }

    /// Marks the plan's matrices to be encoded in this codec as they load. Returns notes for the user.
    pub(crate) fn quantise(self, plan: &mut Plan) -> Result<Vec<String>> {
        let col_multiple = self.0.col_multiple();
        // The names of the matrices whose width this codec cannot hold, and which get `q8_2f` instead.
        let mut misfits = Vec::new();
        let mut requantised = 0;
        plan.map_weights(|matrix, role| {
            if role.is_sensitive() {
                return Ok(matrix.clone());
            }
            let mut codec = self.0;
            if !matrix.cols().is_multiple_of(col_multiple) {
                misfits.push(matrix.name().to_owned());
                codec = Self::Q8_2F.0;
            }
            if matrix.codec() == codec {
                return Ok(matrix.clone());
            }
            if !matrix.codec().is_float() && !codec.is_float() {
                requantised += 1;
            }
            matrix.encode(codec)
        })
        .or_kind(ErrorKind::Model)?;

        let mut notes = Vec::new();
        if let Some(first) = misfits.first() {
            let count = misfits.len();
            notes.push(format!(
                "{self} needs a multiple of {col_multiple} columns, so {count} matrices are in q8_2f, such as {first}"
            ));
        }
        if requantised > 0 {
            notes.push(format!("{requantised} matrices were already quantised; {self} adds to their error"));
        }
        Ok(notes)
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        name.parse().map(Self).or_kind(ErrorKind::InvalidOption)
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{collections::HashSet, path::Path};

    #[test]
    fn only_sensitive_matrices_keep_their_codec() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/hf");
        let cases: [(&str, &[&str]); 4] = [
            ("gemma3", &[]),
            ("gpt2", &["wpe"]),
            ("qwen3_moe", &["gate"]),
            ("qwen3_5_moe", &["in_proj_a", "in_proj_b", "gate", "shared_expert_gate"]),
        ];
        for (family, expected) in cases {
            let checkpoint = lowbeam_format::Checkpoint::open(&fixtures.join(family)).unwrap();
            let mut plan = lowbeam_models::build(&checkpoint).unwrap().plan;
            Codec::Q4TP.quantise(&mut plan).unwrap();
            let floats = plan.weights().iter().filter(|matrix| matrix.codec().is_float());
            let unquantised: HashSet<&str> = floats.filter_map(|matrix| matrix.name().rsplit('.').nth(1)).collect();
            assert_eq!(unquantised, expected.iter().copied().collect(), "{family}");
        }
    }
}
