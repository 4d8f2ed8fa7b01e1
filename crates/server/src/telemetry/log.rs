//! The log: one line for each request, and never any of its text.

use super::{Usage, timing::Timing};
use crate::error::Error;
use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

/// How often a prefill that is still going on gets a line.
const PROGRESS_PERIOD: Duration = Duration::from_secs(3);
const MAX_ROUTE_CHARS: usize = 120;
/// The most ignored fields that are ever reported, since clients choose their names.
const MAX_REPORTED_FIELDS: usize = 1024;
/// nginx's status for a client that has hung up.
const STATUS_HUNG_UP: u16 = 499;
/// These get no line when they succeed, since probes, scrapers and the chat page would drown the rest.
const QUIET_ROUTES: [&str; 3] = ["GET /health", "GET /metrics", "POST /render"];

/// What is known of a request. Its line is written when the last clone is dropped, which for a stream is at its end.
#[derive(Clone)]
pub struct RequestLog(Arc<Mutex<LogEntry>>);

struct LogEntry {
    /// The method and the path. It is `None` for a request that gets no line.
    route: Option<String>,
    arrived: Instant,
    /// When the progress of its prefill was last logged.
    last_progress: Instant,
    /// It stays `None` if the client hangs up before there is a response.
    status: Option<u16>,
    /// The message of its error, if it failed.
    reason: Option<String>,
    generation: Option<GenerationSummary>,
}

/// What the model has done for a request.
pub struct GenerationSummary {
    pub usage: Usage,
    /// The timing of the first answer.
    pub timing: Timing,
    /// Why the first answer ended.
    pub finish: &'static str,
}

impl RequestLog {
    /// For a request that has just arrived. `route` is its method and its path.
    pub fn new(route: &str) -> Self {
        Self::with_route(Some(route.chars().take(MAX_ROUTE_CHARS).collect()))
    }

    /// For a request of a batch file, which gets no line.
    pub fn silent() -> Self {
        Self::with_route(None)
    }

    fn with_route(route: Option<String>) -> Self {
        let now = Instant::now();
        let entry = LogEntry { route, arrived: now, last_progress: now, status: None, reason: None, generation: None };
        Self(Arc::new(Mutex::new(entry)))
    }

    pub fn arrived(&self) -> Instant {
        self.entry().arrived
    }

    /// Records the response's status, unless an error has set one.
    pub fn set_status(&self, status: u16) {
        self.entry().status.get_or_insert(status);
    }

    /// Records an error and its status. That includes one within a stream, whose status on the wire is 200.
    pub fn set_error(&self, error: &Error) {
        let mut entry = self.entry();
        entry.status = Some(error.status);
        entry.reason = Some(error.log_message.clone());
    }

    pub fn set_generation(&self, summary: GenerationSummary) {
        self.entry().generation = Some(summary);
    }

    /// Logs how far a prefill has come, at most once in each [`PROGRESS_PERIOD`].
    pub fn prefill_progress(&self, prefilled_tokens: usize, prompt_tokens: usize) {
        let mut entry = self.entry();
        if entry.route.is_some() && entry.last_progress.elapsed() >= PROGRESS_PERIOD {
            entry.last_progress = Instant::now();
            let percent = 100 * prefilled_tokens / prompt_tokens;
            tracing::info!(
                route = entry.route,
                "prefill progress: {prefilled_tokens} of {prompt_tokens} tokens ({percent}%)"
            );
        }
    }

    fn entry(&self) -> MutexGuard<'_, LogEntry> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for LogEntry {
    fn drop(&mut self) {
        let Some(route) = &self.route else { return };
        let status = self.status.unwrap_or(STATUS_HUNG_UP);
        if status == 200 && (QUIET_ROUTES.contains(&route.as_str()) || route.starts_with("GET /page/")) {
            return;
        }
        let generation = self.generation.as_ref();
        let milliseconds = |time: Duration| time.as_millis() as u64;
        // This is a macro because `tracing` needs the level as a constant.
        macro_rules! write_line {
            ($level:ident) => {
                tracing::$level!(
                    status,
                    reason = self.reason,
                    finish = generation.map(|summary| tracing::field::display(summary.finish)),
                    prompt_tokens = generation.map(|summary| summary.usage.prompt_tokens),
                    cached_tokens = generation.map(|summary| summary.usage.cached_tokens),
                    new_tokens = generation.map(|summary| summary.usage.generated_tokens),
                    queue_ms = generation.map(|summary| milliseconds(summary.timing.queue())),
                    prefill_ms = generation.map(|summary| milliseconds(summary.timing.prefill())),
                    decode_ms = generation.map(|summary| milliseconds(summary.timing.decode())),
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

/// The names of the ignored fields that have been warned of, so that each gets only one warning.
#[derive(Default)]
pub struct ReportedFields(Mutex<HashSet<String>>);

impl ReportedFields {
    /// Remembers the names, and returns those that come for the first time.
    pub fn add(&self, names: &[String]) -> Vec<String> {
        let mut reported = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut new_names = Vec::new();
        for name in names {
            if reported.len() < MAX_REPORTED_FIELDS && reported.insert(name.clone()) {
                new_names.push(name.clone());
            }
        }
        new_names
    }
}
