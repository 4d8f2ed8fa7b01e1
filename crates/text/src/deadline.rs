//! When to give up on preparing a prompt or a grammar.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use lowbeam_error::ensure;

use crate::Result;

/// A time limit, and a way to learn that the request was cancelled. The default has neither.
#[derive(Clone, Default)]
pub struct Deadline {
    limit: Option<TimeLimit>,
    is_cancelled: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

#[derive(Clone, Copy, Debug)]
struct TimeLimit {
    start: Instant,
    duration: Duration,
}

impl Deadline {
    /// The time runs from now.
    pub fn new(limit: Duration, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let limit = TimeLimit { start: Instant::now(), duration: limit };
        Self { limit: Some(limit), is_cancelled: Some(Arc::new(is_cancelled)) }
    }

    /// Fails if the work must stop.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(is_cancelled) = &self.is_cancelled {
            ensure!(!is_cancelled(), "the request was cancelled");
        }
        if let Some(limit) = self.limit {
            ensure!(
                limit.start.elapsed() <= limit.duration,
                "rendering the prompt and compiling its grammar took over {} s; shorten the conversation, or simplify \
                 the constraint or the tools",
                limit.duration.as_secs()
            );
        }
        Ok(())
    }
}

impl fmt::Debug for Deadline {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Deadline").field("limit", &self.limit).finish_non_exhaustive()
    }
}
