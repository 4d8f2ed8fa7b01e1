//! `lowbeam completions`: prints a script that completes the commands in a shell.

use super::Command;
use crate::terminal::output::print;
use anyhow::Result;
use clap::CommandFactory;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    shell: clap_complete::Shell,
}

pub fn main(args: CompletionsArgs) -> Result<()> {
    // The script is buffered, since the generator panics if stdout is closed.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Command::command(), "lowbeam", &mut script);
    print(str::from_utf8(&script)?)
}
