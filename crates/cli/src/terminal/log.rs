//! The server's log, and that of `--debug`, on stderr.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tracing::{Level, Subscriber};
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::dynamic_filter_fn, fmt::time::uptime, layer::SubscriberExt};

/// The lines that wait while nothing reads stderr. Later ones are dropped, so that no request ever waits for the log.
const WAITING_LINES: usize = 4096;

static SHOWS_DEBUG_EVENTS: AtomicBool = AtomicBool::new(false);

/// Adds lowbeam's own debug events to the log. Without a server's log, they go to stderr with the seconds from now.
pub fn show_debug_events() {
    SHOWS_DEBUG_EVENTS.store(true, Relaxed);
    let format = tracing_subscriber::fmt().with_writer(io::stderr).with_timer(uptime());
    install(format.with_target(false).with_max_level(Level::DEBUG).finish());
}

/// Makes it the log of the process, unless there is one already.
fn install(subscriber: impl Subscriber + Send + Sync) {
    let filter = dynamic_filter_fn(|event, _| {
        *event.level() <= Level::INFO || SHOWS_DEBUG_EVENTS.load(Relaxed) && event.target().starts_with("lowbeam")
    });
    let _ = tracing::subscriber::set_global_default(subscriber.with(filter.with_max_level_hint(Level::DEBUG)));
}

/// The log, which a thread of its own writes. Dropping it writes the lines that still wait.
pub struct Log {
    writer: NonBlocking,
    _thread: WorkerGuard,
}

impl Log {
    /// Sends the events of `tracing` to stderr. If the process has a log already, that one keeps getting them.
    pub fn start() -> Self {
        let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(WAITING_LINES).finish(io::stderr());
        let format = tracing_subscriber::fmt().with_writer(writer.clone());
        install(format.with_target(false).with_max_level(Level::DEBUG).finish());
        Self { writer, _thread: guard }
    }

    /// Adds a plain line. Once requests are being logged, to write to stderr directly could block for ever.
    pub fn tell(&mut self, line: &str) {
        let _ = self.writer.write_all(format!("{line}\n").as_bytes());
    }
}
