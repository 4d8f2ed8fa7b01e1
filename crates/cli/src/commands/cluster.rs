//! The Python package's command takes `cluster` before it gets here.

use anyhow::{Result, bail};
use std::ffi::OsString;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn main(_: Args) -> Result<()> {
    bail!(
        "`cluster` runs on Ray; install lowbeam's Python package with its `ray` extra, and use that package's command"
    )
}
