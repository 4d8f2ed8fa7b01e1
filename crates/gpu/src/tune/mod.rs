//! The autotuner: finds faster schedules for a model's steps on a device, and stores them for later runs.
//!
//! - `run.rs` has [`tune`], which goes through the phases: check, profile, search, measure and store.
//! - `search.rs` tries candidates, and has the rules by which one wins. `comparison.rs` has their statistics.
//! - `replay.rs` runs and times the steps on a [`Tunable`] back end.
//! - `report.rs` has what the tuner is asked for, and what it answers.

mod comparison;
mod replay;
mod report;
mod run;
mod search;
#[cfg(test)]
mod search_tests;

pub use replay::Tunable;
pub use report::{Kernel, Report, Shape, Speeds};
pub use run::tune;
