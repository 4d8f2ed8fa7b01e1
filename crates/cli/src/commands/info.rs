use crate::{
    load,
    output::{print_json, print_table},
};
use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = load::MODEL_HELP)]
    model: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<()> {
    let info = load::open(&args.model)?.info()?;
    if args.json {
        return print_json(&info);
    }
    let bits = 8.0 * info.bytes as f64 / info.parameters.max(1) as f64;
    let yes_no = |has: bool| String::from(if has { "yes" } else { "no" });
    let mut rows = vec![("format", info.format.into()), ("family", info.family)];
    let shape =
        [("layers", info.layers), ("hidden", info.hidden), ("vocabulary", info.vocabulary), ("context", info.context)];
    rows.extend(shape.into_iter().filter(|&(_, size)| size > 0).map(|(name, size)| (name, size.to_string())));
    rows.push(("parameters", HumanCount(info.parameters).to_string()));
    rows.push(("weights", format!("{}, {bits:.2} bits each", HumanBytes(info.bytes))));
    for share in &info.codecs {
        rows.push(("codec", format!("{}: {} tensors, {}", share.codec, share.tensors, HumanBytes(share.bytes))));
    }
    rows.extend([("tokenizer", yes_no(info.tokenizer)), ("chat template", yes_no(info.chat_template))]);
    rows.extend(info.skipped.into_iter().map(|part| ("skipped", part)));
    rows.extend(info.files.into_iter().map(|file| ("file", file)));
    print_table(&rows.into_iter().map(|(name, value)| [name.into(), value]).collect::<Vec<_>>())
}
