//! When things happened to one generation, as the server saw them.

use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Timing {
    pub arrived: Instant,
    /// When it got its place in the batch.
    pub started: Option<Instant>,
    pub first_token: Option<Instant>,
    pub last_token: Option<Instant>,
}

/// A phase that has not ended lasts until now.
impl Timing {
    pub fn new(arrived: Instant) -> Self {
        Self { arrived, started: None, first_token: None, last_token: None }
    }

    /// It includes rendering and tokenizing the prompt, and compiling any grammar.
    pub fn queue(&self) -> Duration {
        self.started.unwrap_or_else(Instant::now) - self.arrived
    }

    pub fn prefill(&self) -> Duration {
        self.started.map_or(Duration::ZERO, |started| self.first_token.unwrap_or_else(Instant::now) - started)
    }

    pub fn decode(&self) -> Duration {
        self.first_token.zip(self.last_token).map_or(Duration::ZERO, |(first, last)| last - first)
    }
}
