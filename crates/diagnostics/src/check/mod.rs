//! Compares a device with the reference, on cases and models that are in the binary.

mod fixtures;
mod picks;
pub mod speed;

use anyhow::{Result, anyhow};
use lowbeam_plan::Backend;
use serde::Serialize;
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

/// Returns the relative error, if the check measures one.
type Run = dyn Fn(&dyn Backend) -> Result<Option<f32>> + Sync;

pub struct Check {
    /// Its first word is its kind.
    pub name: String,
    run: Box<Run>,
}

impl Check {
    fn new(name: String, run: impl Fn(&dyn Backend) -> Result<Option<f32>> + Sync + 'static) -> Self {
        Self { name, run: Box::new(run) }
    }
}

#[derive(Default, Serialize)]
pub struct Kind {
    pub kind: String,
    pub passed: usize,
    pub failed: usize,
    pub worst_error: Option<f32>,
}

#[derive(Serialize)]
pub struct Failure {
    pub name: String,
    pub cause: String,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub device: String,
    pub kinds: Vec<Kind>,
    pub failures: Vec<Failure>,
    pub timings: Vec<speed::Timing>,
}

pub fn all(backend: &dyn Backend, deterministic: bool) -> Result<Vec<Check>> {
    let mut checks = conformance(deterministic);
    checks.extend(fixtures::checks());
    checks.push(Check::new("steps of many sequences".into(), |backend| {
        Ok(crate::conformance::check_steps(backend).map(|()| None)?)
    }));
    if picks::are_made_by(backend)? {
        checks.extend(picks::checks());
    }
    Ok(checks)
}

fn conformance(deterministic: bool) -> Vec<Check> {
    let check = |case: crate::conformance::Case| {
        Check::new(case.name.clone(), move |backend| {
            let error = case.check(backend)?;
            if deterministic {
                case.check_invariance(&[backend])?;
            }
            Ok(Some(error))
        })
    };
    crate::conformance::cases().into_iter().map(check).collect()
}

/// On plain threads: a back end that blocks inside one of rayon's tasks could wait for itself.
pub fn run_all(
    checks: &[Check],
    backend: &(dyn Backend + Sync),
    jobs: usize,
    done: impl Fn() + Sync,
) -> Vec<Result<Option<f32>>> {
    let outcomes: Vec<_> = checks.iter().map(|_| OnceLock::new()).collect();
    let started = AtomicUsize::new(0);
    let work = || {
        // The last are the longest.
        while let Some(at) = checks.len().checked_sub(started.fetch_add(1, Relaxed) + 1) {
            let run = AssertUnwindSafe(|| (checks[at].run)(backend));
            outcomes[at].get_or_init(|| catch_unwind(run).unwrap_or_else(|_| Err(anyhow!("the back end panicked"))));
            done();
        }
    };
    thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(work))));
    outcomes.into_iter().map(|outcome| outcome.into_inner().expect("every check has run")).collect()
}

impl Report {
    pub fn add(&mut self, name: &str, outcome: Result<Option<f32>>) {
        let word = name.split(' ').next().unwrap_or(name);
        let at = self.kinds.iter().position(|kind| kind.kind == word).unwrap_or_else(|| {
            self.kinds.push(Kind { kind: word.into(), ..Kind::default() });
            self.kinds.len() - 1
        });
        let kind = &mut self.kinds[at];
        match outcome {
            Ok(error) => {
                kind.passed += 1;
                kind.worst_error = kind.worst_error.into_iter().chain(error).reduce(f32::max);
            }
            Err(error) => {
                kind.failed += 1;
                let cause = format!("{error:#}");
                let cause = cause.strip_prefix(name).unwrap_or(&cause).trim_start_matches([',', ':', ' ']).into();
                self.failures.push(Failure { name: name.into(), cause });
            }
        }
    }
}

#[cfg(test)]
mod tests;
