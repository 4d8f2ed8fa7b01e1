//! What `lowbeam check` has found. The fields' names are those of its JSON.

use super::speed::Timing;
use super::{Outcome, System};
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Report {
    /// The version of lowbeam.
    pub version: &'static str,
    pub kernels_version: &'static str,
    pub system: System,
    pub device: String,
    pub deterministic: bool,
    /// What each GPU that was checked says of itself, its driver and its matmul path.
    pub gpus: Vec<serde_json::Value>,
    /// What the user was told, such as why `auto` passed over a GPU.
    pub notes: Vec<String>,
    pub kinds: Vec<Kind>,
    pub failures: Vec<Failure>,
    pub timings: Vec<Timing>,
    /// The error with which the command ended, if it did.
    pub error: Option<String>,
}

/// The tally of all checks whose names begin with the same word.
#[derive(Default, Serialize)]
pub struct Kind {
    pub kind: String,
    pub passed: usize,
    pub failed: usize,
    /// The greatest relative error of those that passed, if they measure one.
    pub worst_error: Option<f32>,
}

#[derive(Serialize)]
pub struct Failure {
    /// The name of the check.
    pub name: String,
    pub cause: String,
}

impl Report {
    /// A report that so far describes only the program and the machine.
    pub fn of_this_machine() -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            kernels_version: lowbeam_gpu::KERNELS_VERSION,
            system: System::of_this_machine(),
            ..Self::default()
        }
    }

    /// Counts the outcome of the check with this name.
    pub fn add(&mut self, name: &str, outcome: Outcome) {
        let kind = self.kind_of(name);
        match outcome {
            Ok(error) => {
                kind.passed += 1;
                if let Some(error) = error {
                    kind.worst_error = Some(kind.worst_error.map_or(error, |worst| worst.max(error)));
                }
            }
            Err(error) => {
                kind.failed += 1;
                self.failures.push(Failure { name: name.into(), cause: cause_of(name, &error) });
            }
        }
    }

    /// The tally for a check's kind, which is added if it is new.
    fn kind_of(&mut self, name: &str) -> &mut Kind {
        let first_word = name.split(' ').next().unwrap_or(name);
        let index = self.kinds.iter().position(|kind| kind.kind == first_word).unwrap_or(self.kinds.len());
        if index == self.kinds.len() {
            self.kinds.push(Kind { kind: first_word.into(), ..Kind::default() });
        }
        &mut self.kinds[index]
    }
}

/// Why the check of this name failed. A conformance case begins its messages with its name, which this leaves out.
pub(super) fn cause_of(name: &str, error: &anyhow::Error) -> String {
    let message = format!("{error:#}");
    message.strip_prefix(name).unwrap_or(&message).trim_start_matches([',', ':', ' ']).into()
}
