use crate::output::{download_bars, print_line};
use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    /// owner/name, or owner/name:Q4_K_M for one of a repository's GGUF or CMF files
    name: String,
}

pub fn main(args: Args) -> Result<()> {
    print_line(lowbeam::pull(&args.name, download_bars())?.display())
}
