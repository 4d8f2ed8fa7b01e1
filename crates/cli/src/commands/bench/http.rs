//! `bench --serve`: throughput and latency as the clients of a server see them.

use super::{
    args::BenchArgs,
    http_client::{Client, Workload, random_ids},
    http_stats::{Percentiles, ServeMeasurement, summarise},
    measure_and_report,
};
use crate::{
    args::api_keys,
    error::Usage,
    process::open_files::allow_connections,
    terminal::{output::print_json, table::Table},
};
use anyhow::{Result, ensure};
use lowbeam_server::{Pinned, Server};
use std::net::TcpListener;

const MAX_STREAMS: usize = 1024;
const MAX_TOKENS: usize = 1 << 20;
const MAX_REPETITIONS: usize = 10_000;

pub fn main(args: &BenchArgs) -> Result<()> {
    let workloads = workloads(args);
    ensure!(
        workloads.iter().all(is_within_limits),
        Usage("--serve takes 1 to 1,024 streams, and lengths of 1 to 1,048,576 tokens")
    );
    ensure!((1..=MAX_REPETITIONS).contains(&args.repetitions), Usage("the repetitions must be from 1 to 10,000"));
    // Both ends of each connection may be in this process.
    allow_connections(2 * args.largest_batch() as u32);

    if let Some(url) = &args.url {
        ensure!(url.starts_with("http://"), Usage("--url must start with http://"));
        let keys = api_keys(None, None)?;
        let client = Client::connect(url, keys.first().map(String::as_str))?;
        return run(args, &client, &workloads);
    }
    let needed_context = workloads.iter().map(Workload::tokens_per_stream).max().unwrap_or(1);
    let model = args.load_model(needed_context)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    let _running = Server::new(Pinned::new(model.clone(), "bench")).start(listener)?;
    run(args, &Client::connect(&url, None)?, &workloads)
}

/// Every combination of the lists in the options.
fn workloads(args: &BenchArgs) -> Vec<Workload> {
    let prefix_tokens = args.prefix.unwrap_or(0);
    let mut workloads = Vec::new();
    for &streams in args.batch_sizes() {
        for &prompt_tokens in args.prompt_lengths() {
            for &new_tokens in &args.new_tokens {
                workloads.push(Workload { streams, prefix_tokens, prompt_tokens, new_tokens });
            }
        }
    }
    workloads
}

fn is_within_limits(workload: &Workload) -> bool {
    (1..=MAX_STREAMS).contains(&workload.streams)
        && workload.prefix_tokens <= MAX_TOKENS
        && (1..=MAX_TOKENS).contains(&workload.prompt_tokens)
        && (1..=MAX_TOKENS).contains(&workload.new_tokens)
}

fn run(args: &BenchArgs, client: &Client, workloads: &[Workload]) -> Result<()> {
    measure_and_report(
        workloads,
        |&workload| measure(client, workload, args.repetitions),
        |results| if args.json { print_json(&results) } else { print_table(results) },
    )
}

fn measure(client: &Client, workload: Workload, repetitions: usize) -> Result<ServeMeasurement> {
    let mut waves = Vec::new();
    let mut cold_first_token_ms = Vec::new();
    for run in 0..=repetitions {
        // Each run has a prefix of its own, which a lone request brings into the server's prefix cache.
        let prefix = random_ids(workload.prefix_tokens);
        let mut cold = None;
        if !prefix.is_empty() {
            cold = Some(client.send_one(&prefix, Workload { new_tokens: 1, ..workload })?.first_token_ms());
        }
        let wave = client.send_wave(&prefix, workload)?;
        let is_warm_up = run == 0;
        if !is_warm_up {
            waves.push(wave);
            cold_first_token_ms.extend(cold);
        }
    }
    Ok(summarise(workload, &waves, &cold_first_token_ms))
}

fn print_table(results: &[ServeMeasurement]) -> Result<()> {
    let mut table = Table::with_header([
        "streams",
        "prefix+prompt+new",
        "tokens/s",
        "decoding",
        "first token ms (p50 p90 p99)",
        "between tokens ms",
        "cold ms",
    ]);
    for result in results {
        let Workload { streams, prefix_tokens, prompt_tokens, new_tokens } = result.workload;
        table.push([
            streams.to_string(),
            format!("{prefix_tokens}+{prompt_tokens}+{new_tokens}"),
            format!("{:.1}", result.tokens_per_second),
            number_cell(result.decode_tokens_per_second),
            percentiles_cell(result.first_token_ms),
            percentiles_cell(result.inter_token_ms),
            number_cell(result.cold_first_token_ms),
        ]);
    }
    table.print()
}

fn number_cell(number: Option<f64>) -> String {
    number.map_or("-".into(), |number| format!("{number:.1}"))
}

fn percentiles_cell(percentiles: Option<Percentiles>) -> String {
    percentiles.map_or("-".into(), |Percentiles { p50, p90, p99 }| format!("{p50:.1} {p90:.1} {p99:.1}"))
}
