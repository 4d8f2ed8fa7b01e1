//! `lowbeam kernel`: the runtime's GPU kernels as source, with no GPU.

mod catalogue;

use crate::output;
use anyhow::{Context, Result};
use catalogue::{CATALOGUE, Entry, TERNARY};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser};
use lowbeam_codec::Codec;
use lowbeam_gpu::{Bucket, Launch, Model, Nowhere, Places, Schedules, lower};
use lowbeam_kernels::{Emitted, Feature, Language, Platform, Schedule, Spec, Target, Wgsl, generate};
use lowbeam_plan::{Capacity, Plan};
use std::collections::{BTreeMap, HashMap};
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

const MAX_SIZE: u64 = 1 << 20;
const MAX_TOKENS: u64 = 8192;

/// Options that no kernel fits.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

fn invalid(message: impl std::fmt::Display) -> anyhow::Error {
    Invalid(message.to_string()).into()
}

/// The lowering's own remedies are for running a model.
fn too_large(lowbeam_plan::Error(message): lowbeam_plan::Error) -> anyhow::Error {
    invalid(format!("{}: choose a smaller shape", message.rsplit_once(": ").map_or(&*message, |(cause, _)| cause)))
}

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the kernels, with the options of their shapes
    List,
    /// Print a kernel, headed by the hashes of its meaning and its source
    Emit(Box<Emit>),
}

#[derive(clap::Args)]
struct Emit {
    #[arg(value_parser = PossibleValuesParser::new(CATALOGUE.iter().map(|entry| entry.name)))]
    name: String,
    /// wgsl, msl, hlsl, spirv or cuda
    #[arg(long, value_name = "LANGUAGE", default_value = "wgsl")]
    target: Language,
    /// For the least device: compute capability 7.5, or 256 threads, 16 KiB and no optional feature
    #[arg(long)]
    baseline: bool,
    /// Which of several kernels, from 1 [default: all]
    #[arg(long, value_name = "N")]
    part: Option<usize>,
    /// Write to a file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    schedule: Overrides,
}

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

