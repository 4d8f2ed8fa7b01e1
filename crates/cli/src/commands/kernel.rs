//! `lowbeam kernel`: lists and prints the runtime's GPU kernels.

use crate::{
    error::Usage,
    process::signals,
    terminal::output::{print_bytes, print_line, tell},
};
use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser};
use lowbeam::kernels::{Emitted, Language};
use lowbeam_diagnostics::kernel::{CATALOGUE, Codec, Order};
use lowbeam_format::PartialFile;
use std::{
    collections::BTreeMap,
    fs,
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

/// The bound on any dimension of a kernel's shape but its tokens.
const MAX_SIZE: u64 = 1 << 20;
const MAX_TOKENS: u64 = 8192;

#[derive(clap::Args)]
pub struct KernelArgs {
    #[command(subcommand)]
    command: KernelCommand,
}

#[derive(clap::Subcommand)]
enum KernelCommand {
    /// List the kernels, with the options of their shapes
    List,
    /// Print a kernel, headed by the hashes of its meaning and its source
    Emit(Box<EmitArgs>),
}

#[derive(clap::Args)]
struct EmitArgs {
    #[arg(value_parser = PossibleValuesParser::new(CATALOGUE.iter().map(|entry| entry.name)))]
    name: String,
    /// wgsl, msl, hlsl, spirv or cuda
    #[arg(long, value_name = "LANGUAGE", default_value = "wgsl")]
    target: Language,
    /// For the least capable device: SM architecture 7.5, or 256 threads, 16 KiB and no optional feature
    #[arg(long)]
    baseline: bool,
    /// Which of several kernels, from 1 [default: all]
    #[arg(long, value_name = "N")]
    part: Option<usize>,
    /// Write to a file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    schedule: ScheduleArgs,
}

/// A parser of the numbers from 1 to `max`.
fn up_to(max: u64) -> RangedU64ValueParser<usize> {
    (1..=max).into()
}

#[derive(clap::Args)]
#[command(next_help_heading = "Shape (`lowbeam kernel list` has the defaults)")]
struct ShapeArgs {
    /// The matrix's outputs; for feed-forward, the intermediate size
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
    /// The quantisation type of the weights
    #[arg(long)]
    codec: Option<Codec>,
    /// The query heads
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    heads: Option<usize>,
    /// The KV heads; with fewer than --heads, attention is GQA
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    kv_heads: Option<usize>,
    /// The head dimension
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    head_size: Option<usize>,
    /// The rank of each path of blr
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    rank: Option<usize>,
    /// The paths of blr
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    paths: Option<usize>,
    /// The experts that a MoE router chooses from
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIZE))]
    experts: Option<usize>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Schedule (the cost model has the defaults)")]
struct ScheduleArgs {
    /// The threads of a block
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The blocks that must be resident on an SM together
    #[arg(long, value_name = "N")]
    resident: Option<usize>,
    /// The depth of the pipeline from memory
    #[arg(long, value_name = "N")]
    stages: Option<usize>,
    /// The split-K factor: the parts of one sum, over columns or keys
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

pub fn main(args: KernelArgs) -> Result<()> {
    match args.command {
        KernelCommand::List => list(),
        KernelCommand::Emit(args) => emit(&args),
    }
}

/// Prints each kernel with the options of its shape and their defaults, in a form that `emit` accepts.
fn list() -> Result<()> {
    for entry in CATALOGUE {
        let mut line = entry.name.to_owned();
        for (name, default) in entry.sizes {
            line += &format!(" --{name} {default}");
        }
        if let Some(codec) = entry.codec {
            line += &format!(" --codec {codec}");
        }
        print_line(format!("{line}\n    {}", entry.about))?;
    }
    Ok(())
}

fn emit(args: &EmitArgs) -> Result<()> {
    let is_binary = args.target == Language::SpirV;
    let goes_to_terminal = args.output.is_none() && io::stdout().is_terminal();
    ensure!(!(is_binary && goes_to_terminal), Usage("SPIR-V is binary: write it to a file with -o, or to a pipe"));
    let order = Order {
        name: &args.name,
        language: args.target,
        baseline: args.baseline,
        part: args.part,
        codec: args.shape.codec,
        sizes: args.shape.given_sizes(),
        schedule: args.schedule.given_overrides(),
    };
    let kernels = order.emit()?;
    let bytes = kernels.iter().map(Emitted::bytes).collect::<Vec<_>>().join(&b'\n');

    signals::remove_partial_files_on_signal()?;
    match &args.output {
        Some(path) => save(path, &bytes).with_context(|| format!("cannot write {}", path.display()))?,
        None => print_bytes(&bytes)?,
    }
    // Source text has its header in a comment, for which a binary has no place.
    if is_binary {
        for kernel in &kernels {
            tell(kernel.header().trim_end());
        }
    }
    Ok(())
}

impl ShapeArgs {
    fn given_sizes(&self) -> BTreeMap<&'static str, usize> {
        given(&[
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
        ])
    }
}

impl ScheduleArgs {
    fn given_overrides(&self) -> BTreeMap<&'static str, usize> {
        given(&[
            ("threads", self.threads),
            ("resident", self.resident),
            ("stages", self.stages),
            ("splits", self.splits),
            ("warp-tiles", self.warp_tiles),
            ("tile", self.tile),
            ("key-warps", self.key_warps),
        ])
    }
}

/// The values of those flags that were given, by the flags' names.
fn given(flags: &[(&'static str, Option<usize>)]) -> BTreeMap<&'static str, usize> {
    flags.iter().filter_map(|&(name, value)| Some((name, value?))).collect()
}

/// Writes a file whole or not at all.
fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A device or a link, such as /dev/stdout, must not be replaced.
    if path.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        return fs::write(path, bytes);
    }
    let mut file = PartialFile::create(path)?;
    file.write_all(bytes)?;
    file.finish()
}
