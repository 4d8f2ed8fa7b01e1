//! `lowbeam tune`: runs the autotuner on a GPU, and prints what it gained.

use crate::{
    args::MODEL_HELP,
    model::open_files,
    terminal::{
        output::{print_json, print_line, tell},
        progress::bar,
        table::Table,
    },
};
use anyhow::Result;
use clap::builder::PossibleValuesParser;
use lowbeam::{
    Codec, Device, ModelBuilder,
    internal::{Kernel, Report, Shape, TuneOptions, Tuner},
};
use serde_json::{Value, json};
use std::{collections::HashSet, path::PathBuf, time::Duration};

/// The tuner reports its progress as a share, which the bar counts in so many steps.
const BAR_STEPS: u64 = 1000;

#[derive(clap::Args)]
pub struct TuneArgs {
    #[arg(help = MODEL_HELP, required_unless_present = "shape")]
    model: Option<PathBuf>,
    /// Random weights of this shape in place of a model, in any --codec [default: q4tp]
    #[arg(long, value_name = "NAME", conflicts_with = "model")]
    #[arg(value_parser = PossibleValuesParser::new(ModelBuilder::shapes()))]
    shape: Option<String>,
    /// auto, cuda[:N] or wgpu[:N] (Vulkan, Metal or DirectX 12)
    #[arg(long, default_value_t)]
    device: Device,
    /// The quantisation type to encode the weights in while loading: q4tp or q8_2f
    #[arg(long)]
    codec: Option<Codec>,
    /// How long to search; loading and the last measurement come on top
    #[arg(long, value_name = "N", default_value_t = 120)]
    seconds: usize,
    /// Tune the decoding of one sequence with so many tokens in the KV cache; 0 skips it
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',', default_value = "128,4096")]
    depth: Vec<usize>,
    /// Tune the decoding of so many sequences together; 0 skips it
    #[arg(short, long, value_name = "SEQUENCES", value_delimiter = ',', default_value = "8,32")]
    batch: Vec<usize>,
    /// Tune prefill at these batch sizes; 0 skips it [default: 512 and the device's own]
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',')]
    prompt_tokens: Option<Vec<usize>>,
    /// Test the search: start from bad schedules, compare the result with the defaults, and store nothing
    #[arg(long, hide = true)]
    from_worst: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: TuneArgs) -> Result<()> {
    let report = tune(&args)?;
    tell(format!("device: {}", report.device));
    for kernel in &report.kernels {
        if let Some(cause) = &kernel.failure {
            tell(format!("note: a schedule for {} failed: {cause}", kernel.name));
        }
    }
    if args.json {
        return print_json(&report);
    }
    print_kernels(&report)?;
    print_line("")?;
    print_speeds(&report, &args)?;
    print_line("")?;
    print_summary(&report)
}

fn tune(args: &TuneArgs) -> Result<Report> {
    let tuner = Tuner::open(TuneOptions {
        device: args.device,
        codec: args.codec,
        seconds: args.seconds,
        depths: args.depth.clone(),
        batches: args.batch.clone(),
        prefill_sizes: args.prompt_tokens.clone(),
        from_worst: args.from_worst,
    })?;
    let files = args.model.as_deref().map(open_files).transpose()?;

    let bar = bar("loading", BAR_STEPS, "{percent}%");
    bar.enable_steady_tick(Duration::from_secs(1));
    let mut announced = HashSet::new();
    let mut progress = |share_done: f64, activity: &str| {
        // Where no bar shows, a line for each phase and each kernel does.
        if bar.is_hidden() && announced.insert(activity.to_owned()) {
            tell(format!("{:3.0}% {activity}", 100.0 * share_done));
        }
        bar.set_message(format!("{activity:22}"));
        bar.set_position((BAR_STEPS as f64 * share_done) as u64);
    };
    Ok(match files {
        Some(files) => tuner.tune_model(files, &mut progress)?,
        None => tuner.tune_random(args.shape.as_deref().unwrap_or_default(), &mut progress)?,
    })
}

fn step_name(shape: Shape) -> String {
    match shape {
        Shape { tokens: 1, batch: 1, depth } => format!("decode at {depth}"),
        Shape { tokens: 1, batch, .. } => format!("batch of {batch}"),
        Shape { tokens, .. } => format!("prefill {tokens}"),
    }
}

fn signed_percent(share: f64) -> String {
    format!("{:+.1}%", 100.0 * share)
}

/// The fields of a kernel's schedule that have changed, as in `threads 128 → 256`.
fn schedule_changes(kernel: &Kernel) -> Vec<String> {
    let before = json!(kernel.before);
    let Value::Object(after) = json!(kernel.after) else { return Vec::new() };
    let mut changes = Vec::new();
    for (field, new_value) in &after {
        let old_value = &before[field];
        if old_value != new_value {
            changes.push(format!("{field} {old_value} → {new_value}"));
        }
    }
    changes
}

/// Prints what the search tried and found for each kernel.
fn print_kernels(report: &Report) -> Result<()> {
    let mut table = Table::with_header(["step", "kernel", "share", "tried", "rejected", "gain", "schedule"]);
    for kernel in &report.kernels {
        let changes = schedule_changes(kernel);
        table.push([
            step_name(report.shapes[kernel.shape].shape),
            kernel.name.clone(),
            format!("{:.1}%", 100.0 * kernel.share),
            format!("{} of {}", kernel.tried, kernel.candidates),
            (kernel.failed + kernel.wrong).to_string(),
            if changes.is_empty() { String::new() } else { signed_percent(kernel.gain) },
            changes.join(", "),
        ]);
    }
    table.print()
}

/// Prints the speed of each step before and after tuning.
fn print_speeds(report: &Report, args: &TuneArgs) -> Result<()> {
    let mut table = if args.from_worst {
        Table::with_header(["tokens/s", "default", "tuned", "gain", "bad start"])
    } else {
        Table::with_header(["tokens/s", "before", "after", "gain", ""])
    };
    for speeds in &report.shapes {
        let gain = if speeds.changed == 0 {
            "unchanged".to_owned()
        } else {
            format!("{} ± {:.1}", signed_percent(speeds.after / speeds.before - 1.0), 100.0 * speeds.noise)
        };
        table.push([
            step_name(speeds.shape),
            format!("{:.1}", speeds.before),
            format!("{:.1}", speeds.after),
            gain,
            speeds.start.map(|speed| format!("{speed:.1}")).unwrap_or_default(),
        ]);
    }
    table.print()
}

/// Prints the totals over all kernels, and where the schedules were stored.
fn print_summary(report: &Report) -> Result<()> {
    let total = |count: fn(&Kernel) -> usize| report.kernels.iter().map(count).sum::<usize>();
    print_line(format!(
        "candidates: {} of {} tried, {} failed to run, {} disagreed",
        total(|kernel| kernel.tried),
        total(|kernel| kernel.candidates),
        total(|kernel| kernel.failed),
        total(|kernel| kernel.wrong),
    ))?;
    let Report { reference_error, tolerance, stored, folder, .. } = report;
    let candidate_error = report.kernels.iter().map(|kernel| kernel.error).fold(0.0, f32::max);
    print_line(format!(
        "errors: {reference_error:.1e} from the reference to the defaults, \
         up to {candidate_error:.1e} from those to a candidate, {tolerance:.1e} allowed"
    ))?;
    let [preparing, searching, measuring] = report.seconds;
    print_line(format!("seconds: {preparing:.0} preparing, {searching:.0} searching, {measuring:.0} measuring"))?;
    print_line(format!("stored: {stored} in {folder}"))
}
