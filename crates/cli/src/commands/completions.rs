use anyhow::Result;
use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn main(args: Args) -> Result<()> {
    // The generator panics if its reader goes away.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Command::command(), "lowbeam", &mut script);
    crate::output::print(str::from_utf8(&script)?)
}
