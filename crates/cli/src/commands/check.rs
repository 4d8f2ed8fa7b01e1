//! `lowbeam check`: opens the devices, and prints what the checks and timings find.

use crate::{
    Usage,
    load::tell_compiled,
    output::{bar, print_json, print_line, print_table, tell},
};
use anyhow::{Result, anyhow, ensure};
use lowbeam::{
    CpuIsa, Device,
    internal::{Placement, Settings},
};
use lowbeam_diagnostics::check::{
    Failure, Kind, Report, all, run_all,
    speed::{self, Timing},
};
use std::{
    sync::{Arc, Mutex, PoisonError},
    thread,
};

/// The most checks at once on a GPU by default, since each takes some of its memory.
const DEFAULT_JOBS: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    devices: crate::placement::Devices,
    /// The CPU's kernels: amx, avx512, avx2, i8mm, neon or portable [default: the fastest that it runs]
    #[arg(long, value_name = "ISA")]
    cpu_isa: Option<CpuIsa>,
    /// Also check that a row's bits depend on neither its batch nor its chunk
    #[arg(long)]
    deterministic: bool,
    /// Run only the checks and timings whose names contain this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Also time the main kernels, as shares of the device's peak
    #[arg(long)]
    time: bool,
    /// Checks run at once [default: one on the CPU; one a core, up to 16, on a GPU]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: Option<u16>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Use the kernels of an older compute capability: 75 or 80
    #[arg(long, hide = true, value_name = "LEVEL")]
    cuda_level: Option<u32>,
    /// Do without the optional features of a wgpu device
    #[arg(long, hide = true)]
    wgpu_baseline: bool,
}

pub fn main(args: Args) -> Result<()> {
    let settings = Settings {
        threads: None,
        cpu_isa: args.cpu_isa,
        deterministic: args.deterministic,
        cuda_level: args.cuda_level,
        wgpu_baseline: args.wgpu_baseline,
    };
    let (named, warnings) = (&args.devices.device, Arc::new(Mutex::new(Vec::new())));
    let (prefill, heard) = (Some(args.devices.prefill_device.and_then(|own| own.0)), warnings.clone());
    let warn = move |warning: &str| heard.lock().unwrap_or_else(PoisonError::into_inner).push(warning.to_owned());
    let devices = Placement { devices: named.clone(), prefill, warn: Some(Arc::new(warn)), ..Placement::default() }
        .open(settings)?;
    let (backend, cuda) = (devices.in_turn(), &devices.cuda);
    ensure!(!cuda.is_empty() || args.cuda_level.is_none(), Usage("--cuda-level needs --device cuda"));
    ensure!(!args.time || *named != [Device::Reference], Usage("the reference is not timed; leave out --time"));
    let mut report = Report { device: backend.describe(), ..Report::default() };
    tell(format!("device: {}", report.device));
    devices.notes.iter().for_each(|note| tell(format!("note: {note}")));

    let mut checks = all(backend.as_ref(), args.deterministic)?;
    let wanted = |name: &str| name.contains(args.only.as_deref().unwrap_or_default());
    checks.retain(|check| wanted(&check.name));
    let mut trials = if args.time { speed::trials(!cuda.is_empty()) } else { Vec::new() };
    trials.retain(|trial| wanted(&trial.name));
    ensure!(checks.len() + trials.len() > 0, Usage("no check has that in its name; try a kind, such as --only linear"));

    // The CPU gives all its cores to one check. A GPU's checks are mostly compiling.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let jobs = args.jobs.map_or(if devices.has_gpu() { cores.min(DEFAULT_JOBS) } else { 1 }, usize::from);
    let outcomes = run_all(&checks, backend.as_ref(), jobs, counter("checking", checks.len()));
    checks.iter().zip(outcomes).for_each(|(check, outcome)| report.add(&check.name, outcome));
    // The main device has made these good, so no check has seen them.
    for warning in warnings.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
        report.add("prefill device", Err(anyhow!(warning)));
    }
    if !args.json {
        print_report(&report)?;
    }
    let timed = speed::measure(&trials, backend.as_ref(), &mut report.timings, counter("timing", trials.len()));
    if args.json {
        print_json(&report)?;
    } else if !report.timings.is_empty() {
        print_timings(&report.timings)?;
    }
    cuda.iter().for_each(|cuda| tell_compiled(cuda.compiled()));
    timed?;
    let (failed, all) = (report.failures.len(), checks.len());
    ensure!(failed == 0, "{failed} of {all} checks failed, so this device's results cannot be trusted; use another");
    Ok(())
}

/// Shows a bar until it is dropped, which each call advances.
fn counter(label: &str, total: usize) -> impl Fn() + Sync + use<> {
    let bar = bar(label, total as u64, "{pos} of {len}");
    bar.tick();
    move || bar.inc(1)
}

fn print_report(report: &Report) -> Result<()> {
    let row = |kind: &Kind| {
        let error = kind.worst_error.map(|error| format!("worst error {error:.1e}")).unwrap_or_default();
        [kind.kind.clone(), format!("{} of {} passed", kind.passed, kind.passed + kind.failed), error]
    };
    print_table(&report.kinds.iter().map(row).collect::<Vec<_>>())?;
    report.failures.iter().try_for_each(|Failure { name, cause }| print_line(format!("FAILED {name}: {cause}")))
}

fn print_timings(timings: &[Timing]) -> Result<()> {
    let percent = |share: Option<f64>| share.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default();
    let row = |timing: &Timing| {
        [
            timing.name.trim_start_matches("time ").into(),
            timing.rows.to_string(),
            timing.depth.to_string(),
            format!("{:.1}", timing.microseconds),
            format!("{:.1}", timing.bytes_per_second / 1e9),
            percent(timing.bus_share),
            timing.flops.map(|flops| format!("{:.3}", flops / 1e12)).unwrap_or_default(),
            percent(timing.flops_share),
        ]
    };
    let header = ["op", "rows", "depth", "µs", "GB/s", "of bus", "TFLOP/s", "of peak"].map(String::from);
    print_line("")?;
    print_table(&[header].into_iter().chain(timings.iter().map(row)).collect::<Vec<_>>())
}
