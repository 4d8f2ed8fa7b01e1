//! The subcommands. Each module has its arguments and a `main`.

mod bench;
mod check;
mod completions;
mod convert;
mod devices;
mod embed;
mod eval;
mod info;
mod kernel;
mod list;
mod logits;
mod ps;
mod pull;
mod python_only;
mod rm;
mod run;
mod serve;
mod skill;
mod tokenize;
mod tune;
mod verify;

pub use serve::ServeArgs;

use anyhow::Result;
use clap::Parser;

/// Runs low-bit language models from CMF, GGUF and Hugging Face files.
#[derive(Parser)]
#[command(name = "lowbeam", version)]
pub enum Command {
    /// Answer a prompt, or chat if there is none
    Run(run::RunArgs),
    /// Write the embedding of each line of some files
    Embed(embed::EmbedArgs),
    /// Serve models over HTTP, with OpenAI's, Anthropic's and Ollama's routes and a chat page
    Serve(ServeArgs),
    /// List the models that a running server has loaded
    Ps(ps::PsArgs),
    /// Serve a model from several replicas on a Ray cluster; needs the Python package
    Cluster(python_only::AnyArgs),
    /// Convert a model to one quantised CMF or GGUF file
    Convert(convert::ConvertArgs),
    /// Recover a low-bit CMF model by training it against its original; needs the Python package
    Distill(python_only::AnyArgs),
    /// List, make, add, remove or export the skills of a CMF model: LoRA adapters, or fine-tunes' changed tensors
    #[command(subcommand)]
    Skill(skill::SkillCommand),
    /// Measure the speed of prefill and decode
    Bench(bench::BenchArgs),
    /// Measure perplexity on a text, and the distance from another model
    Eval(eval::EvalArgs),
    /// Print the logits for a list of token ids, to check a port against its source
    Logits(logits::LogitsArgs),
    /// Print the prompt and the token ids for a list of chat messages
    Tokenize(tokenize::TokenizeArgs),
    /// Describe a model, and say whether it runs here and what it needs; no weights are downloaded
    #[command(alias = "show")]
    Info(info::InfoArgs),
    /// Check a model's hashes and weights
    Verify(verify::VerifyArgs),
    /// Download a model from the Hugging Face hub, or bring it up to date
    Pull(pull::PullArgs),
    /// List the downloaded models, and those that Ollama has
    #[command(alias = "ls")]
    List(list::ListArgs),
    /// Remove a downloaded model
    Rm(rm::RmArgs),
    /// List the devices that can run a model
    Devices(devices::DevicesArgs),
    /// Check a device's results against the reference
    Check(check::CheckArgs),
    /// List the GPU kernels, or print one as source
    Kernel(kernel::KernelArgs),
    /// Find and store the fastest kernel schedules for a model on a GPU
    Tune(tune::TuneArgs),
    /// Print a script that completes these commands in a shell
    Completions(completions::CompletionsArgs),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Run(args) => run::main(args),
            Self::Embed(args) => embed::main(args),
            Self::Serve(args) => serve::main(args),
            Self::Ps(args) => ps::main(args),
            Self::Cluster(_) => python_only::cluster(),
            Self::Convert(args) => convert::main(args),
            Self::Distill(_) => python_only::distill(),
            Self::Skill(args) => skill::main(args),
            Self::Bench(args) => bench::main(args),
            Self::Eval(args) => eval::main(args),
            Self::Logits(args) => logits::main(args),
            Self::Tokenize(args) => tokenize::main(args),
            Self::Info(args) => info::main(args),
            Self::Verify(args) => verify::main(args),
            Self::Pull(args) => pull::main(args),
            Self::List(args) => list::main(args),
            Self::Rm(args) => rm::main(args),
            Self::Devices(args) => devices::main(args),
            Self::Check(args) => check::main(args),
            Self::Kernel(args) => kernel::main(args),
            Self::Tune(args) => tune::main(args),
            Self::Completions(args) => completions::main(args),
        }
    }
}
