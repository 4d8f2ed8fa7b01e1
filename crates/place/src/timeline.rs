//! A profile with a lane for each device, by the host's clock.

use lowbeam_plan::Interval;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

/// Records intervals from any thread. The default one is stopped, and records nothing.
#[derive(Default)]
pub struct Timeline {
    /// When the profile began, if one is running.
    origin: Option<Instant>,
    intervals: Mutex<Vec<Interval>>,
}

impl Timeline {
    pub fn started() -> Self {
        Self { origin: Some(Instant::now()), ..Self::default() }
    }

    /// Does some work, and records its time under a name in a lane.
    pub fn time<T>(&self, lane: &str, name: &str, work: impl FnOnce() -> T) -> T {
        let Some(origin) = self.origin else { return work() };
        let start = origin.elapsed().as_secs_f64();
        let result = work();
        let seconds = origin.elapsed().as_secs_f64() - start;
        let interval = Interval { name: name.into(), lane: lane.into(), start, seconds };
        self.intervals.lock().unwrap_or_else(PoisonError::into_inner).push(interval);
        result
    }

    /// Stops recording, and returns the intervals.
    pub fn stop(&mut self) -> Vec<Interval> {
        std::mem::take(self).intervals.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}
