use crate::{
    Usage,
    input::{is_same_file, read_file},
    load::{MODEL_HELP, set},
    output::{bar, download_bars, print_json, print_table, tell},
    signals,
};
use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use lowbeam::{Codec, Converted, ConvertedTensor, Converter};
use std::{collections::BTreeMap, path::PathBuf};

/// The tensors with the largest errors that the report lists.
const WORST: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// The CMF file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// f32, f16, bf16, q8_row, q8_2f, q4_tiled, q4tp, vbit_ro, mxfp4, q2tp, q1t, q1, q1g or blr [default: q4tp]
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
    #[arg(long, value_name = "BYTES", value_parser = size, conflicts_with = "codec")]
    size: Option<u64>,
    /// Another codec for the matrices whose names contain PATTERN, in which * is any text; the last match counts
    #[arg(long, value_name = "PATTERN=CODEC", value_parser = keep)]
    keep: Vec<(String, Codec)>,
    /// CPU threads [default: all that the process may use]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Print JSON, with every tensor
    #[arg(long)]
    json: bool,
}

fn keep(text: &str) -> Result<(String, Codec), String> {
    let (pattern, codec) = text.rsplit_once('=').ok_or("give a pattern and a codec, as in embed_tokens=q8_2f")?;
    Ok((pattern.into(), codec.parse().map_err(|error: lowbeam::Error| error.to_string())?))
}

pub fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let unit = unit.strip_suffix('B').unwrap_or(&unit);
    let (prefix, base) = unit.strip_suffix('I').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == prefix);
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * base.powi(power as i32));
    bytes
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as u64)
        .ok_or("give bytes, or a size such as 90MB or 4.5GiB".into())
}

pub fn main(args: Args) -> Result<()> {
    if let Some(threads) = args.threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.into()).build_global()?;
    }
    let is_text = args.calibrate.as_ref().is_some_and(|text| is_same_file(text, &args.output));
    ensure!(!is_text, Usage("the output is the calibration text itself; write to another file"));
    signals::remove_partial_files_on_signal()?;
    let converter = Converter::new().on_progress(download_bars());
    let converter = set(converter, args.codec, Converter::codec);
    let converter = set(converter, args.bits, Converter::bits);
    let converter = set(converter, args.paths, Converter::paths);
    let converter = set(converter, args.size, Converter::size);
    let converter = match args.calibrate {
        Some(source) if source.as_os_str() == "self" => converter.calibrate_on_self(),
        source => set(converter, source.as_deref().map(read_file).transpose()?, Converter::calibrate),
    };
    let converter = set(converter, args.calibration_tokens, Converter::calibration_tokens);
    let converter = args.keep.iter().fold(converter, |converter, (pattern, codec)| converter.keep(pattern, *codec));
    let conversion = converter.prepare(&args.model, &args.output)?;
    conversion.notes().iter().for_each(|note| tell(format!("note: {note}")));

    let converted = conversion.run(bars())?;
    if args.json { print_json(&converted) } else { print_report(&converted) }
}

/// A bar for each stage, or a line at each tenth where stderr is no terminal.
fn bars() -> impl FnMut(&str, u64, u64) {
    let mut current: Option<(String, ProgressBar)> = None;
    move |stage, done, total| {
        current.take_if(|(shown, _)| shown != stage);
        let (_, bar) = current.get_or_insert_with(|| (stage.into(), bar(stage, total, "{percent}%")));
        let tenths = |done: u64| 10 * done / total.max(1);
        if bar.is_hidden() && tenths(done) > tenths(bar.position()) {
            tell(format!("{stage}: {}%", 10 * tenths(done)));
        }
        bar.set_position(done);
    }
}

fn print_report(converted: &Converted) -> Result<()> {
    let megabytes = |bytes: u64| format!("{:.1} MB", bytes as f64 / 1e6);
    let mut rows = vec![
        ["size".into(), format!("{} ({} bytes)", megabytes(converted.bytes), converted.bytes)],
        ["bits a weight".into(), format!("{:.2}", converted.bits_per_weight)],
    ];
    let mut codecs = BTreeMap::<&str, (usize, u64)>::new();
    for tensor in &converted.tensors {
        let (count, bytes) = codecs.entry(&tensor.codec).or_default();
        (*count, *bytes) = (*count + 1, *bytes + tensor.bytes);
    }
    for (codec, (count, bytes)) in codecs {
        rows.push([
            codec.into(),
            format!("{} in {count} tensor{}", megabytes(bytes), if count == 1 { "" } else { "s" }),
        ]);
    }
    let mut worst: Vec<_> = converted.tensors.iter().filter(|tensor| tensor.error > 0.0).collect();
    worst.sort_by(|a, b| b.error.total_cmp(&a.error));
    let title = |place| if place == 0 { "largest errors" } else { "" }.to_owned();
    for (place, ConvertedTensor { name, codec, error, .. }) in worst.iter().take(WORST).enumerate() {
        rows.push([title(place), format!("{:.2}% in {name} ({codec})", 100.0 * error)]);
    }
    rows.extend(worst.is_empty().then(|| [title(0), "none: every weight is as it was".into()]));
    print_table(&rows)
}
