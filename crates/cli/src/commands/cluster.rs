//! `lowbeam cluster`, where it cannot run. The Python package's command handles it before it gets here.

use anyhow::{Result, bail};
use std::ffi::OsString;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct ClusterArgs {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn main(_: ClusterArgs) -> Result<()> {
    bail!(
        "`cluster` runs on Ray; install lowbeam's Python package with its `ray` extra, and use that package's command"
    )
}
