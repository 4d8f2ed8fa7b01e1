//! `lowbeam cluster` and `lowbeam distill`, where they cannot run. The Python package's command handles them before
//! they get here.

use anyhow::{Result, bail};
use std::ffi::OsString;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct AnyArgs {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn cluster() -> Result<()> {
    bail!(
        "`cluster` runs on Ray; install lowbeam's Python package with its `ray` extra, and use that package's command"
    )
}

pub fn distill() -> Result<()> {
    bail!(
        "`distill` trains with PyTorch; install lowbeam's Python package with its `train` extra (in a clone, \
         `pip install '.[train]'`), and use that package's command"
    )
}
