//! When to give up on preparing a prompt or a grammar.

use crate::Result;
use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

/// A limit of time, and a way to learn that nobody wants the result any more. The default has neither.
#[derive(Clone, Default)]
pub struct Deadline {
    limit: Option<(Instant, Duration)>,
    is_cancelled: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Deadline {
    pub fn new(limit: Duration, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { limit: Some((Instant::now(), limit)), is_cancelled: Some(Arc::new(is_cancelled)) }
    }

    /// Fails if the work must stop.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(!self.is_cancelled.as_ref().is_some_and(|is_cancelled| is_cancelled()), "the request was cancelled");
        let Some((began, limit)) = self.limit else { return Ok(()) };
        ensure!(
            began.elapsed() <= limit,
            "rendering the prompt and compiling its grammar took over {} s; shorten the conversation, or simplify the \
             constraint or the tools",
            limit.as_secs()
        );
        Ok(())
    }
}

impl fmt::Debug for Deadline {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Deadline").field("limit", &self.limit).finish_non_exhaustive()
    }
}
