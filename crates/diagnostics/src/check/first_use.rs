//! The brief check that a GPU must pass before its first use, and what a run of checks proves.

use super::{Check, Outcome, report::cause_of, run_all, sampling};
use crate::conformance::{Case, WrongResult, cases};
use anyhow::Result;
use lowbeam_codec::Codec;
use lowbeam_plan::{Backend, Error, Remedy};

/// The beginnings of the cases' names. Each case runs as a long prefill, as one row and as a few rows, and so takes
/// each of the matmul and attention kernels that this device would use for a model.
const CASES: [&str; 7] = [
    // These two have ragged edges, and a tolerance that a single wrong weight exceeds.
    "linear Q4_0 37x",
    "linear f16 37x",
    // This is a feed-forward block with a norm, in the layouts of the commonest GGUF files.
    "fused Q4_K Q6_K Q5_K",
    "experts [Q4tp],",
    // This has GQA, QK-norm and RoPE.
    "attention 8/2",
    "recurrent convolution of 37",
    "recurrent delta rule, 2 heads of 32",
];

/// The quantisation types in those cases.
pub(super) const CHECKED_CODECS: [Codec; 5] = [Codec::Q4_0, Codec::Q4K, Codec::Q5K, Codec::Q6K, Codec::Q4tp];

const SAMPLING_CHECK: &str = "pick from 384 logits, 9 at a time";

/// The most checks at once. They mostly wait for kernels to compile, which takes one core each.
const MAX_JOBS: usize = 8;

/// What some checks have shown of a device.
#[derive(Clone, Debug)]
pub enum Verdict {
    Passed,
    /// It ran a check to its end and the result was wrong, as it would be again. This names the check and the error.
    Wrong(String),
    /// It could not finish a check. The cause, such as exhausted memory or a lost device, may pass.
    Unfinished(String),
}

impl Verdict {
    /// A wrong result outweighs any check that was not finished.
    pub fn of(checks: &[Check], outcomes: &[Outcome]) -> Self {
        let mut verdict = Self::Passed;
        for (check, outcome) in checks.iter().zip(outcomes) {
            let Err(error) = outcome else { continue };
            if error.is::<WrongResult>() {
                return Self::Wrong(format!("{}: {}", check.name, cause_of(&check.name, error)));
            }
            if let Self::Passed = verdict {
                verdict = Self::Unfinished(without_settings(error));
            }
        }
        verdict
    }
}

/// An error's message with its advice. The other remedies name settings of a model, which mean nothing to a check.
fn without_settings(error: &anyhow::Error) -> String {
    let Some(internal) = error.downcast_ref::<Error>() else { return format!("{error:#}") };
    let mut advice = internal.remedies().to_vec();
    advice.retain(|remedy| matches!(remedy, Remedy::Advice(_)));
    Error::new(internal.cause()).with_remedies(&advice).to_string()
}

/// Compares a device with the reference on a few cases, which takes some seconds.
pub fn check_briefly(backend: &(dyn Backend + Sync)) -> Verdict {
    match brief_checks(backend) {
        Ok(checks) => run_briefly(&checks, backend),
        Err(error) => Verdict::Unfinished(without_settings(&error)),
    }
}

pub(super) fn run_briefly(checks: &[Check], backend: &(dyn Backend + Sync)) -> Verdict {
    let jobs = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_JOBS);
    Verdict::of(checks, &run_all(checks, backend, jobs, || ()))
}

fn brief_checks(backend: &dyn Backend) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    if sampling::is_done_by(backend)? {
        checks.extend(sampling::checks().into_iter().filter(|check| check.name == SAMPLING_CHECK));
    }
    let is_chosen = |case: &Case| CASES.iter().any(|prefix| case.name.starts_with(prefix));
    checks.extend(cases().into_iter().filter(is_chosen).map(Case::with_medium_sequences).map(Check::of_decoding));
    Ok(checks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_chooses_one_check() {
        let cases = cases();
        for prefix in CASES {
            assert_eq!(cases.iter().filter(|case| case.name.starts_with(prefix)).count(), 1, "{prefix}");
        }
        assert!(
            CHECKED_CODECS.iter().all(|codec| CASES.concat().to_lowercase().contains(&codec.name().to_lowercase()))
        );
        assert!(sampling::checks().iter().any(|check| check.name == SAMPLING_CHECK));
    }
}
