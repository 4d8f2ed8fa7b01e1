//! Codecs by name, and quantising while loading.

use crate::{Error, ErrorKind, Result, error::OrKind};
use lowbeam_plan::Plan;
use std::{fmt, str::FromStr};

/// An encoding of weights. It parses from and displays as its name: `q4tp`, `q8_2f`, `f16`, `Q4_K` and so on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Codec(pub(crate) lowbeam_codec::Codec);

impl Codec {
    /// `q4tp`: a little over 4 bits a weight.
    pub const Q4TP: Self = Self(lowbeam_codec::Codec::Q4tp);
    /// `q8_2f`: 8 bits a weight, nearly without loss.
    pub const Q8_2F: Self = Self(lowbeam_codec::Codec::Q8TwoField);

    pub(crate) fn check_encodable(self) -> Result<()> {
        if self.0.is_float() || self == Self::Q4TP || self == Self::Q8_2F {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InvalidOption, format!("{self} cannot be made while loading; use q4tp or q8_2f")))
    }

    /// Has the plan's matrices encoded as they load, and returns what the user should know about it.
    pub(crate) fn apply(self, plan: &mut Plan) -> Result<Vec<String>> {
        let mut misfits = Vec::new();
        let mut twice = 0;
        plan.map_weights(|matrix, role| {
            let fits = matrix.cols().is_multiple_of(self.0.col_multiple());
            let codec = if fits { self.0 } else { Self::Q8_2F.0 };
            if role.is_sensitive() {
                return Ok(matrix.clone());
            }
            misfits.extend((!fits).then(|| matrix.name().to_owned()));
            if matrix.codec() == codec {
                return Ok(matrix.clone());
            }
            twice += usize::from(!matrix.codec().is_float() && !codec.is_float());
            Ok(matrix.encode(codec)?)
        })
        .or_kind(ErrorKind::Model)?;

        let misfit = misfits.first().map(|first| {
            let (count, multiple) = (misfits.len(), self.0.col_multiple());
            format!("{self} needs a multiple of {multiple} columns, so {count} matrices are in q8_2f, such as {first}")
        });
        let twice = (twice > 0).then(|| format!("{twice} matrices were already quantised; {self} adds to their error"));
        Ok(misfit.into_iter().chain(twice).collect())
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
            Codec::Q4TP.apply(&mut plan).unwrap();
            let floats = plan.weights().iter().filter(|matrix| matrix.codec().is_float());
            let kept: HashSet<&str> = floats.filter_map(|matrix| matrix.name().rsplit('.').nth(1)).collect();
            assert_eq!(kept, expected.iter().copied().collect(), "{family}");
        }
    }
}
