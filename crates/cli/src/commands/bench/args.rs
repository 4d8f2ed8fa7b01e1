//! The options of `lowbeam bench`.

use crate::{
    args::{LoadArgs, MODEL_HELP, SKILL_HELP},
    model::AnnouncedModel,
};
use anyhow::Result;
use clap::builder::PossibleValuesParser;
use lowbeam::{Draft, ModelBuilder};
use std::path::PathBuf;

/// The default length of a lone prompt, as in llama-bench.
const PROMPT_TOKENS: usize = 512;
/// The default length of each prompt in a batch, as llama-batched-bench is usually run.
pub const BATCH_PROMPT_TOKENS: usize = 128;

#[derive(clap::Args)]
pub struct BenchArgs {
    #[arg(help = MODEL_HELP, required_unless_present_any = ["shape", "url"])]
    pub model: Option<PathBuf>,
    /// Random weights of this shape in place of a model, in any --codec [default: q4tp]
    #[arg(long, value_name = "NAME", conflicts_with = "model")]
    #[arg(value_parser = PossibleValuesParser::new(ModelBuilder::shapes()))]
    pub shape: Option<String>,
    /// Prompt tokens to prefill, or a list; 0 skips the test [default: 512, or 128 with --batch or --serve]
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',')]
    pub prompt_tokens: Vec<usize>,
    /// Tokens to generate, or a list; 0 skips the test
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',', default_value = "128")]
    pub new_tokens: Vec<usize>,
    /// Tokens in the KV cache before each test, or a list
    #[arg(short, long, value_name = "TOKENS", value_delimiter = ',', default_value = "0")]
    pub depth: Vec<usize>,
    /// Run so many sequences together, or a list; each generates after a prompt of 128 tokens, and speeds are totals
    #[arg(short, long, visible_alias = "streams", value_name = "SEQUENCES", value_delimiter = ',')]
    pub batch: Vec<usize>,
    /// Make each decode step verify so many tokens, as speculative decoding does; all draft tokens are rejected
    #[arg(long, value_name = "TOKENS", conflicts_with = "serve", default_value_t = 1)]
    pub verify: usize,
    #[arg(long, value_name = "NAME_OR_PATH", conflicts_with = "serve")]
    #[arg(help = format!("{SKILL_HELP}; if repeated, sequences take them in turn"))]
    pub skill: Vec<PathBuf>,
    /// Timed runs of each test, after a warm-up; the median counts
    #[arg(short, long, value_name = "N", default_value_t = 5)]
    pub repetitions: usize,
    /// Also report the time by op, from one more run of each test
    #[arg(long)]
    pub profile: bool,
    /// Write those runs as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Measure over HTTP, with --batch streams: a server of its own, or the one at --url
    #[arg(long, conflicts_with_all = ["depth", "profile", "trace"])]
    pub serve: bool,
    /// A running server in place of a model, such as http://127.0.0.1:8080; its key goes in $LOWBEAM_API_KEY
    #[arg(long, requires = "serve", conflicts_with_all = ["model", "shape"], conflicts_with_all = LoadArgs::ids())]
    pub url: Option<String>,
    /// With --serve: tokens that all prompts share, before their own
    #[arg(long, value_name = "TOKENS", requires = "serve")]
    pub prefix: Option<usize>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub load: LoadArgs,
}

impl BenchArgs {
    /// The numbers of sequences to test: those of `--batch`, or else one.
    pub fn batch_sizes(&self) -> &[usize] {
        if self.batch.is_empty() { &[1] } else { &self.batch }
    }

    pub fn largest_batch(&self) -> usize {
        self.batch_sizes().iter().copied().max().unwrap_or(1)
    }

    /// The lengths of prompt to test: those of `--prompt-tokens`, or else the default.
    pub fn prompt_lengths(&self) -> &[usize] {
        if !self.prompt_tokens.is_empty() {
            &self.prompt_tokens
        } else if self.serve || !self.batch.is_empty() {
            &[BATCH_PROMPT_TOKENS]
        } else {
            &[PROMPT_TOKENS]
        }
    }

    /// Loads the model with a slot for each sequence of the largest batch. Unless the user says otherwise, it has just
    /// the context that the tests need, and no speculative decoding.
    pub fn load_model(&self, needed_context: usize) -> Result<AnnouncedModel> {
        let builder = self
            .load
            .builder()
            .sequences(self.largest_batch())
            .context(self.load.context.unwrap_or(needed_context))
            .draft(self.load.draft.clone().unwrap_or(Draft::Off));
        Ok(AnnouncedModel::new(match &self.shape {
            Some(shape) => builder.random(shape)?,
            None => builder.load(self.model.clone().unwrap_or_default())?,
        }))
    }
}
