//! `bench` without `--serve`: llama-bench's tests of prefill and decode, on the engine itself.

use super::{
    args::{BATCH_PROMPT_TOKENS, BenchArgs},
    measure_and_report,
    profile::{self, Trace},
};
use crate::{
    error::Usage,
    model::load_skill,
    terminal::{output::print_json, progress::download_bars, table::Table},
};
use anyhow::{Result, bail};
use lowbeam::{Benchmark, ExpertShares, Measurement, internal::check_apart_from_source};
use std::path::Path;

const BYTES_PER_GB: f64 = 1e9;

pub fn main(args: &BenchArgs) -> Result<()> {
    let tests = tests(args);
    let Some(needed_context) = tests.iter().map(Benchmark::context).max() else {
        bail!(Usage("-p 0 and -n 0 leave nothing to measure"));
    };
    let trace = args.trace.as_deref().map(|path| create_trace(args, path)).transpose()?;

    let model = args.load_model(needed_context)?;
    let mut models = Vec::new();
    for source in &args.skill {
        models.push(load_skill(&model, source)?);
    }
    if models.is_empty() {
        models.push(model.clone());
    }
    measure_and_report(&tests, |test| Ok(test.run_mixed(&models)?), |results| report(args, results, trace))
}

/// Every combination of the lists in the options.
fn tests(args: &BenchArgs) -> Vec<Benchmark> {
    let profile = args.profile || args.trace.is_some();
    // With `--batch`, each sequence decodes after a prompt of its own, as in llama-batched-bench.
    let prompt_before_decode = if args.batch.is_empty() { 0 } else { BATCH_PROMPT_TOKENS };
    let mut tests = Vec::new();
    for &batch in args.batch_sizes() {
        let mut add = |test: Benchmark| tests.push(test.batch(batch).repetitions(args.repetitions).profile(profile));
        for &depth in &args.depth {
            for &tokens in args.prompt_lengths().iter().filter(|&&tokens| tokens > 0) {
                add(Benchmark::prefill(tokens).depth(depth));
            }
            for &tokens in args.new_tokens.iter().filter(|&&tokens| tokens > 0) {
                add(Benchmark::decode(tokens).verify(args.verify).depth(depth.saturating_add(prompt_before_decode)));
            }
        }
    }
    tests
}

/// Opens the trace's file, which must be no part of the model or of a skill.
fn create_trace(args: &BenchArgs, path: &Path) -> Result<Trace> {
    for source in args.model.iter().chain(&args.skill) {
        check_apart_from_source(source, path, download_bars())?;
    }
    Trace::create(path)
}

/// Saves the trace and prints the results. Each is attempted even if the other fails.
fn report(args: &BenchArgs, results: &[Measurement], trace: Option<Trace>) -> Result<()> {
    let saved = match trace {
        Some(trace) => trace.save(results),
        None => Ok(()),
    };
    let printed = if args.json { print_json(&results) } else { print_tables(args, results) };
    saved.and(printed)
}

fn print_tables(args: &BenchArgs, results: &[Measurement]) -> Result<()> {
    let mut table = Table::with_header(["test", "depth", "batch", "tokens/s", "range", "load"]);
    for result in results {
        let slowest = result.samples.iter().copied().reduce(f64::min).unwrap_or(0.0);
        let fastest = result.samples.iter().copied().reduce(f64::max).unwrap_or(0.0);
        table.push([
            result.test.clone(),
            result.depth.to_string(),
            result.batch.to_string(),
            format!("{:.1}", result.tokens_per_second),
            format!("{slowest:.1} to {fastest:.1}"),
            describe_load(result),
        ]);
    }
    table.print()?;
    if args.profile {
        for result in results {
            profile::print(result)?;
        }
    }
    Ok(())
}

/// How hard the device worked: its arithmetic in prefill, and its memory traffic in decode.
fn describe_load(result: &Measurement) -> String {
    if let Some(experts) = &result.experts {
        return describe_experts(experts);
    }
    let Some(bytes_per_second) = result.bytes_per_second else {
        return format!("{:.0} GFLOP/s", result.gflops.unwrap_or(0.0));
    };
    let mut load = format!("{:.1} GB/s", bytes_per_second / BYTES_PER_GB);
    if let (Some(share), Some(bandwidth)) = (result.bus_share, result.bus_bytes_per_second) {
        load += &format!(", {:.0}% of the memory bandwidth ({:.1})", 100.0 * share, bandwidth / BYTES_PER_GB);
    }
    load
}

/// Where the experts in the host's memory went, and how fast.
fn describe_experts(experts: &ExpertShares) -> String {
    let at = |share: f64, how: &str, bytes_per_second: f64| {
        format!(", {:.0}% {how} at {:.1} GB/s", 100.0 * share, bytes_per_second / BYTES_PER_GB)
    };
    let mut text = format!("experts: {:.0}% cached", 100.0 * experts.hit_rate);
    text += &at(experts.fetched, "copied", experts.link_bytes_per_second);
    text.extend(experts.cpu_bytes_per_second.map(|speed| at(experts.computed, "on the CPU", speed)));
    text
}
