//! Compares a device with the reference, on cases and models that are in the binary.

mod fixtures;
mod picks;
mod speed;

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
use lowbeam_plan::Backend;
use serde::Serialize;
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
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

/// Returns the relative error, if the check measures one.
type Run = dyn Fn(&dyn Backend) -> Result<Option<f32>> + Sync;

struct Check {
    /// Its first word is its kind.
    name: String,
    run: Box<Run>,
}

impl Check {
    fn new(name: String, run: impl Fn(&dyn Backend) -> Result<Option<f32>> + Sync + 'static) -> Self {
        Self { name, run: Box::new(run) }
    }
}

#[derive(Default, Serialize)]
struct Kind {
    kind: String,
    passed: usize,
    failed: usize,
    worst_error: Option<f32>,
}

#[derive(Serialize)]
struct Failure {
    name: String,
    cause: String,
}

#[derive(Default, Serialize)]
struct Report {
    device: String,
    kinds: Vec<Kind>,
    failures: Vec<Failure>,
    timings: Vec<speed::Timing>,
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

    let mut checks = conformance(args.deterministic);
    checks.extend(fixtures::checks());
    checks.push(Check::new("steps of many sequences".into(), |backend| {
        Ok(lowbeam_conform::check_steps(backend).map(|()| None)?)
    }));
    if picks::are_made_by(backend.as_ref())? {
        checks.extend(picks::checks());
    }
    let wanted = |name: &str| name.contains(args.only.as_deref().unwrap_or_default());
    checks.retain(|check| wanted(&check.name));
    let mut trials = if args.time { speed::trials(!cuda.is_empty()) } else { Vec::new() };
    trials.retain(|trial| wanted(&trial.name));
    ensure!(checks.len() + trials.len() > 0, Usage("no check has that in its name; try a kind, such as --only linear"));

    // The CPU gives all its cores to one check. A GPU's checks are mostly compiling.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let jobs = args.jobs.map_or(if devices.has_gpu() { cores.min(DEFAULT_JOBS) } else { 1 }, usize::from);
    let outcomes = run_all(&checks, backend.as_ref(), jobs);
    checks.iter().zip(outcomes).for_each(|(check, outcome)| report.add(&check.name, outcome));
    // The main device has made these good, so no check has seen them.
    for warning in warnings.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
        report.add("prefill device", Err(anyhow!(warning)));
    }
    if !args.json {
        report.print()?;
    }
    let timed = speed::measure(&trials, backend.as_ref(), &mut report.timings);
    if args.json {
        print_json(&report)?;
    } else if !report.timings.is_empty() {
        speed::print(&report.timings)?;
    }
    cuda.iter().for_each(|cuda| tell_compiled(cuda.compiled()));
    timed?;
    let (failed, all) = (report.failures.len(), checks.len());
    ensure!(failed == 0, "{failed} of {all} checks failed, so this device's results cannot be trusted; use another");
    Ok(())
}

fn conformance(deterministic: bool) -> Vec<Check> {
    let check = |case: lowbeam_conform::Case| {
        Check::new(case.name.clone(), move |backend| {
            let error = case.check(backend)?;
            if deterministic {
                case.check_invariance(&[backend])?;
            }
            Ok(Some(error))
        })
    };
    lowbeam_conform::cases().into_iter().map(check).collect()
}

/// On plain threads: a back end that blocks inside one of rayon's tasks could wait for itself.
fn run_all(checks: &[Check], backend: &(dyn Backend + Sync), jobs: usize) -> Vec<Result<Option<f32>>> {
    let outcomes: Vec<_> = checks.iter().map(|_| OnceLock::new()).collect();
    let (started, bar) = (AtomicUsize::new(0), bar("checking", checks.len() as u64, "{pos} of {len}"));
    let work = || {
        // The last are the longest.
        while let Some(at) = checks.len().checked_sub(started.fetch_add(1, Relaxed) + 1) {
            let run = AssertUnwindSafe(|| (checks[at].run)(backend));
            outcomes[at].get_or_init(|| catch_unwind(run).unwrap_or_else(|_| Err(anyhow!("the back end panicked"))));
            bar.inc(1);
        }
    };
    thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(work))));
    outcomes.into_iter().map(|outcome| outcome.into_inner().expect("every check has run")).collect()
}

impl Report {
    fn add(&mut self, name: &str, outcome: Result<Option<f32>>) {
        let word = name.split(' ').next().unwrap_or(name);
        let at = self.kinds.iter().position(|kind| kind.kind == word).unwrap_or_else(|| {
            self.kinds.push(Kind { kind: word.into(), ..Kind::default() });
            self.kinds.len() - 1
        });
        let kind = &mut self.kinds[at];
        match outcome {
            Ok(error) => {
                kind.passed += 1;
                kind.worst_error = kind.worst_error.into_iter().chain(error).reduce(f32::max);
            }
            Err(error) => {
                kind.failed += 1;
                let cause = format!("{error:#}");
                let cause = cause.strip_prefix(name).unwrap_or(&cause).trim_start_matches([',', ':', ' ']).into();
                self.failures.push(Failure { name: name.into(), cause });
            }
        }
    }

    fn print(&self) -> Result<()> {
        let row = |kind: &Kind| {
            let error = kind.worst_error.map(|error| format!("worst error {error:.1e}")).unwrap_or_default();
            [kind.kind.clone(), format!("{} of {} passed", kind.passed, kind.passed + kind.failed), error]
        };
        print_table(&self.kinds.iter().map(row).collect::<Vec<_>>())?;
        self.failures.iter().try_for_each(|Failure { name, cause }| print_line(format!("FAILED {name}: {cause}")))
    }
}

#[cfg(test)]
mod tests;
