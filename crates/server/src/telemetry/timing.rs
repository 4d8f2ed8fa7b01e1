//! When things happened to one generation, as the server saw them.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// The moments that divide a generation into queueing, prefill and decode. Each is `None` until it has come.
#[derive(Clone, Copy)]
pub struct Timing {
    /// When its request arrived.
    pub arrived: Instant,
    /// When it got its sequence slot in the batch.
    pub started: Option<Instant>,
    pub first_token: Option<Instant>,
    /// The latest token so far.
    pub last_token: Option<Instant>,
}

impl Timing {
    pub fn new(arrived: Instant) -> Self {
        Self { arrived, started: None, first_token: None, last_token: None }
    }

    /// The time until it started, or until now if it has not. This includes rendering and tokenizing the prompt, and
    /// compiling any grammar.
    pub fn queue(&self) -> Duration {
        self.started.unwrap_or_else(Instant::now) - self.arrived
    }

    /// The time from its start to its first token, or until now if there is none.
    pub fn prefill(&self) -> Duration {
        match self.started {
            Some(started) => self.first_token.unwrap_or_else(Instant::now) - started,
            None => Duration::ZERO,
        }
    }

    /// The time from its first token to its latest.
    pub fn decode(&self) -> Duration {
        match (self.first_token, self.last_token) {
            (Some(first), Some(last)) => last - first,
            _ => Duration::ZERO,
        }
    }
}

/// The present time in seconds since 1970.
pub fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
