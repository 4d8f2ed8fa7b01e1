//! The contract between the engine and a device.

use crate::{Plan, Result, Step};

/// The most that steps will ask of a compiled plan. Host back ends take cache memory only as it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Tokens in a step.
    pub rows: usize,
    /// Rows of logits in a step.
    pub outputs: usize,
    /// Positions in a sequence.
    pub context: usize,
    pub pages: usize,
    pub window_pages: usize,
    /// Recurrent states, snapshots included.
    pub slots: usize,
}

pub trait Backend {
    /// The device and its kernels, in a few words for the user.
    fn describe(&self) -> String;

    /// The tokens in a step at which prefill is fastest.
    fn preferred_rows(&self) -> usize;

    /// Loads the weights, checking their hashes, and prepares the kernels.
    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>>;
}

/// Names a submitted step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub u64);

/// A compiled plan with its cache. Steps run in the order of submission.
pub trait Executor: Send {
    /// Starts a step; a host back end also finishes it. A step may have no rows and only copy states.
    fn submit(&mut self, step: &Step) -> Result<Ticket>;

    /// The logits of the step last submitted, a row for each of its outputs. They may be NaN: the caller checks.
    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]>;

    /// Measures how fast the device reads its memory, in bytes a second: the limit of decoding.
    fn measure_bandwidth(&mut self) -> Option<f64> {
        None
    }
}
