//! `lowbeam bench`: measures speed, on the engine itself or, with `--serve`, through HTTP.

mod args;
mod engine;
mod http;
mod http_client;
mod http_stats;
mod profile;

pub use args::BenchArgs;

use crate::terminal::progress::counting_bar;
use anyhow::Result;

pub fn main(args: BenchArgs) -> Result<()> {
    if args.serve { http::main(&args) } else { engine::main(&args) }
}

/// Measures the tests in order, and reports the results. If a test fails, those before it are still reported.
fn measure_and_report<Test, Measured>(
    tests: &[Test],
    measure: impl Fn(&Test) -> Result<Measured>,
    report: impl FnOnce(&[Measured]) -> Result<()>,
) -> Result<()> {
    let bar = counting_bar("measuring", tests.len(), "tests");
    let mut results = Vec::new();
    let mut outcome = Ok(());
    for test in tests {
        match measure(test) {
            Ok(result) => results.push(result),
            Err(error) => {
                outcome = Err(error);
                break;
            }
        }
        bar.inc(1);
    }
    drop(bar);
    if !results.is_empty() {
        report(&results)?;
    }
    outcome
}
