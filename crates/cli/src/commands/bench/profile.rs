//! `bench --profile` and `--trace`: where the time of a test went, as a table and as a timeline.

use crate::{
    process::signals,
    terminal::{output::print_line, table::Table},
};
use anyhow::{Context, Result, ensure};
use lowbeam::{Measurement, OpTime};
use lowbeam_format::PartialFile;
use serde_json::{Value, json};
use std::{
    collections::BTreeSet,
    io::{self, BufWriter, Write},
    ops::Range,
    path::{Path, PathBuf},
};

fn title(result: &Measurement) -> String {
    format!("{}, depth {}, batch {}", result.test, result.depth, result.batch)
}

/// Prints a test's time by op, after a blank line.
pub fn print(result: &Measurement) -> Result<()> {
    let mut table = Table::with_header([&title(result), "calls a step", "mean µs", "share"]);
    for op in &result.profile {
        table.push([
            if op.lane.is_empty() { op.name.clone() } else { format!("{}: {}", op.lane, op.name) },
            format!("{:.1}", op.calls_per_step).trim_end_matches(".0").to_owned(),
            format!("{:.1}", op.mean_microseconds),
            format!("{:.1}%", 100.0 * op.share),
        ]);
    }
    print_line("")?;
    table.print()
}

/// A file for a trace in Chrome's JSON format. It has a temporary name until it is whole.
pub struct Trace {
    path: PathBuf,
    file: PartialFile,
}

impl Trace {
    /// Refuses a path that cannot be written, before anything is measured.
    pub fn create(path: &Path) -> Result<Self> {
        let is_special = path.metadata().is_ok_and(|existing| !existing.is_file());
        ensure!(!is_special, "{} is not a plain file; name one for the trace", path.display());
        signals::remove_partial_files_on_signal()?;
        let file = PartialFile::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.to_owned(), file })
    }

    pub fn save(self, results: &[Measurement]) -> Result<()> {
        let Self { path, mut file } = self;
        let written = write_events(BufWriter::new(&mut file), results);
        written.and_then(|()| file.finish()).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Writes a track for each test and each of its devices, with an event for each call of an op.
fn write_events(mut writer: impl Write, results: &[Measurement]) -> io::Result<()> {
    writer.write_all(br#"{"traceEvents":["#)?;
    let mut track = 0;
    for result in results {
        let lanes: BTreeSet<&str> = result.profile.iter().map(|op| op.lane.as_str()).collect();
        for lane in lanes {
            if track > 0 {
                writer.write_all(b",")?;
            }
            track += 1;
            write!(writer, "\n{}", track_name_event(track, result, lane))?;
            for op in result.profile.iter().filter(|op| op.lane == lane) {
                for call in &op.calls {
                    write!(writer, ",\n{}", call_event(track, op, call))?;
                }
            }
        }
    }
    writer.write_all(b"\n]}\n")?;
    writer.flush()
}

/// A metadata ("M") event that names a track, which the format calls a thread.
fn track_name_event(track: usize, result: &Measurement, lane: &str) -> Value {
    let name = if lane.is_empty() { title(result) } else { format!("{}: {lane}", title(result)) };
    json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": { "name": name } })
}

/// A complete ("X") event, whose start and duration are in microseconds.
fn call_event(track: usize, op: &OpTime, seconds: &Range<f64>) -> Value {
    // Both ends are rounded to whole nanoseconds first, so that rounding cannot make neighbours overlap.
    let start_ns = (seconds.start * 1e9).round();
    let end_ns = (seconds.end * 1e9).round();
    let duration_ns = end_ns - start_ns;
    json!({ "ph": "X", "name": op.name, "pid": 1, "tid": track, "ts": start_ns / 1e3, "dur": duration_ns / 1e3 })
}