#[derive(clap::Args)]
#[command(next_help_heading = "Shape (`lowbeam kernel list` has the defaults)")]
struct Shape {
    /// The matrix's outputs; for feed-forward, the width in the middle
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    rows: Option<usize>,
    /// The width of the input
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    cols: Option<usize>,
    /// The tokens in a step
    #[arg(long, value_name = "N", value_parser = up_to(MAX_TOKENS))]
    tokens: Option<usize>,
    /// The sequences that are decoded together
    #[arg(long, value_name = "N", value_parser = up_to(MAX_TOKENS))]
    sequences: Option<usize>,
    /// The encoding of the weights
    #[arg(long)]
    codec: Option<Codec>,
    /// The heads of the queries
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    heads: Option<usize>,
    /// The heads of the keys and values
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    kv_heads: Option<usize>,
    /// The numbers in a head
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    head_size: Option<usize>,
    /// The rank of each path of blr
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    rank: Option<usize>,
    /// The paths of blr
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    paths: Option<usize>,
    /// The experts to choose from
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    experts: Option<usize>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Schedule (the cost model has the defaults)")]
struct Overrides {
    /// The threads of a block
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The blocks that must fit a multiprocessor together
    #[arg(long, value_name = "N")]
    resident: Option<usize>,
    /// The depth of the pipeline from memory
    #[arg(long, value_name = "N")]
    stages: Option<usize>,
    /// The shares of one sum, over columns or keys
    #[arg(long, value_name = "N")]
    splits: Option<usize>,
    /// The tiles of 16 rows that a warp holds
    #[arg(long, value_name = "N")]
    warp_tiles: Option<usize>,
    /// The tokens of a block; in attention, the keys of a tile
    #[arg(long, value_name = "N")]
    tile: Option<usize>,
    /// The warps that share a tile's keys
    #[arg(long, value_name = "N")]
    key_warps: Option<usize>,
}

pub fn main(args: Args) -> Result<()> {
    match args.command {
        Command::List => CATALOGUE.iter().try_for_each(|entry| {
            let sizes = entry.sizes.iter().map(|(name, default)| format!(" --{name} {default}"));
            let options: String = sizes.chain(entry.codec.map(|codec| format!(" --codec {codec}"))).collect();
            output::print_line(format!("{}{options}\n    {}", entry.name, entry.about))
        }),
        Command::Emit(args) => emit(&args),
    }
}

fn emit(args: &Emit) -> Result<()> {
    let (name, binary) = (&args.name, args.target == Language::SpirV);
    if binary && args.output.is_none() && std::io::stdout().is_terminal() {
        return Err(invalid("SPIR-V is binary: write it to a file with -o, or to a pipe"));
    }
    let entry = CATALOGUE.iter().find(|entry| entry.name == name).context("there is no such kernel")?;
    let (target, platform) = device(args.target, args.baseline);
    let (plan, bucket) = args.shape.plan(entry, &target)?;
    let launches = args.launches(entry, &plan, bucket, &target)?;
    let count = launches.len();
    if binary && count > 1 && args.part.is_none() {
        return Err(invalid(format!("{name} is {count} kernels, and a SPIR-V file holds one: choose with --part")));
    }
    let mut kernels = Vec::new();
    for (part, launch) in (1..).zip(launches).filter(|(part, _)| args.part.is_none_or(|only| only == *part)) {
        let title = format!("{name}, part {part} of {count}: {}", launch.name);
        kernels.push(generate(&launch.spec, &launch.schedule, &target).emit(
            &title,
            launch.spec.digest(),
            &platform,
        )?);
    }
    let bytes = kernels.iter().map(Emitted::bytes).collect::<Vec<_>>().join(&b'\n');
    match &args.output {
        Some(path) => save(path, &bytes).with_context(|| format!("cannot write {}", path.display()))?,
        None => {
            let mut stdout = std::io::stdout();
            stdout.write_all(&bytes).and_then(|()| stdout.flush()).context("cannot write the output")?;
        }
    }
    kernels.iter().filter(|_| binary).for_each(|kernel| output::tell(kernel.header().trim_end()));
    Ok(())
}

fn save(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    // A device or a link, such as /dev/stdout, must not be replaced.
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return std::fs::write(path, bytes);
    }
    let open = |temporary: &Path| std::fs::File::create_new(temporary);
    let mut file = tempfile::Builder::new().make_in(path.parent().unwrap_or(path), open)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

/// A typical recent GPU for the language, or the least.
fn device(language: Language, baseline: bool) -> (Target, Platform) {
    let platform = Platform::new(language);
    let (threads, side) = (if baseline { 256 } else { 1024 }, if language == Language::Msl { 8 } else { 16 });
    let matrices = (!baseline && platform.has(Feature::CooperativeMatrices)).then_some((side, 32));
    let wgsl = Some(Wgsl { threads, subgroups: !baseline, integer_dots: !baseline, matrices, emulated: false });
    let (level, multiprocessors, shared_kib, wgsl) = match (language, baseline) {
        (Language::Cuda, false) => (90, 132, 227, None),
        (Language::Cuda, true) => (75, 40, 64, None),
        (_, false) => (0, 64, 32, wgsl),
        (_, true) => (0, 16, 16, wgsl),
    };
    let shared_bytes = shared_kib << 10;
    (Target { level, multiprocessors, shared_bytes, wgsl }, platform.limits(threads, shared_bytes))
}

impl Shape {
    fn plan(&self, entry: &Entry, target: &Target) -> Result<(Plan, Bucket)> {
        let mut sizes: BTreeMap<_, _> = entry.sizes.iter().copied().collect();
        let lacks = |option| invalid(format!("{} has no --{option}: see `lowbeam kernel list`", entry.name));
        for (option, given) in [
            ("rows", self.rows),
            ("cols", self.cols),
            ("tokens", self.tokens),
            ("sequences", self.sequences),
            ("heads", self.heads),
            ("kv-heads", self.kv_heads),
            ("head-size", self.head_size),
            ("rank", self.rank),
            ("paths", self.paths),
            ("experts", self.experts),
        ] {
            if let Some(size) = given {
                *sizes.get_mut(option).ok_or_else(|| lacks(option))? = size;
            }
        }
        match (entry.codec, self.codec) {
            (None, Some(_)) => Err(lacks("codec")),
            (Some(default), Some(codec)) if TERNARY.contains(&default) && !TERNARY.contains(&codec) => {
                Err(invalid(format!("{codec} is not ternary; use {}", TERNARY.map(Codec::name).join(", "))))
            }
            (default, given) => entry.plan(sizes, given.or(default).unwrap_or(Codec::F32), target),
        }
    }
}

impl Emit {
    /// The entry's launches. The schedule's options go to the chosen part, or else to the products and the attention.
    fn launches(&self, entry: &Entry, plan: &Plan, bucket: Bucket, target: &Target) -> Result<Vec<Launch>> {
        let (rows, outputs) = (bucket.rows, bucket.outputs);
        let capacity = Capacity { rows, outputs, context: 4096, pages: 1, window_pages: 1, slots: 1 };
        let (model, schedules) =
            (Model::load(plan, capacity, target, &mut Nowhere).map_err(too_large)?, Schedules::new(*target));
        let shown = || -> Result<Vec<Launch>> {
            let (mut launches, _) =
                lower(&model, &schedules, false, &bucket.into(), Places::default()).map_err(too_large)?;
            launches.retain(|launch| entry.shows(&launch.name, &launch.spec));
            Ok(launches)
        };
        let launches = shown()?;
        let plain = !launches.iter().any(|launch| launch.spec.is_tunable());
        let mut choices = HashMap::new();
        for (part, launch) in (1..).zip(launches) {
            if self.part.map_or(plain || launch.spec.is_tunable(), |only| only == part) {
                choices.insert(launch.spec.clone(), self.schedule.apply(&launch, target)?);
            }
        }
        schedules.try_out(Some(choices));
        // One kernel's schedule can shape the next kernel.
        let launches = shown()?;
        match self.part.filter(|part| !(1..=launches.len()).contains(part)) {
            Some(part) => Err(invalid(format!("--part must be from 1 to {}, not {part}", launches.len()))),
            None => Ok(launches),
        }
    }
}

impl Overrides {
    fn apply(&self, launch: &Launch, target: &Target) -> Result<Schedule> {
        let (Launch { name, spec, .. }, mut schedule) = (launch, launch.schedule.clone());
        for (option, given, field) in [
            ("threads", self.threads, &mut schedule.threads),
            ("resident", self.resident, &mut schedule.resident),
            ("stages", self.stages, &mut schedule.stages),
            ("splits", self.splits, &mut schedule.splits),
            ("warp-tiles", self.warp_tiles, &mut schedule.warp_tiles),
            ("tile", self.tile, &mut schedule.tokens),
            ("key-warps", self.key_warps, &mut schedule.key_warps),
        ] {
            match given {
                Some(_) if *field == 0 => return Err(invalid(format!("{name} has no --{option} on this target"))),
                Some(0) => return Err(invalid(format!("--{option} must be at least 1"))),
                Some(value) => *field = value,
                None => {}
            }
        }
        if schedule == launch.schedule {
            return Ok(schedule);
        }
        // WGSL's gemv splits a sum among its warps, so the default must follow the threads.
        if target.wgsl.is_some() && matches!(spec, Spec::Gemv(_)) && self.splits.is_none() {
            schedule.splits = 1 << (schedule.splits | schedule.warps()).trailing_zeros();
        }
        let schedule = schedule.completed(spec, target);
        schedule.check(spec, target).map_err(|limit| invalid(format!("{name} cannot have this schedule: {limit}")))?;
        Ok(schedule)
    }
}
