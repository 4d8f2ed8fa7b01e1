//! The server's log, on stderr.

use std::io::{self, Write};
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

/// The lines that wait while nothing reads stderr. Later ones are dropped, so that no request ever waits for the log.
const WAITING_LINES: usize = 4096;

/// The log, which a thread of its own writes. Dropping it writes the lines that still wait.
pub struct Log {
    writer: NonBlocking,
    _thread: WorkerGuard,
}

impl Log {
    /// Sends the events of `tracing` to stderr. If the process has a log already, that one keeps getting them.
    pub fn start() -> Self {
        let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(WAITING_LINES).finish(io::stderr());
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::fmt().with_writer(writer.clone()).with_target(false).finish(),
        );
        Self { writer, _thread: guard }
    }

    /// Adds a plain line. Once requests are being logged, to write to stderr directly could block for ever.
    pub fn tell(&mut self, line: &str) {
        let _ = self.writer.write_all(format!("{line}\n").as_bytes());
    }
}
