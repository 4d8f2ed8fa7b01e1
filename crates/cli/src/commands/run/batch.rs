//! `run --batch`: the requests of a file, answered together.

use crate::{
    output::{bar, print_json, tell},
    resume::Resumed,
    signals,
};
use anyhow::{Result, ensure};
use lowbeam::Cancel;
use lowbeam_server::{Batch, Line};
use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};

/// The failures that stderr names; the output has them all.
const NAMED_FAILURES: usize = 10;

/// The outcomes go to the resumed file if there is one, and otherwise to stdout.
pub fn main(batch: &Batch, requests: &[Line], mut resumed: Option<Resumed>) -> Result<()> {
    let stop = Cancel::new();
    let signal = stop_on_signal(&stop)?;
    let start = Instant::now();
    let bar = bar("answering", requests.len() as u64, "{pos} of {len} requests");
    bar.tick();
    let (mut ended, mut tokens, mut cut, mut looped, mut failed) = (0, 0, 0, 0, 0);
    batch.run(
        requests,
        &stop,
        || bar.inc(1),
        |outcome| {
            ended += 1;
            tokens += outcome.generated_tokens;
            cut += outcome.cut;
            looped += outcome.looped;
            failed += usize::from(outcome.error.is_some());
            bar.suspend(|| {
                if !outcome.ignored.is_empty() {
                    tell(format!("warning: ignored, from line {} on: {}", outcome.line, outcome.ignored.join(", ")));
                }
                if let Some(error) = outcome.error.filter(|_| failed <= NAMED_FAILURES) {
                    tell(format!("line {}: {error}", outcome.line));
                }
                match &mut resumed {
                    Some(resumed) => resumed.add(outcome.line, &outcome.json),
                    None => print_json(&outcome.json)?,
                }
                anyhow::Ok(())
            })
        },
    )?;
    drop(bar);
    resumed.map_or(Ok(()), Resumed::save)?;

    let seconds = start.elapsed().as_secs_f64();
    let speed = tokens as f64 / seconds;
    tell(format!("requests answered: {}; tokens: {tokens} in {seconds:.1} s, {speed:.1} a second", ended - failed));
    if cut > looped {
        tell(format!("note: answers cut by their limit of tokens or by the context: {}", cut - looped));
    }
    if looped > 0 {
        tell(format!("note: answers cut because they kept repeating themselves: {looped}"));
    }
    if let Some(&signal) = signal.get().filter(|_| ended < requests.len()) {
        let left = requests.len() - ended;
        tell(format!("stopped with {left} requests left; to answer those, run this again with --resume OUTPUT"));
        signals::exit(signal);
    }
    ensure!(failed == 0, "{failed} of {ended} requests failed; their lines of output have the cause as \"error\"");
    Ok(())
}

/// The first signal stops the work, and is noted in the result. A later one ends the process at once.
fn stop_on_signal(stop: &Cancel) -> Result<Arc<OnceLock<i32>>> {
    let first = Arc::new(OnceLock::new());
    let (noted, stop) = (first.clone(), stop.clone());
    let mut since: Option<Instant> = None;
    signals::on_signal(move |signal| {
        // `timeout` and some shells send one signal twice.
        if since.get_or_insert_with(Instant::now).elapsed().as_secs() >= 1 {
            signals::exit(signal);
        }
        noted.get_or_init(|| signal);
        stop.cancel();
    })?;
    Ok(first)
}
