use crate::{
    Usage,
    bench_serve::{self, Client},
    input::is_same_file,
    load,
    output::{bar, print_json, print_table},
    profile::{self, Trace},
    serve,
};
use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use lowbeam::{Benchmark, Draft, Measurement, ModelBuilder};
use lowbeam_server::Server;
use std::{net::TcpListener, path::PathBuf};

const PROMPT_TOKENS: usize = 512;
/// As llama-batched-bench is usually run.
const BATCH_PROMPT_TOKENS: usize = 128;
const MAX_STREAMS: usize = 1024;
const MAX_SERVED_TOKENS: usize = 1 << 20;
const MAX_REPETITIONS: usize = 10_000;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = load::MODEL_HELP, required_unless_present_any = ["shape", "url"])]
    model: Option<PathBuf>,
    /// Random weights of this shape in place of a model, in any --codec [default: q4tp]
    #[arg(long, value_name = "NAME", conflicts_with = "model")]
    #[arg(value_parser = PossibleValuesParser::new(ModelBuilder::shapes()))]
    shape: Option<String>,
    /// Prompt tokens to read, or a list; 0 skips the test [default: 512, or 128 with --batch or --serve]
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',')]
    prompt_tokens: Vec<usize>,
    /// Tokens to generate, or a list; 0 skips the test
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',', default_value = "128")]
    new_tokens: Vec<usize>,
    /// Tokens in the cache before each test, or a list
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',', default_value = "0")]
    depth: Vec<usize>,
    /// Run so many sequences together, or a list; each generates after a prompt of 128 tokens, and speeds are totals
    #[arg(short, long, visible_alias = "streams", value_name = "SEQUENCES", value_delimiter = ',')]
    batch: Vec<usize>,
    /// Make each step of decoding verify so many tokens, as speculation does; all guesses are wrong
    #[arg(long, value_name = "TOKENS", conflicts_with = "serve", default_value_t = 1)]
    verify: usize,
    #[arg(long, value_name = "NAME_OR_PATH", help = format!("{}; if repeated, sequences take them in turn", load::SKILL_HELP))]
    #[arg(conflicts_with = "serve")]
    skill: Vec<PathBuf>,
    /// Timed runs of each test, after a warm-up; the median counts
    #[arg(short, long, value_name = "N", default_value_t = 5)]
    repetitions: usize,
    /// Also report the time by op, from one more run of each test
    #[arg(long)]
    profile: bool,
    /// Write those runs as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Measure over HTTP, with --batch streams: a server of its own, or the one at --url
    #[arg(long, conflicts_with_all = ["depth", "profile", "trace"])]
    serve: bool,
    /// A running server in place of a model, such as http://127.0.0.1:8080; its key goes in $LOWBEAM_API_KEY
    #[arg(long, requires = "serve", conflicts_with_all = ["model", "shape"], conflicts_with_all = load::Options::ids())]
    url: Option<String>,
    /// With --serve: tokens that all prompts share, before their own
    #[arg(long, value_name = "TOKENS", requires = "serve")]
    prefix: Option<usize>,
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
            let decode =
                |&n: &usize| Benchmark::decode(n).verify(self.verify).depth(depth.saturating_add(decode_depth));
            let both = prefills.chain(self.new_tokens.iter().filter(|&&n| n > 0).map(decode));
            tests.extend(both.map(|test| test.batch(batch).repetitions(self.repetitions).profile(profile)));
        }
        tests
    }

    fn load(&self, sequences: usize) -> Result<load::Loaded> {
        let builder = self.load.builder().sequences(sequences).draft(self.load.draft.clone().unwrap_or(Draft::Off));
        Ok(load::Loaded::new(match &self.shape {
            Some(shape) => builder.random(shape)?,
            None => builder.load(self.model.clone().unwrap_or_default())?,
        }))
    }
}

fn over_http(mut args: Args) -> Result<()> {
    let or = |list: &[usize], default| if list.is_empty() { vec![default] } else { list.to_vec() };
    let (batches, prefix_tokens, mut tests) = (or(&args.batch, 1), args.prefix.unwrap_or(0), Vec::new());
    for &streams in &batches {
        for prompt_tokens in or(&args.prompt_tokens, BATCH_PROMPT_TOKENS) {
            let test = |&new_tokens| bench_serve::Test { streams, prefix_tokens, prompt_tokens, new_tokens };
            tests.extend(args.new_tokens.iter().map(test));
        }
    }
    let in_range = |test: &bench_serve::Test| {
        let tokens = [test.prefix_tokens.max(1), test.prompt_tokens, test.new_tokens];
        (1..=MAX_STREAMS).contains(&test.streams) && tokens.iter().all(|n| (1..=MAX_SERVED_TOKENS).contains(n))
    };
    ensure!(
        tests.iter().all(in_range),
        Usage("--serve takes 1 to 1,024 streams, and lengths of 1 to 1,048,576 tokens")
    );
    ensure!((1..=MAX_REPETITIONS).contains(&args.repetitions), Usage("the repetitions must be from 1 to 10,000"));
    let streams = batches.into_iter().max().unwrap_or(1);
    serve::allow_files(2 * streams as u32);
    if let Some(url) = &args.url {
        ensure!(url.starts_with("http://"), Usage("--url must start with http://"));
        let client = Client::connect(url, serve::api_keys(None, None)?.first().map(String::as_str))?;
        return client.run(&tests, args.repetitions, args.json);
    }
    let lengths = tests.iter().map(|test| test.prefix_tokens + test.prompt_tokens + test.new_tokens);
    args.load.context = args.load.context.or(lengths.max());
    let model = args.load(streams)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    let _running = Server::new(model.clone(), "bench").start(listener)?;
    Client::connect(&url, None)?.run(&tests, args.repetitions, args.json)
}

pub fn main(mut args: Args) -> Result<()> {
    if args.serve {
        return over_http(args);
    }
    let tests = args.tests();
    ensure!(!tests.is_empty(), Usage("-p 0 and -n 0 leave nothing to measure"));
    if let Some(trace) = args.trace.as_ref().filter(|trace| trace.exists()) {
        let is_model = args.model.iter().filter_map(|model| load::open(model).ok()).any(|files| files.has_file(trace));
        let is_skill = args
            .skill
            .iter()
            .any(|skill| [trace.as_path(), trace.parent().unwrap_or(trace)].iter().any(|it| is_same_file(it, skill)));
        ensure!(!is_model && !is_skill, Usage("the trace would overwrite the model or a skill; name another file"));
    }
    let trace = args.trace.take().map(Trace::create).transpose()?;

    args.load.context = args.load.context.or(tests.iter().map(Benchmark::context).max());
    let model = args.load(args.batch.iter().copied().max().unwrap_or(1))?;
    let mut models = args.skill.iter().map(|source| load::skill(&model, source)).collect::<Result<Vec<_>>>()?;
    models.extend(models.is_empty().then(|| model.clone()));
    let bar = bar("measuring", tests.len() as u64, "{pos} of {len} tests");
    bar.tick();
    // A test that fails does not cost the results before it.
    let mut results = Vec::new();
    let outcome = tests
        .iter()
        .try_for_each(|test| test.run_mixed(&models).map(|result| results.push(result)).inspect(|()| bar.inc(1)));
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
