use crate::{
    Usage, load,
    output::{bar, print_json, print_table},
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
    /// Tokens in the cache before each test
    #[arg(short, long, value_name = "TOKENS", default_value_t = 0)]
    depth: usize,
    /// Run so many sequences together, each generating after a prompt of 128 tokens; speeds are totals
    #[arg(short, long, value_name = "SEQUENCES")]
    batch: Option<usize>,
    /// Timed runs of each test, after a warm-up; the median counts
    #[arg(short, long, value_name = "N", default_value_t = 5)]
    repetitions: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: load::Options,
}

pub fn main(mut args: Args) -> Result<()> {
    if args.prompt_tokens.is_empty() {
        args.prompt_tokens.push(if args.batch.is_some() { BATCH_PROMPT_TOKENS } else { PROMPT_TOKENS });
    }
    let batch = args.batch.unwrap_or(1);
    let decode_depth = args.depth.saturating_add(args.batch.map_or(0, |_| BATCH_PROMPT_TOKENS));
    let prefills = args.prompt_tokens.iter().filter(|&&n| n > 0).map(|&n| Benchmark::prefill(n).depth(args.depth));
    let decodes = args.new_tokens.iter().filter(|&&n| n > 0).map(|&n| Benchmark::decode(n).depth(decode_depth));
    let tests: Vec<_> = prefills.chain(decodes).map(|test| test.batch(batch).repetitions(args.repetitions)).collect();
    ensure!(!tests.is_empty(), Usage("-p 0 and -n 0 leave nothing to measure"));

    args.load.context = args.load.context.or(tests.iter().map(Benchmark::context).max());
    let builder = args.load.builder().sequences(batch);
    let model = load::Loaded::new(match &args.shape {
        Some(shape) => builder.random(shape)?,
        None => builder.load(args.model.unwrap_or_default())?,
    });
    let bar = bar("measuring", tests.len() as u64, "{pos} of {len} tests");
    bar.tick();
    let results = tests.iter().map(|test| test.run(&model).inspect(|_| bar.inc(1))).collect::<Result<Vec<_>, _>>()?;
    drop(bar);
    if args.json {
        return print_json(&results);
    }
    let header = ["test", "depth", "batch", "tokens/s", "range", "load"].map(String::from);
    print_table(&[header].into_iter().chain(results.iter().map(row)).collect::<Vec<_>>())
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
