//! `lowbeam kernel`: lists and prints the runtime's GPU kernels.

use crate::{Usage, output};
use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser};
use lowbeam::kernels::{Emitted, Language};
use lowbeam_diagnostics::kernel::{CATALOGUE, Codec, Order};
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

const MAX_SIZE: u64 = 1 << 20;
const MAX_TOKENS: u64 = 8192;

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

impl Emit {
    fn order(&self) -> Order<'_> {
        let Self { name, target: language, baseline, part, shape, schedule, .. } = self;
        let sizes = [
            ("rows", shape.rows),
            ("cols", shape.cols),
            ("tokens", shape.tokens),
            ("sequences", shape.sequences),
            ("heads", shape.heads),
            ("kv-heads", shape.kv_heads),
            ("head-size", shape.head_size),
            ("rank", shape.rank),
            ("paths", shape.paths),
            ("experts", shape.experts),
        ];
        let overrides = [
            ("threads", schedule.threads),
            ("resident", schedule.resident),
            ("stages", schedule.stages),
            ("splits", schedule.splits),
            ("warp-tiles", schedule.warp_tiles),
            ("tile", schedule.tile),
            ("key-warps", schedule.key_warps),
        ];
        let [sizes, schedule] = [&sizes[..], &overrides]
            .map(|options| options.iter().filter_map(|&(name, given)| Some((name, given?))).collect());
        Order { name, language: *language, baseline: *baseline, part: *part, codec: shape.codec, sizes, schedule }
    }
}

fn emit(args: &Emit) -> Result<()> {
    let binary = args.target == Language::SpirV;
    if binary && args.output.is_none() && std::io::stdout().is_terminal() {
        return Err(Usage("SPIR-V is binary: write it to a file with -o, or to a pipe").into());
    }
    let kernels = args.order().emit()?;
    let bytes = kernels.iter().map(Emitted::bytes).collect::<Vec<_>>().join(&b'\n');
    crate::signals::remove_partial_files_on_signal()?;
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
    let mut file = lowbeam_format::PartialFile::create(path)?;
    file.write_all(bytes)?;
    file.finish()
}
