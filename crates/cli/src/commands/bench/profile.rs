//! `bench --profile` and `--trace`.

use crate::output::{print_line, print_table};
use anyhow::{Context, Result, ensure};
use lowbeam::{Measurement, OpTime};
use lowbeam_format::PartialFile;
use serde_json::json;
use std::{
    collections::BTreeSet,
    io::{self, BufWriter, Write},
    path::PathBuf,
};

fn title(result: &Measurement) -> String {
    format!("{}, depth {}, batch {}", result.test, result.depth, result.batch)
}

pub fn print(result: &Measurement) -> Result<()> {
    let row = |op: &OpTime| {
        let (calls, mean) = (format!("{:.1}", op.calls_per_step), format!("{:.1}", op.mean_microseconds));
        let name = if op.lane.is_empty() { op.name.clone() } else { format!("{}: {}", op.lane, op.name) };
        [name, calls.trim_end_matches(".0").into(), mean, format!("{:.1}%", 100.0 * op.share)]
    };
    let header = [&title(result), "calls a step", "mean µs", "share"].map(String::from);
    print_line("")?;
    print_table(&[header].into_iter().chain(result.profile.iter().map(row)).collect::<Vec<_>>())
}

/// A trace in Chrome's JSON format. It has a temporary name until it is whole.
pub struct Trace {
    path: PathBuf,
    file: PartialFile,
}

impl Trace {
    /// Refuses a path that cannot be written, before anything is measured.
    pub fn create(path: PathBuf) -> Result<Self> {
        let replaceable = path.metadata().map_or(true, |old| old.is_file());
        ensure!(replaceable, "{} is not a plain file; name one for the trace", path.display());
        crate::signals::remove_partial_files_on_signal()?;
        let file = PartialFile::create(&path);
        Ok(Self { file: file.with_context(|| format!("cannot write {}", path.display()))?, path })
    }

    pub fn save(mut self, results: &[Measurement]) -> Result<()> {
        let written = write(BufWriter::new(&mut self.file), results);
        let saved = written.and_then(|()| self.file.finish());
        saved.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// A track for each test, and for each of its devices.
fn write(mut out: impl Write, results: &[Measurement]) -> io::Result<()> {
    // Whole nanoseconds, in microseconds, so that rounding cannot make neighbours overlap.
    let nanoseconds = |seconds: f64| (seconds * 1e9).round();
    out.write_all(br#"{"traceEvents":["#)?;
    let tracks = results.iter().flat_map(|result| {
        let lanes: BTreeSet<&str> = result.profile.iter().map(|op| op.lane.as_str()).collect();
        lanes.into_iter().map(move |lane| (result, lane))
    });
    for (track, (result, lane)) in (1..).zip(tracks) {
        let title = if lane.is_empty() { title(result) } else { format!("{}: {lane}", title(result)) };
        let name = json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": { "name": title } });
        write!(out, "{}\n{name}", if track > 1 { "," } else { "" })?;
        let ops = result.profile.iter().filter(|op| op.lane == lane);
        for (op, call) in ops.flat_map(|op| op.calls.iter().map(move |call| (op, call))) {
            let (start, end) = (nanoseconds(call.start), nanoseconds(call.end));
            let (ts, dur) = (start / 1e3, (end - start) / 1e3);
            write!(out, ",\n{}", json!({ "ph": "X", "name": op.name, "pid": 1, "tid": track, "ts": ts, "dur": dur }))?;
        }
    }
    out.write_all(b"\n]}\n")?;
    out.flush()
}
