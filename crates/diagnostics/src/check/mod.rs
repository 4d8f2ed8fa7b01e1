//! The workings of `lowbeam check`: it compares a device with the reference, on built-in cases and models.

mod first_use;
mod fixtures;
mod report;
mod sampling;
pub mod speed;
mod system;
#[cfg(test)]
mod tests;
mod weight_formats;

pub use first_use::{Verdict, check_briefly};
pub use report::{Failure, Kind, Report};
pub use system::System;
pub use weight_formats::{WeightFormat, check_weight_formats};

use crate::conformance::{Case, cases, check_steps};
use anyhow::{Result, anyhow};
use lowbeam_plan::Backend;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

/// The result of a check. One that passes gives its relative error, if it measures one.
pub type Outcome = Result<Option<f32>>;

type RunCheck = dyn Fn(&dyn Backend) -> Outcome + Sync;

/// One named test of a device.
pub struct Check {
    /// Its first word is its kind.
    pub name: String,
    run: Box<RunCheck>,
}

impl Check {
    /// A check that returns the relative error that it has found.
    fn measuring(name: String, run: impl Fn(&dyn Backend) -> Result<f32> + Sync + 'static) -> Self {
        Self { name, run: Box::new(move |backend| run(backend).map(Some)) }
    }

    /// A case in the fewest sizes of step that take all kinds of kernel.
    fn of_decoding(case: Case) -> Self {
        Self::measuring(case.name.clone(), move |backend| Ok(case.compare_decoding(backend)??))
    }

    /// A check that only passes or fails.
    fn pass_or_fail(name: String, run: impl Fn(&dyn Backend) -> Result<()> + Sync + 'static) -> Self {
        Self { name, run: Box::new(move |backend| run(backend).map(|()| None)) }
    }

    /// Runs the check. A panic is one more way to fail, and does not stop the other checks.
    fn outcome(&self, backend: &dyn Backend) -> Outcome {
        catch_unwind(AssertUnwindSafe(|| (self.run)(backend))).unwrap_or_else(|_| Err(anyhow!("the back end panicked")))
    }
}

/// The checks that apply to a back end. If it is `deterministic`, a row's bits must also depend on no batch.
pub fn all(backend: &dyn Backend, deterministic: bool) -> Result<Vec<Check>> {
    let mut checks = conformance_checks(deterministic);
    checks.extend(fixtures::checks());
    checks.push(Check::pass_or_fail("steps of many sequences".into(), |backend| Ok(check_steps(backend)?)));
    if sampling::is_done_by(backend)? {
        checks.extend(sampling::checks());
    }
    Ok(checks)
}

fn conformance_checks(deterministic: bool) -> Vec<Check> {
    let mut checks = Vec::new();
    for case in cases() {
        checks.push(Check::measuring(case.name.clone(), move |backend| {
            let error = case.compare(backend)??;
            if deterministic {
                case.check_invariance(&[backend])?;
            }
            Ok(error)
        }));
    }
    checks
}

/// Runs `jobs` checks at a time, calls `on_done` after each, and returns their outcomes in the order of `checks`.
///
/// It uses plain threads, since a back end that blocks inside one of rayon's tasks could wait for itself.
pub fn run_all(
    checks: &[Check],
    backend: &(dyn Backend + Sync),
    jobs: usize,
    on_done: impl Fn() + Sync,
) -> Vec<Outcome> {
    let outcomes: Vec<OnceLock<Outcome>> = checks.iter().map(|_| OnceLock::new()).collect();
    let started = AtomicUsize::new(0);
    // The longest checks come late in the list. Starting from its end keeps one of them from running alone at last.
    let next_index = || checks.len().checked_sub(started.fetch_add(1, Relaxed) + 1);
    thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some(index) = next_index() {
                    outcomes[index].get_or_init(|| checks[index].outcome(backend));
                    on_done();
                }
            });
        }
    });
    outcomes.into_iter().map(|outcome| outcome.into_inner().expect("every check has run")).collect()
}
