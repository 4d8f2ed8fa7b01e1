//! What an executor remembers of the steps that it has run: which results are still there, and any profile.

use crate::DeviceModel;
use lowbeam_plan::{Interval, Result, Step, Ticket, ensure};
use std::ops::Range;

#[derive(Default)]
pub struct StepLog {
    /// The steps that have ended.
    pub ended_steps: u64,
    /// The last one's rows of logits, and whether it was drafting.
    outputs: usize,
    drafting: bool,
    pub profiler: Option<Profiler>,
}

impl StepLog {
    pub fn end(&mut self, step: &Step) {
        (self.ended_steps, self.outputs, self.drafting) = (self.ended_steps + 1, step.outputs.len(), step.drafting);
    }

    /// All of a step's rows of logits.
    pub fn outputs(&self, ticket: Ticket) -> Result<Range<usize>> {
        ensure!(ticket.0 == self.ended_steps, "only the last step's logits are kept");
        Ok(0..self.outputs)
    }

    /// The address and the length of some of the last step's rows of logits.
    pub fn logits(&self, model: &DeviceModel, rows: Range<usize>) -> Result<(u64, usize)> {
        let (count, width) = (self.outputs, model.plan.output_width());
        ensure!(rows.start <= rows.end && rows.end <= count, "the last step has {count} rows of logits, not {rows:?}");
        Ok((model.address(model.plan.logits(self.drafting)) + (4 * rows.start * width) as u64, rows.len() * width))
    }

    /// Which of two mailboxes has a step's picks.
    pub fn sample_buffer(&self, ticket: Ticket) -> Result<usize> {
        ensure!(
            ticket.0 <= self.ended_steps && ticket.0 + 2 > self.ended_steps,
            "only the last two steps' picks are kept"
        );
        Ok(ticket.0 as usize % 2)
    }

    pub fn take_profile(&mut self) -> Vec<Interval> {
        self.profiler.take().unwrap_or_default().intervals
    }
}

#[derive(Default)]
pub struct Profiler {
    intervals: Vec<Interval>,
    /// The tick at which the first began.
    origin: Option<u64>,
}

impl Profiler {
    /// Adds a step's launches, from the ticks at which each began and the last ended.
    pub fn add<'a>(&mut self, names: impl Iterator<Item = &'a String>, ticks: &[u64], tick_seconds: f64) {
        let origin = *self.origin.get_or_insert(ticks[0]);
        let seconds = |from: u64, to: u64| to.saturating_sub(from) as f64 * tick_seconds;
        self.intervals.extend(names.zip(ticks.windows(2)).map(|(name, two)| Interval {
            name: name.clone(),
            lane: String::new(),
            start: seconds(origin, two[0]),
            seconds: seconds(two[0], two[1]),
        }));
    }
}
