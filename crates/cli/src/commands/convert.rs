//! `lowbeam convert`: quantises a model into one CMF file, and reports what that cost.

use crate::{
    args::{MODEL_HELP, SetIfGiven, parse_size},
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
use lowbeam::{Codec, Converted, ConvertedTensor, Converter};
use std::{collections::BTreeMap, path::PathBuf};

/// The report lists so many of the tensors with the largest errors.
const LISTED_ERRORS: usize = 5;

#[derive(clap::Args)]
pub struct ConvertArgs {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// The CMF file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The quantisation type: f32, f16, bf16, q8_row, q8_2f, q4_tiled, q4tp, vbit_ro, mxfp4, q2tp, q1t, q1, q1g or blr
    /// [default: q4tp]
    #[arg(long)]
    codec: Option<Codec>,
    /// The mean bits of a weight, scales included, in vbit_ro or blr [default: 5, or 0.55]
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
    if args.json { print_json(&converted) } else { print_report(&converted) }
}

fn converter(args: &ConvertArgs) -> Result<Converter> {
    let mut converter = Converter::new()
        .on_progress(download_bars())
        .set_if_given(args.codec, Converter::codec)
        .set_if_given(args.bits, Converter::bits)
        .set_if_given(args.paths, Converter::paths)
        .images(!args.no_mmproj)
        .set_if_given(args.mmproj.clone(), Converter::mmproj)
        .set_if_given(args.size, Converter::size)
        .set_if_given(args.calibration_tokens, Converter::calibration_tokens);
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

fn print_report(converted: &Converted) -> Result<()> {
    let mut table = Table::new();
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
    table.print()
}
