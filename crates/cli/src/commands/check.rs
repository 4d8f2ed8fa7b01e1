//! `lowbeam check`: opens the devices, and prints what the checks and timings find.

use crate::{
    args::DeviceArgs,
    error::{Usage, is_usage, one_line},
    model::tell_compiled_kernels,
    terminal::{
        output::{print_json, print_line, tell, tell_notes},
        progress::counting_bar,
        table::Table,
    },
};
use anyhow::{Result, anyhow, ensure};
use lowbeam::{
    CpuIsa, Device,
    internal::{DeviceSet, DeviceSettings, Placement},
};
use lowbeam_diagnostics::check::{
    self, Failure, Report, Verdict,
    speed::{self, Timing},
};
use std::{
    sync::{Arc, mpsc},
    thread,
};

/// The most checks at once on a GPU by default, since each takes some of its memory.
const MAX_DEFAULT_JOBS: usize = 16;

#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    devices: DeviceArgs,
    /// The CPU's kernels: amx, avx512, avxvnni, avx2, i8mm, neon or portable [default: the fastest that it runs]
    #[arg(long, value_name = "ISA")]
    cpu_isa: Option<CpuIsa>,
    /// Also check that a row's bits depend on neither its batch nor the prefill batch size
    #[arg(long)]
    deterministic: bool,
    /// Leave the experts of MoE layers in the host's memory, and check the GPU's cache of them and the CPU's help
    #[arg(long)]
    experts_on_cpu: bool,
    /// Run only the checks and timings whose names contain this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Also time the main kernels, as shares of the device's peak
    #[arg(long)]
    time: bool,
    /// Checks run at once [default: one on the CPU; one a core, up to 16, on a GPU]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: Option<u16>,
    /// Print JSON, with all that a bug report about a GPU needs
    #[arg(long)]
    json: bool,
    /// Use the kernels of another SM architecture (compute capability): 75, 80 or 100
    #[arg(long, hide = true, value_name = "LEVEL")]
    cuda_level: Option<u32>,
    /// Do without the optional features of a wgpu device
    #[arg(long, hide = true)]
    wgpu_baseline: bool,
}

impl CheckArgs {
    /// Whether `--only` lets the check or the timing of this name run.
    fn selects(&self, name: &str) -> bool {
        self.only.as_ref().is_none_or(|text| name.contains(text))
    }
}

pub fn main(args: CheckArgs) -> Result<()> {
    let mut report = Report { deterministic: args.deterministic, ..Report::of_this_machine() };
    let outcome = run(&args, &mut report);
    // A bug report needs the JSON most when the device does not even open.
    if args.json && !outcome.as_ref().is_err_and(is_usage) {
        if let Err(error) = &outcome {
            report.error = Some(one_line(error));
        }
        print_json(&report)?;
    }
    outcome
}

/// Runs the checks and the timings. What has been found before a failure stays in `report`.
fn run(args: &CheckArgs, report: &mut Report) -> Result<()> {
    let (warning_sender, warnings) = mpsc::channel();
    let mut devices = open_devices(args, warning_sender)?;
    let backend = if args.experts_on_cpu { devices.offloading_backend()? } else { devices.round_robin_backend() };
    let has_cuda = !devices.cuda().is_empty();
    ensure!(has_cuda || args.cuda_level.is_none(), Usage("--cuda-level needs --device cuda"));
    let is_reference = args.devices.device == [Device::Reference];
    ensure!(!(args.time && is_reference), Usage("the reference is not timed; leave out --time"));
    report.device = backend.describe();
    report.gpus = devices.gpus().map(|(_, gpu)| gpu.report.clone()).collect();
    report.notes = devices.notes();
    tell(format!("device: {}", report.device));
    tell_notes(&report.notes);

    let mut checks = check::all(backend.as_ref(), args.deterministic)?;
    checks.retain(|check| args.selects(&check.name));
    let mut trials = if args.time { speed::trials(has_cuda) } else { Vec::new() };
    trials.retain(|trial| args.selects(&trial.name));
    ensure!(checks.len() + trials.len() > 0, Usage("no check has that in its name; try a kind, such as --only linear"));

    let jobs = args.jobs.map_or_else(|| default_jobs(&devices), usize::from);
    let outcomes = check::run_all(&checks, backend.as_ref(), jobs, counter("checking", checks.len(), "checks"));
    let verdict = Verdict::of(&checks, &outcomes);
    // One wrong result condemns a GPU, but only all checks together clear it.
    if args.only.is_none() || matches!(verdict, Verdict::Wrong(_)) {
        devices.remember(&verdict);
        let new_notes = devices.notes().into_iter().filter(|note| !report.notes.contains(note));
        tell_notes(&new_notes.collect::<Vec<_>>());
    }
    for (check, outcome) in checks.iter().zip(outcomes) {
        report.add(&check.name, outcome.map_err(|error| anyhow!(one_line(&error))));
    }
    // When the prefill device fails, the main device does its work again, so no check has seen the failure.
    for warning in warnings.try_iter() {
        report.add("prefill device", Err(anyhow!(warning)));
    }
    if !args.json {
        for (device, gpu) in devices.gpus() {
            print_line(format!("matmul path of {device}: {}", gpu.matmul_path))?;
        }
        print_checks(report)?;
    }

    // If a timing fails, those before it are still printed.
    let timed = speed::measure(&trials, backend.as_ref(), &mut report.timings, counter("timing", trials.len(), "ops"));
    if !args.json && !report.timings.is_empty() {
        print_timings(&report.timings)?;
    }
    for gpu in devices.cuda() {
        tell_compiled_kernels(gpu.compiled());
    }
    timed?;
    ensure!(
        report.failures.is_empty(),
        "{} of {} checks failed, so this device's results cannot be trusted; use another",
        report.failures.len(),
        checks.len()
    );
    Ok(())
}

