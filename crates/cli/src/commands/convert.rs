//! `lowbeam convert`: quantises a model into one CMF or GGUF file, and reports what that cost.

use crate::{
    args::{MODEL_HELP, SetIfGiven, parse_size, parse_tokens},
    error::Usage,
    process::signals,
    terminal::{
        input::{is_same_file, read_file},
        output::{megabytes, print_json, size_of_tensors, tell, tell_notes},
        progress::{BarSequence, bar, download_bars},
        table::Table,
    },
};
use anyhow::{Result, ensure};
use lowbeam::{Codec, Converted, ConvertedTensor, Converter, Device};
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

/// The report lists so many of the tensors with the largest errors.
const LISTED_ERRORS: usize = 5;

const CODECS_HELP: &str = "\
Codecs of CMF, and what each resembles in llama.cpp:
  f32, f16, bf16   F32, F16, BF16
  q8_2f, q8_row    Q8_0
  trellis          IQ1_S to Q5_K, by --bits; with --calibrate, the best at each size
  vbit_ro          Q3_K to Q6_K, by --bits
  q4_tiled         Q4_0
  q4tp             IQ4_XS or Q4_0, in fewer bytes than either
  mxfp4            MXFP4
  q2tp             Q2_K, in fewer bytes; it ruins most models
  q1t              TQ1_0, for models that were trained ternary
  q1, q1g          Q1_0, for models that were trained binary
  blr              nothing; it is for experiments under 2 bits

Types and mixes of GGUF, which llama.cpp and Ollama run too:
  Q2_K_S, Q2_K, Q3_K_S, Q3_K_M, Q3_K_L, IQ4_XS, IQ4_NL, Q4_0, Q4_1, Q4_K_S, Q4_K_M, Q5_0, Q5_1, Q5_K_S, Q5_K_M, Q6_K,
  Q8_0, F16, BF16, F32";

#[derive(clap::Args)]
#[command(after_help = CODECS_HELP)]
pub struct ConvertArgs {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// The file to write: a GGUF if its name ends in .gguf, and otherwise CMF
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The quantisation type, from the lists below [default: q4tp, or Q4_K_M for a GGUF]
    #[arg(long, value_parser = parse_types)]
    codec: Option<Types>,
    /// The bits of a weight: 1.5 to 5 in trellis, 3.5 to 8.5 in vbit_ro, 0.1 to 2.5 in blr [default: 3, 5 or 0.55]
    #[arg(long, value_name = "B")]
    bits: Option<f64>,
    /// The paths of blr [default: one, if its rank can be high enough]
    #[arg(long, value_name = "1|2")]
    paths: Option<usize>,
    /// Round so that the results on this text file change least; `self` is a text that the model writes
    #[arg(long, value_name = "FILE|self")]
    calibrate: Option<PathBuf>,
    /// The most tokens to calibrate on [default: 3 for each column of the widest matrix, and at least 16384]
    #[arg(long, value_name = "N")]
    calibration_tokens: Option<usize>,
    /// Choose each matrix's codec for the best model of at most this size, such as 90MB or 4.5GiB
    #[arg(long, value_name = "BYTES", value_parser = parse_size, conflicts_with = "codec")]
    size: Option<u64>,
    /// Take the size from the free memory of the GPU (or of --device; without one, of the host), beside a context of so
    /// many tokens, such as 32k [default: 4096]
    #[arg(long, value_name = "CONTEXT", value_parser = parse_tokens, conflicts_with_all = ["codec", "size"])]
    fit: Option<Option<usize>>,
    /// With --fit, the most that the model may take of that device, such as 8GB
    #[arg(long, value_name = "BYTES", value_parser = parse_size, requires = "fit")]
    max_memory: Option<u64>,
    /// Where calibration runs the model, a block at a time: cpu, auto, cuda[:N] or wgpu[:N]. Each gives other bytes
    /// [default: cpu]
    #[arg(long)]
    device: Option<Device>,
    /// Another codec for the matrices whose names contain PATTERN, in which * is any text; the last match counts
    #[arg(long, value_name = "PATTERN=CODEC", value_parser = parse_override)]
    keep: Vec<CodecOverride>,
    /// The vision tower of a GGUF, which is carried over [default: an mmproj file beside it]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Leave the vision tower out, so that the file is for text alone
    #[arg(long, conflicts_with = "mmproj")]
    no_mmproj: bool,
    /// CPU threads [default: all that the process may use]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Print JSON, with every tensor
    #[arg(long)]
    json: bool,
}

/// The value of `--codec`.
#[derive(Clone)]
enum Types {
    Codec(Codec),
    /// The name of a mix, such as Q4_K_M. The converter checks it.
    Mix(String),
}

fn parse_types(text: &str) -> Result<Types, lowbeam::Error> {
    let is_mix = ["_K_", "_M"].iter().any(|mark| text.to_ascii_uppercase().contains(mark));
    if is_mix { Ok(Types::Mix(text.into())) } else { text.parse().map(Types::Codec) }
}

