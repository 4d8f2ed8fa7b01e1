//! What an executor remembers of the steps that it has run: which results are still on the device, and any profile.

use crate::load::DeviceModel;
use lowbeam_plan::{Interval, Result, Step, Ticket, ensure};
use std::ops::Range;

/// A device keeps the logits of the last step, and the sampled tokens of the last two. This refuses requests for more.
#[derive(Default)]
pub struct StepLog {
    /// The number of steps that have ended, which is also the ticket of the last.
    pub ended_steps: u64,
    /// This is present while the launches are being timed.
    pub profiler: Option<Profiler>,
    /// The last step's rows of logits.
    last_outputs: usize,
    /// Whether the last step ran the MTP head, which has logits of its own.
    last_was_drafting: bool,
}

impl StepLog {
    /// Notes that the last part of a step has been submitted.
    pub fn end(&mut self, step: &Step) {
        self.ended_steps += 1;
        self.last_outputs = step.outputs.len();
        self.last_was_drafting = step.drafting;
    }

    /// The range of all of a step's rows of logits.
    pub fn outputs(&self, ticket: Ticket) -> Result<Range<usize>> {
        ensure!(ticket.0 == self.ended_steps, "only the last step's logits are kept");
        Ok(0..self.last_outputs)
    }

    /// The address of some of the last step's rows of logits, and how many numbers those have.
    pub fn logits(&self, model: &DeviceModel, rows: Range<usize>) -> Result<(u64, usize)> {
        let count = self.last_outputs;
        ensure!(rows.start <= rows.end && rows.end <= count, "the last step has {count} rows of logits, not {rows:?}");
        let width = model.plan.output_width();
        let first_row = model.address(model.plan.logits(self.last_was_drafting));
        Ok((first_row + (size_of::<f32>() * rows.start * width) as u64, rows.len() * width))
    }

    /// Which of the back end's two buffers on the host has a step's sampled tokens. Steps use them in turn, so that one
    /// can be submitted before the tokens of the last are read.
    pub fn sample_buffer(&self, ticket: Ticket) -> Result<usize> {
        ensure!(
            ticket.0 <= self.ended_steps && ticket.0 + 2 > self.ended_steps,
            "only the last two steps' sampled tokens are kept"
        );
        Ok(ticket.0 as usize % 2)
    }

    /// Ends the profile, and returns an interval for each launch since it began.
    pub fn take_profile(&mut self) -> Vec<Interval> {
        self.profiler.take().unwrap_or_default().intervals
    }
}

/// Turns a device's timestamps into an interval for each launch.
#[derive(Default)]
pub struct Profiler {
    intervals: Vec<Interval>,
    /// The tick at which the first interval began.
    origin: Option<u64>,
}

impl Profiler {
    /// Adds a step's launches. `ticks` has the time at which each began, and then that at which the last ended.
    pub fn add<'a>(&mut self, names: impl Iterator<Item = &'a String>, ticks: &[u64], tick_seconds: f64) {
        let origin = *self.origin.get_or_insert(ticks[0]);
        let seconds_between = |from: u64, to: u64| to.saturating_sub(from) as f64 * tick_seconds;
        for (name, ends) in names.zip(ticks.windows(2)) {
            self.intervals.push(Interval {
                name: name.clone(),
                lane: String::new(),
                start: seconds_between(origin, ends[0]),
                seconds: seconds_between(ends[0], ends[1]),
            });
        }
    }
}
