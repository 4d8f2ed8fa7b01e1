//! `run --batch`: the requests of a file, answered together.

use crate::output::{bar, print_json, tell};
use anyhow::{Result, ensure};
use lowbeam_server::Batch;
use std::time::Instant;

/// The failures that stderr names; stdout has them all.
const NAMED_FAILURES: usize = 10;

pub fn main(batch: &Batch, text: &str) -> Result<()> {
    let (requests, start) = (Batch::requests(text).count(), Instant::now());
    let bar = bar("answering", requests as u64, "{pos} of {len} requests");
    bar.tick();
    let (mut tokens, mut cut, mut failed) = (0, 0, 0);
    batch.run(
        text,
        || bar.inc(1),
        |outcome| {
            (tokens, cut) = (tokens + outcome.generated_tokens, cut + outcome.cut);
            failed += usize::from(outcome.error.is_some());
            bar.suspend(|| {
                if !outcome.ignored.is_empty() {
                    tell(format!("warning: ignored, from line {} on: {}", outcome.line, outcome.ignored.join(", ")));
                }
                if let Some(error) = outcome.error.filter(|_| failed <= NAMED_FAILURES) {
                    tell(format!("line {}: {error}", outcome.line));
                }
                print_json(&outcome.json)
            })
        },
    )?;
    drop(bar);
    let seconds = start.elapsed().as_secs_f64();
    let (answered, speed) = (requests - failed, tokens as f64 / seconds);
    tell(format!("requests answered: {answered}; tokens: {tokens} in {seconds:.1} s, {speed:.1} a second"));
    if cut > 0 {
        tell(format!("note: answers cut by their limit of tokens or by the context: {cut}"));
    }
    ensure!(failed == 0, "{failed} of {requests} requests failed; their lines of output have the cause as \"error\"");
    Ok(())
}