/// One value of `--keep`.
#[derive(Clone)]
struct CodecOverride {
    pattern: String,
    codec: Codec,
}

fn parse_override(text: &str) -> Result<CodecOverride, String> {
    let (pattern, codec) = text.rsplit_once('=').ok_or("give a pattern and a codec, as in embed_tokens=q8_2f")?;
    let codec = codec.parse::<Codec>().map_err(|error| error.to_string())?;
    Ok(CodecOverride { pattern: pattern.into(), codec })
}

pub fn main(args: ConvertArgs) -> Result<()> {
    if let Some(threads) = args.threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.into()).build_global()?;
    }
    let overwrites_text = args.calibrate.as_ref().is_some_and(|text| is_same_file(text, &args.output));
    ensure!(!overwrites_text, Usage("the output is the calibration text itself; write to another file"));
    signals::remove_partial_files_on_signal()?;

    let conversion = converter(&args)?.prepare(&args.model, &args.output)?;
    tell_notes(conversion.notes());
    let converted = conversion.run(stage_bars())?;
    tell_notes(&converted.notes);
    if args.json { print_json(&converted) } else { print_report(&converted, &args.output) }
}

fn converter(args: &ConvertArgs) -> Result<Converter> {
    let mut converter = Converter::new()
        .on_progress(download_bars())
        .set_if_given(args.bits, Converter::bits)
        .set_if_given(args.paths, Converter::paths)
        .images(!args.no_mmproj)
        .set_if_given(args.mmproj.clone(), Converter::mmproj)
        .set_if_given(args.size, Converter::size)
        .set_if_given(args.fit, Converter::fit)
        .set_if_given(args.max_memory.map(|bytes| bytes as usize), Converter::max_memory)
        .set_if_given(args.device, Converter::device)
        .set_if_given(args.calibration_tokens, Converter::calibration_tokens);
    converter = match &args.codec {
        Some(Types::Codec(codec)) => converter.codec(*codec),
        Some(Types::Mix(name)) => converter.mix(name),
        None => converter,
    };
    for CodecOverride { pattern, codec } in &args.keep {
        converter = converter.keep(pattern, *codec);
    }
    Ok(match &args.calibrate {
        Some(source) if source.as_os_str() == "self" => converter.calibrate_on_self(),
        Some(path) => converter.calibrate(read_file(path)?),
        None => converter,
    })
}

/// A callback that shows a bar for each stage, or a line at each tenth of it where stderr is no terminal.
fn stage_bars() -> impl FnMut(&str, u64, u64) {
    let mut bars = BarSequence::default();
    move |stage, done, total| {
        let bar = bars.bar_for(stage, || bar(stage, total, "{percent}%"));
        let tenths = |done: u64| 10 * done / total.max(1);
        if bar.is_hidden() && tenths(done) > tenths(bar.position()) {
            tell(format!("{stage}: {}%", 10 * tenths(done)));
        }
        bar.set_position(done);
    }
}

fn print_report(converted: &Converted, output: &Path) -> Result<()> {
    let mut table = Table::new();
    table.push_named("source", megabytes(converted.source_bytes));
    table.push_named("size", format!("{} ({} bytes)", megabytes(converted.bytes), converted.bytes));
    table.push_named("bits a weight", format!("{:.2}", converted.bits_per_weight));

    let mut by_codec = BTreeMap::<&str, Vec<&ConvertedTensor>>::new();
    for tensor in &converted.tensors {
        by_codec.entry(&tensor.codec).or_default().push(tensor);
    }
    for (codec, tensors) in by_codec {
        let bytes = tensors.iter().map(|tensor| tensor.bytes).sum();
        table.push_named(codec, size_of_tensors(bytes, tensors.len()));
    }

    let mut changed: Vec<_> = converted.tensors.iter().filter(|tensor| tensor.error > 0.0).collect();
    changed.sort_by(|a, b| b.error.total_cmp(&a.error));
    if changed.is_empty() {
        table.push_named("largest errors", "none: every weight is as it was");
    }
    for (rank, ConvertedTensor { name, codec, error, .. }) in changed.iter().take(LISTED_ERRORS).enumerate() {
        let heading = if rank == 0 { "largest errors" } else { "" };
        table.push_named(heading, format!("{:.2}% in {name} ({codec})", 100.0 * error));
    }

    if let Some(quality) = &converted.quality {
        table.push_named(
            "KL divergence",
            format!("{:.4}, on {} tokens of {}", quality.kl, quality.tokens, quality.text),
        );
        table.push_named("same top token", format!("{:.1}%", 100.0 * quality.top1_agreement));
        table.push_named("verdict", quality.verdict);
    }
    let command = if converted.is_encoder { "embed" } else { "run" };
    table.push_named("run it with", format!("lowbeam {command} {}", as_argument(output)));
    table.print()
}

/// A path as one argument in a shell.
fn as_argument(path: &Path) -> String {
    let text = path.display().to_string();
    let text = if text.starts_with('-') { format!("./{text}") } else { text };
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "-_.:/".contains(c) || std::path::is_separator(c));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
