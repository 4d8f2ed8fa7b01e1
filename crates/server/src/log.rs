//! The log: one line for each request, and never any of its text.

use crate::{error::Error, run::Usage, timing::Timing};
use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

/// How often a prompt that is still being read gets a line.
const PROGRESS_PERIOD: Duration = Duration::from_secs(3);
const ROUTE_CHARS: usize = 120;
/// The most ignored fields that are ever logged, since clients choose their names.
const LOGGED_NAMES: usize = 1024;
/// nginx's status for a client that has hung up.
const HUNG_UP: u16 = 499;

/// What is known of a request. Its line is written when the last clone is dropped, which for a stream is at its end.
#[derive(Clone)]
pub struct RequestLog(Arc<Mutex<Line>>);

struct Line {
    /// `None` for a request of a batch file, which gets no line.
    route: Option<String>,
    arrived: Instant,
    last_progress: Instant,
    status: Option<u16>,
    reason: Option<String>,
    work: Option<Work>,
}

/// What the model has done for a request.
pub struct Work {
    pub usage: Usage,
    /// Of the first answer.
    pub timing: Timing,
    pub finish: &'static str,
}

impl RequestLog {
    pub fn new(route: Option<String>) -> Self {
        let route = route.map(|route| route.chars().take(ROUTE_CHARS).collect());
        let now = Instant::now();
        Self(Arc::new(Mutex::new(Line {
            route,
            arrived: now,
            last_progress: now,
            status: None,
            reason: None,
            work: None,
        })))
    }

    pub fn arrived(&self) -> Instant {
        self.line().arrived
    }

    pub fn set_status(&self, status: u16) {
        self.line().status.get_or_insert(status);
    }

    /// Also for an error within a stream, whose status on the wire is 200.
    pub fn fail(&self, error: &Error) {
        let mut line = self.line();
        line.status = Some(error.status);
        line.reason = Some(error.reason.clone());
    }

    pub fn set_work(&self, work: Work) {
        self.line().work = Some(work);
    }

    /// Tells how far a prompt has been read, if that has been going on for a while.
    pub fn progress(&self, read: usize, prompt: usize) {
        let mut line = self.line();
        if line.route.is_some() && line.last_progress.elapsed() >= PROGRESS_PERIOD {
            line.last_progress = Instant::now();
            tracing::info!(
                route = line.route,
                "prefill progress: {read} of {prompt} tokens ({}%)",
                100 * read / prompt
            );
        }
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let Some(route) = &self.route else { return };
        let status = self.status.unwrap_or(HUNG_UP);
        // Probes and scrapers would drown the rest.
        if status == 200 && ["GET /health", "GET /metrics"].contains(&route.as_str()) {
            return;
        }
        let work = self.work.as_ref();
        let milliseconds = |time: Duration| time.as_millis() as u64;
        macro_rules! write_line {
            ($level:ident) => {
                tracing::$level!(
                    status,
                    reason = self.reason,
                    finish = work.map(|work| tracing::field::display(work.finish)),
                    prompt_tokens = work.map(|work| work.usage.prompt),
                    cached_tokens = work.map(|work| work.usage.cached),
                    new_tokens = work.map(|work| work.usage.generated),
                    queue_ms = work.map(|work| milliseconds(work.timing.queue())),
                    prefill_ms = work.map(|work| milliseconds(work.timing.prefill())),
                    decode_ms = work.map(|work| milliseconds(work.timing.decode())),
                    total_ms = milliseconds(self.arrived.elapsed()),
                    "{}",
                    route.escape_debug()
                )
            };
        }
        match status {
            500.. => write_line!(error),
            400.. => write_line!(warn),
            _ => write_line!(info),
        }
    }
}

/// The ignored fields that have been told of.
#[derive(Default)]
pub struct Told(Mutex<HashSet<String>>);

impl Told {
    /// Those of the names that come for the first time.
    pub fn new_among(&self, names: &[String]) -> Vec<String> {
        let mut told = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        names.iter().filter(|&name| told.len() < LOGGED_NAMES && told.insert(name.clone())).cloned().collect()
    }
}
