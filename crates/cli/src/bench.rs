use crate::{
    Usage, load,
    output::{bar, print_json, print_table},
    profile::{self, Trace},
};
use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use lowbeam::{Benchmark, Measurement, ModelBuilder};
use std::path::PathBuf;

const PROMPT_TOKENS: usize = 512;
/// As llama-batched-bench is usually run.
const BATCH_PROMPT_TOKENS: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = load::MODEL_HELP, required_unless_present = "shape")]
    model: Option<PathBuf>,
    /// Random weights of this shape in place of a model, in any --codec [default: q4tp]
    #[arg(long, value_name = "NAME", conflicts_with = "model")]
    #[arg(value_parser = PossibleValuesParser::new(ModelBuilder::shapes()))]
    shape: Option<String>,
    /// Prompt tokens to read, or a list; 0 skips the test [default: 512, or 128 with --batch]
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',')]
    prompt_tokens: Vec<usize>,
    /// Tokens to generate, or a list; 0 skips the test
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',', default_value = "128")]
    new_tokens: Vec<usize>,
    /// Tokens in the cache before each test, or a list
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',', default_value = "0")]
    depth: Vec<usize>,
    /// Run so many sequences together, or a list; each generates after a prompt of 128 tokens, and speeds are totals
    #[arg(short, long, value_name = "SEQUENCES", value_delimiter = ',')]
    batch: Vec<usize>,
    /// Timed runs of each test, after a warm-up; the median counts
    #[arg(short, long, value_name = "N", default_value_t = 5)]
    repetitions: usize,
    /// Also report the time by op, from one more run of each test
    #[arg(long)]
    profile: bool,
    /// Write those runs as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: load::Options,
}

impl Args {
    /// Every combination of the lists.
    fn tests(&self) -> Vec<Benchmark> {
        let (batches, prompt, decode_depth) = match self.batch.as_slice() {
            [] => (&[1][..], [PROMPT_TOKENS], 0),
            batches => (batches, [BATCH_PROMPT_TOKENS], BATCH_PROMPT_TOKENS),
        };
        let prompts = if self.prompt_tokens.is_empty() { &prompt[..] } else { &self.prompt_tokens };
        let (mut tests, profile) = (Vec::new(), self.profile || self.trace.is_some());
        for (&batch, &depth) in batches.iter().flat_map(|batch| self.depth.iter().map(move |depth| (batch, depth))) {
            let prefills = prompts.iter().filter(|&&n| n > 0).map(|&n| Benchmark::prefill(n).depth(depth));
            let decode = |&n: &usize| Benchmark::decode(n).depth(depth.saturating_add(decode_depth));
            let both = prefills.chain(self.new_tokens.iter().filter(|&&n| n > 0).map(decode));
            tests.extend(both.map(|test| test.batch(batch).repetitions(self.repetitions).profile(profile)));
        }
        tests
    }
}

pub fn main(mut args: Args) -> Result<()> {
    let tests = args.tests();
    ensure!(!tests.is_empty(), Usage("-p 0 and -n 0 leave nothing to measure"));
    let trace = args.trace.map(Trace::create).transpose()?;

    args.load.context = args.load.context.or(tests.iter().map(Benchmark::context).max());
    let builder = args.load.builder().sequences(args.batch.into_iter().max().unwrap_or(1));
    let model = load::Loaded::new(match &args.shape {
        Some(shape) => builder.random(shape)?,
        None => builder.load(args.model.unwrap_or_default())?,
    });
    let bar = bar("measuring", tests.len() as u64, "{pos} of {len} tests");
    bar.tick();
    // A test that fails does not cost the results before it.
    let mut results = Vec::new();
    let outcome =
        tests.iter().try_for_each(|test| test.run(&model).map(|result| results.push(result)).inspect(|()| bar.inc(1)));
    drop(bar);
    if !results.is_empty() {
        let saved = trace.map_or(Ok(()), |trace| trace.save(&results));
        let printed = if args.json { print_json(&results) } else { print(&results, args.profile) };
        saved.and(printed)?;
    }
    Ok(outcome?)
}

fn print(results: &[Measurement], profiles: bool) -> Result<()> {
    let header = ["test", "depth", "batch", "tokens/s", "range", "load"].map(String::from);
    print_table(&[header].into_iter().chain(results.iter().map(row)).collect::<Vec<_>>())?;
    results.iter().filter(|_| profiles).try_for_each(profile::print)
}

fn row(result: &Measurement) -> [String; 6] {
    let [least, most] = [f64::min, f64::max].map(|pick| result.samples.iter().copied().reduce(pick).unwrap_or(0.0));
    let mut load = match result.bytes_per_second {
        Some(bytes) => format!("{:.1} GB/s", bytes / 1e9),
        None => format!("{:.0} GFLOP/s", result.gflops.unwrap_or(0.0)),
    };
    if let (Some(share), Some(bus)) = (result.bus_share, result.bus_bytes_per_second) {
        load += &format!(", {:.0}% of the bus's {:.1}", 100.0 * share, bus / 1e9);
    }
    let (speed, range) = (format!("{:.1}", result.tokens_per_second), format!("{least:.1} to {most:.1}"));
    [result.test.clone(), result.depth.to_string(), result.batch.to_string(), speed, range, load]
}
