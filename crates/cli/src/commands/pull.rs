//! `lowbeam pull`: downloads a model, and prints its path.

use crate::terminal::{output::print_line, progress::download_bars};
use anyhow::Result;

#[derive(clap::Args)]
pub struct PullArgs {
    /// owner/name, or owner/name:Q4_K_M for one of a repository's GGUF or CMF files, or an address on the hub
    name: String,
}

pub fn main(args: PullArgs) -> Result<()> {
    print_line(lowbeam::pull(&args.name, download_bars())?.display())
}
