//! The `lowbeam` command: a thin edge over the `lowbeam` crate, with a file for each subcommand. Internal to lowbeam.

mod batch;
mod bench;
mod bench_serve;
mod chat;
mod check;
mod cluster;
mod completions;
mod convert;
mod devices;
mod eval;
mod info;
mod input;
mod kernel;
mod list;
mod load;
mod log;
mod logits;
mod output;
mod placement;
mod profile;
mod pull;
mod resume;
mod run;
mod sampling;
mod serve;
mod signals;
mod skill;
mod tokenize;
mod tune;
mod verify;

pub use log::Log;
pub use output::download_bars;
pub use serve::Args as ServeArgs;

use clap::Parser;
use std::{env, ffi::OsString, io};

/// Runs low-bit language models from CMF, GGUF and Hugging Face files.
#[derive(Parser)]
#[command(name = "lowbeam", version)]
enum Command {
    /// Answer a prompt, or chat if there is none
    Run(run::Args),
    /// Serve a model over HTTP, with OpenAI's and Anthropic's routes and a chat page
    Serve(serve::Args),
    /// Serve a model from several replicas on a Ray cluster; needs the Python package
    Cluster(cluster::Args),
    /// Convert a model to one quantised CMF file
    Convert(convert::Args),
    /// List, make, add, remove or export the skills of a CMF model
    #[command(subcommand)]
    Skill(skill::Command),
    /// Measure the speed of prefill and decoding
    Bench(bench::Args),
    /// Measure perplexity on a text, and the distance from another model
    Eval(eval::Args),
    /// Print the logits for a list of token ids, to check a port against its source
    Logits(logits::Args),
    /// Print the prompt and the token ids for a list of chat messages
    Tokenize(tokenize::Args),
    /// Describe a model
    Info(info::Args),
    /// Check a model's hashes and weights
    Verify(verify::Args),
    /// Download a model from the Hugging Face hub, or bring it up to date
    Pull(pull::Args),
    /// List the downloaded models
    List(list::Args),
    /// List the devices that can run a model
    Devices(devices::Args),
    /// Check a device's results against the reference
    Check(check::Args),
    /// List the GPU kernels, or print one as source
    Kernel(kernel::Args),
    /// Find and store the fastest kernel schedules for a model on a GPU
    Tune(tune::Args),
    /// Print a script that completes these commands in a shell
    Completions(completions::Args),
}

/// Wrong usage that the parser of arguments cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(&'static str);

/// The variables to set before [`main`]. Mesa's layer that orders Vulkan devices looks for a display, and prints an error
/// where there is no desktop session.
pub fn environment() -> Vec<(&'static str, &'static str)> {
    let unused =
        ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"].iter().all(|name| env::var_os(name).is_none());
    Vec::from_iter((cfg!(target_os = "linux") && unused).then_some(("NODEVICE_SELECT", "1")))
}

/// The arguments begin with the command's name. Returns the exit code.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = match Command::parse_from(arguments) {
        Command::Run(args) => run::main(args),
        Command::Serve(args) => serve::main(args),
        Command::Cluster(args) => cluster::main(args),
        Command::Convert(args) => convert::main(args),
        Command::Skill(command) => skill::main(command),
        Command::Bench(args) => bench::main(args),
        Command::Eval(args) => eval::main(args),
        Command::Logits(args) => logits::main(args),
        Command::Tokenize(args) => tokenize::main(args),
        Command::Info(args) => info::main(args),
        Command::Verify(args) => verify::main(args),
        Command::Pull(args) => pull::main(args),
        Command::List(args) => list::main(args),
        Command::Devices(args) => devices::main(args),
        Command::Check(args) => check::main(args),
        Command::Kernel(args) => kernel::main(args),
        Command::Tune(args) => tune::main(args),
        Command::Completions(args) => completions::main(args),
    };
    let Err(error) = outcome else { return 0 };
    // Whoever read the output has had enough of it.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return 0;
    }
    output::tell(format!("error: {error:#}"));
    let kind = error.downcast_ref::<lowbeam::Error>().map(lowbeam::Error::kind);
    let usage = error.is::<Usage>() || error.is::<lowbeam_diagnostics::kernel::Invalid>();
    if usage || kind == Some(lowbeam::ErrorKind::InvalidOption) { 2 } else { 1 }
}