/// Opens the devices to check. Each failure of a prefill device goes to `warnings`.
fn open_devices(args: &CheckArgs, warnings: mpsc::Sender<String>) -> Result<DeviceSet> {
    let settings = DeviceSettings {
        threads: None,
        cpu_isa: args.cpu_isa,
        deterministic: args.deterministic,
        sm_architecture: args.cuda_level,
        wgpu_profile: args.devices.wgpu_profile,
        wgpu_baseline: args.wgpu_baseline,
    };
    let warn = move |warning: &str| {
        // The receiver outlives the devices.
        let _ = warnings.send(warning.to_owned());
    };
    let placement = Placement {
        devices: args.devices.device.clone(),
        experts_on_cpu: args.experts_on_cpu,
        // Unlike the commands that load a model, this one takes a prefill device only if the flag is given.
        prefill: args.devices.prefill_device.and_then(|choice| choice.0).into(),
        warn: Some(Arc::new(warn)),
        ..Placement::default()
    };
    Ok(DeviceSet::open_to_check(&placement, settings)?)
}

/// The CPU gives all its cores to one check. A GPU's checks mostly wait for kernels to compile, which takes one core.
fn default_jobs(devices: &DeviceSet) -> usize {
    if !devices.has_gpu() {
        return 1;
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    cores.min(MAX_DEFAULT_JOBS)
}

/// A callback that advances a bar by one. The bar shows until the callback is dropped.
fn counter(label: &str, total: usize, things: &str) -> impl Fn() + Sync + use<> {
    let bar = counting_bar(label, total, things);
    move || bar.inc(1)
}

/// Prints a line for each kind of check, and then each failure.
fn print_checks(report: &Report) -> Result<()> {
    let mut table = Table::new();
    for kind in &report.kinds {
        table.push([
            kind.kind.clone(),
            format!("{} of {} passed", kind.passed, kind.passed + kind.failed),
            kind.worst_error.map(|error| format!("worst error {error:.1e}")).unwrap_or_default(),
        ]);
    }
    table.print()?;
    for Failure { name, cause } in &report.failures {
        print_line(format!("FAILED {name}: {cause}"))?;
    }
    Ok(())
}

fn print_timings(timings: &[Timing]) -> Result<()> {
    let percent = |share: Option<f64>| share.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default();
    let mut table = Table::with_header(["op", "rows", "depth", "µs", "GB/s", "of bandwidth", "TFLOP/s", "of peak"]);
    for timing in timings {
        table.push([
            timing.name.trim_start_matches("time ").into(),
            timing.rows.to_string(),
            timing.depth.to_string(),
            format!("{:.1}", timing.microseconds),
            format!("{:.1}", timing.bytes_per_second / 1e9),
            percent(timing.bus_share),
            timing.flops.map(|flops| format!("{:.3}", flops / 1e12)).unwrap_or_default(),
            percent(timing.flops_share),
        ]);
    }
    print_line("")?;
    table.print()
}
