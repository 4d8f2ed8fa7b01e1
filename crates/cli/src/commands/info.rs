//! `lowbeam info`: describes a model without loading it.

use crate::{
    args::MODEL_HELP,
    model::open_files,
    terminal::{output::print_json, table::Table},
};
use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use lowbeam::Info;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct InfoArgs {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: InfoArgs) -> Result<()> {
    let info = open_files(&args.model)?.info()?;
    if args.json { print_json(&info) } else { print_table(&info) }
}

fn print_table(info: &Info) -> Result<()> {
    let mut table = Table::new();
    table.push_named("format", info.format);
    table.push_named("family", &info.family);
    let shape =
        [("layers", info.layers), ("hidden", info.hidden), ("vocabulary", info.vocabulary), ("context", info.context)];
    for (name, size) in shape {
        // A standalone skill has no shape of its own.
        if size > 0 {
            table.push_named(name, size);
        }
    }
    table.push_named("parameters", HumanCount(info.parameters));
    let bits_per_weight = 8.0 * info.bytes as f64 / info.parameters.max(1) as f64;
    table.push_named("weights", format!("{}, {bits_per_weight:.2} bits each", HumanBytes(info.bytes)));
    for share in &info.codecs {
        table.push_named("codec", format!("{}: {} tensors, {}", share.codec, share.tensors, HumanBytes(share.bytes)));
    }
    table.push_named("tokenizer", if info.tokenizer { "yes" } else { "no" });
    table.push_named("chat template", if info.chat_template { "yes" } else { "no" });
    for part in &info.skipped {
        table.push_named("skipped", part);
    }
    for file in &info.files {
        table.push_named("file", file);
    }
    table.print()
}
