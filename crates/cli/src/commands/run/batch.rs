//! `run --batch`: the requests of a file, answered together.

use super::resume::AnswerFile;
use crate::{
    process::signals,
    terminal::{
        output::{print_json, tell},
        progress::counting_bar,
    },
};
use anyhow::{Result, ensure};
use lowbeam::Cancel;
use lowbeam_server::{Batch, BatchLine, Outcome};
use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

/// The failures that stderr names; the output has them all.
const NAMED_FAILURES: usize = 10;
/// `timeout` and some shells send one signal twice, so signals within this time of the first count as that one.
const SIGNAL_ECHO: Duration = Duration::from_secs(1);

/// Counts over the requests that have ended so far.
#[derive(Default)]
struct Tally {
    ended: usize,
    failed: usize,
    generated_tokens: usize,
    /// The answers that were cut short for any reason.
    cut: usize,
    /// Those of them that had fallen into a loop.
    looped: usize,
}

impl Tally {
    /// Counts an outcome, and tells the user what was wrong with its request.
    fn add(&mut self, outcome: &Outcome) {
        self.ended += 1;
        self.generated_tokens += outcome.generated_tokens;
        self.cut += outcome.cut;
        self.looped += outcome.looped;
        if !outcome.ignored.is_empty() {
            tell(format!("warning: ignored, from line {} on: {}", outcome.line, outcome.ignored.join(", ")));
        }
        if let Some(error) = &outcome.error {
            self.failed += 1;
            if self.failed <= NAMED_FAILURES {
                tell(format!("line {}: {error}", outcome.line));
            }
        }
    }

    fn tell_summary(&self, seconds: f64) {
        let answered = self.ended - self.failed;
        let tokens = self.generated_tokens;
        let speed = tokens as f64 / seconds;
        tell(format!("requests answered: {answered}; tokens: {tokens} in {seconds:.1} s, {speed:.1} a second"));
        if self.cut > self.looped {
            tell(format!("note: answers cut by their limit of tokens or by the context: {}", self.cut - self.looped));
        }
        if self.looped > 0 {
            tell(format!("note: answers cut because they kept repeating themselves: {}", self.looped));
        }
    }
}

/// Answers the requests. Their outcomes go to `answer_file` if there is one, and otherwise to stdout.
pub fn main(batch: &Batch, requests: &[BatchLine], mut answer_file: Option<AnswerFile>) -> Result<()> {
    let stop = Cancel::new();
    let first_signal = stop_on_signal(stop.clone())?;
    let start = Instant::now();
    let bar = counting_bar("answering", requests.len(), "requests");
    let mut tally = Tally::default();
    let mut write_outcome = |outcome: Outcome| -> Result<()> {
        tally.add(&outcome);
        match &mut answer_file {
            Some(file) => file.add(outcome.line, &outcome.json),
            None => print_json(&outcome.json)?,
        }
        Ok(())
    };
    batch.run(requests, &stop, || bar.inc(1), |outcome| bar.suspend(|| write_outcome(outcome)))?;
    drop(bar);
    if let Some(file) = answer_file {
        file.save()?;
    }

    tally.tell_summary(start.elapsed().as_secs_f64());
    let Tally { ended, failed, .. } = tally;
    if let Some(&signal) = first_signal.get()
        && ended < requests.len()
    {
        let remaining = requests.len() - ended;
        tell(format!("stopped with {remaining} requests left; to answer those, run this again with --resume OUTPUT"));
        signals::exit(signal);
    }
    ensure!(failed == 0, "{failed} of {ended} requests failed; their lines of output have the cause as \"error\"");
    Ok(())
}

/// The first signal sets `stop`, and its number goes into the returned cell. A later one ends the process at once.
fn stop_on_signal(stop: Cancel) -> Result<Arc<OnceLock<i32>>> {
    let first_signal = Arc::new(OnceLock::new());
    let for_handler = first_signal.clone();
    let mut first_time: Option<Instant> = None;
    signals::on_signal(move |signal| {
        if first_time.get_or_insert_with(Instant::now).elapsed() >= SIGNAL_ECHO {
            signals::exit(signal);
        }
        for_handler.get_or_init(|| signal);
        stop.cancel();
    })?;
    Ok(first_signal)
}
