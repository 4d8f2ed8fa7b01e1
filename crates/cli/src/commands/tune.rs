use crate::{
    load,
    output::{bar, print_json, print_line, print_table, tell},
};
use anyhow::Result;
use clap::builder::PossibleValuesParser;
use lowbeam::{
    Codec, Device, ModelBuilder,
    internal::{Kernel, Report, Shape, Speeds, Tuning},
};
use serde_json::{Value, json};
use std::{collections::HashSet, path::PathBuf, time::Duration};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = load::MODEL_HELP, required_unless_present = "shape")]
    model: Option<PathBuf>,
    /// Random weights of this shape in place of a model, in any --codec [default: q4tp]
    #[arg(long, value_name = "NAME", conflicts_with = "model")]
    #[arg(value_parser = PossibleValuesParser::new(ModelBuilder::shapes()))]
    shape: Option<String>,
    /// auto, cuda[:N] or wgpu[:N]
    #[arg(long, default_value_t)]
    device: Device,
    /// Quantise while loading: q4tp or q8_2f
    #[arg(long)]
    codec: Option<Codec>,
    /// How long to search; loading and the last measurement come on top
    #[arg(long, value_name = "N", default_value_t = 120)]
    seconds: usize,
    /// Tune the decoding of one sequence at these depths; 0 skips it
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',', default_value = "128,4096")]
    depth: Vec<usize>,
    /// Tune the decoding of so many sequences together; 0 skips it
    #[arg(short, long, value_name = "SEQUENCES", value_delimiter = ',', default_value = "8,32")]
    batch: Vec<usize>,
    /// Tune prefill in chunks of these sizes; 0 skips it [default: 512 and the device's own chunk]
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',')]
    prompt_tokens: Option<Vec<usize>>,
    /// Test the search: start from bad schedules, compare the result with the defaults, and store nothing
    #[arg(long, hide = true)]
    from_worst: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<()> {
    let Args { device, codec, seconds, depth: depths, batch: batches, prompt_tokens: prompts, from_worst, .. } = args;
    let tuner = Tuning { device, codec, seconds, depths, batches, prompts, from_worst }.open()?;
    let files = args.model.as_deref().map(load::open).transpose()?;
    let bar = bar("loading", 1000, "{percent}%");
    bar.enable_steady_tick(Duration::from_secs(1));
    let mut told = HashSet::new();
    let mut progress = |done: f64, doing: &str| {
        // Where no bar shows, a line for each phase and each kernel does.
        if bar.is_hidden() && told.insert(doing.to_owned()) {
            tell(format!("{:3.0}% {doing}", 100.0 * done));
        }
        bar.set_message(format!("{doing:22}"));
        bar.set_position((1000.0 * done) as u64);
    };
    let report = match files {
        Some(files) => tuner.model(files, &mut progress),
        None => tuner.random(&args.shape.unwrap_or_default(), &mut progress),
    };
    drop(bar);
    let report = report?;
    tell(format!("device: {}", report.device));
    for kernel in &report.kernels {
        kernel.failure.iter().for_each(|cause| tell(format!("note: a schedule for {} failed: {cause}", kernel.name)));
    }
    if args.json { print_json(&report) } else { print(&report, from_worst) }
}

fn title(shape: Shape) -> String {
    match shape {
        Shape { tokens: 1, batch: 1, depth } => format!("decode at {depth}"),
        Shape { tokens: 1, batch, .. } => format!("batch of {batch}"),
        Shape { tokens, .. } => format!("prefill {tokens}"),
    }
}

fn percent(gain: f64) -> String {
    format!("{:+.1}%", 100.0 * gain)
}

/// The fields of a kernel's schedule that have changed.
fn changes(kernel: &Kernel) -> Vec<String> {
    let (before, Value::Object(after)) = (json!(kernel.before), json!(kernel.after)) else { return Vec::new() };
    let changed = after.iter().filter(|(name, value)| before[name.as_str()] != **value);
    changed.map(|(name, value)| format!("{name} {} → {value}", before[name.as_str()])).collect()
}

fn print(report: &Report, from_worst: bool) -> Result<()> {
    let row = |kernel: &Kernel| {
        let (step, changes) = (title(report.shapes[kernel.shape].shape), changes(kernel).join(", "));
        let (share, tried) =
            (format!("{:.1}%", 100.0 * kernel.share), format!("{} of {}", kernel.tried, kernel.candidates));
        let gain = if changes.is_empty() { String::new() } else { percent(kernel.gain) };
        [step, kernel.name.clone(), share, tried, (kernel.failed + kernel.wrong).to_string(), gain, changes]
    };
    let header = ["step", "kernel", "share", "tried", "rejected", "gain", "schedule"].map(String::from);
    print_table(&[header].into_iter().chain(report.kernels.iter().map(row)).collect::<Vec<_>>())?;

    let row = |speeds: &Speeds| {
        let [before, after] = [speeds.before, speeds.after].map(|speed| format!("{speed:.1}"));
        let gain = match speeds.changed {
            0 => "unchanged".into(),
            _ => format!("{} ± {:.1}", percent(speeds.after / speeds.before - 1.0), 100.0 * speeds.noise),
        };
        [title(speeds.shape), before, after, gain, speeds.start.map_or(String::new(), |speed| format!("{speed:.1}"))]
    };
    let header = match from_worst {
        true => ["tokens/s", "default", "tuned", "gain", "bad start"],
        false => ["tokens/s", "before", "after", "gain", ""],
    };
    print_line("")?;
    print_table(&[header.map(String::from)].into_iter().chain(report.shapes.iter().map(row)).collect::<Vec<_>>())?;

    let Report { reference_error, tolerance, stored, folder, seconds: [load, search, measure], .. } = report;
    let count = |field: fn(&Kernel) -> usize| report.kernels.iter().map(field).sum::<usize>();
    let (tried, all) = (count(|kernel| kernel.tried), count(|kernel| kernel.candidates));
    let (failed, wrong) = (count(|kernel| kernel.failed), count(|kernel| kernel.wrong));
    let error = report.kernels.iter().map(|kernel| kernel.error).fold(0.0, f32::max);
    print_line(format!(
        "\ncandidates: {tried} of {all} tried, {failed} failed to run, {wrong} disagreed\n\
         errors: {reference_error:.1e} from the reference to the defaults, up to {error:.1e} from those to a candidate, {tolerance:.1e} allowed\n\
         seconds: {load:.0} preparing, {search:.0} searching, {measure:.0} measuring\n\
         stored: {stored} in {folder}"
    ))
}
