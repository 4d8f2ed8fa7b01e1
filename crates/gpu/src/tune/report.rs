//! The steps that the tuner is asked to make faster, and its report. The public fields' names are keys of its JSON.

use crate::kernel::{Schedule, Spec};
use serde::Serialize;

/// A step of `batch` sequences, each of which has `depth` tokens in its KV cache and runs `tokens` more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Shape {
    pub tokens: usize,
    pub depth: usize,
    pub batch: usize,
}

impl Shape {
    /// The tokens of the whole step.
    pub(super) fn rows(&self) -> usize {
        self.batch * self.tokens
    }

    /// The length of each sequence after the step.
    pub(super) fn end(&self) -> usize {
        self.depth + self.tokens
    }
}

/// What a run of the tuner did.
#[derive(Debug, Serialize)]
pub struct Report {
    pub device: String,
    pub shapes: Vec<Speeds>,
    pub kernels: Vec<Kernel>,
    /// The default schedules' largest error against the reference back end.
    pub reference_error: f32,
    /// The most that a candidate's logits may differ from those of the default schedules.
    pub tolerance: f32,
    /// The number of entries that were written to the store, or removed from it.
    pub stored: usize,
    /// The store's folder.
    pub folder: String,
    /// The time taken by loading and checking, by the search, and by the last measurement.
    pub seconds: [f64; 3],
}

/// The speeds of one shape, in tokens a second.
#[derive(Debug, Serialize)]
pub struct Speeds {
    #[serde(flatten)]
    pub shape: Shape,
    pub before: f64,
    /// The speed with the bad schedules, if the search began from those.
    pub start: Option<f64>,
    pub after: f64,
    /// The noise in the ratio of `after` to `before`.
    pub noise: f64,
    /// The number of kernels whose schedules differ between those two.
    pub changed: usize,
}

/// The search for one kernel's schedule, in steps of one shape.
#[derive(Debug, Serialize)]
pub struct Kernel {
    pub name: String,
    /// The index of that shape.
    pub shape: usize,
    /// The kernel's share of the step's time, at the start.
    pub share: f64,
    pub candidates: usize,
    pub tried: usize,
    /// The number of candidates that did not compile or launch.
    pub failed: usize,
    /// The error of the first of those.
    pub failure: Option<String>,
    /// The number of candidates whose logits disagreed.
    pub wrong: usize,
    /// The largest error of any candidate's logits, other than NaN.
    pub error: f32,
    /// How much faster its winners made the step, together: 0.1 is 10%.
    pub gain: f64,
    pub before: Schedule,
    pub after: Schedule,
    #[serde(skip)]
    pub(super) spec: Spec,
    /// The candidates, in the order in which they are tried.
    #[serde(skip)]
    pub(super) queue: Vec<Schedule>,
}

impl Kernel {
    /// A search that has not begun. It starts from the schedule `before`, which is left out of the queue.
    pub(super) fn new(
        name: String,
        shape: usize,
        share: f64,
        spec: Spec,
        before: &Schedule,
        mut queue: Vec<Schedule>,
    ) -> Self {
        queue.retain(|schedule| schedule != before);
        Self {
            name,
            shape,
            share,
            candidates: queue.len(),
            tried: 0,
            failed: 0,
            failure: None,
            wrong: 0,
            error: 0.0,
            gain: 0.0,
            before: before.clone(),
            after: before.clone(),
            spec,
            queue,
        }
    }
}
