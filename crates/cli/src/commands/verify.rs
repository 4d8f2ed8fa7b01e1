//! `lowbeam verify`: checks a model's files for damage.

use crate::{
    args::MODEL_HELP,
    model::open_files,
    terminal::{
        output::{print_json, print_line, tell},
        progress::bar,
    },
};
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct VerifyArgs {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: VerifyArgs) -> Result<()> {
    let files = open_files(&args.model)?;
    let bar = bar("checking", 0, "{bytes} of {total_bytes}");
    let checked = files.verify(|done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })?;
    drop(bar);
    if checked.unhashed_files > 0 {
        tell("note: the weights have no hashes to check, so damage that leaves them finite goes unseen");
    }
    if args.json {
        return print_json(&checked);
    }
    let mut line = format!("ok: the structure is sound, and all {} tensors are finite", checked.tensors);
    if checked.tensor_hashes {
        line += " and match their hashes";
    }
    if checked.hashed_files > 0 {
        line += &format!("; files that match the hub's hashes: {}", checked.hashed_files);
    }
    print_line(line)
}
