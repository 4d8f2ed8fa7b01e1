//! `lowbeam tokenize`: prints a prompt as the model gets it, without loading the weights.

use crate::{
    args::MODEL_HELP,
    model::open_files,
    terminal::{input::read_batch_file, output::print_json},
};
use anyhow::{Context, Result};
use lowbeam::Message;
use serde_json::json;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct TokenizeArgs {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// A JSON list of {"role", "content"}; - is standard input
    #[arg(long, value_name = "FILE", required_unless_present = "raw")]
    messages: Option<PathBuf>,
    /// A raw prompt in place of messages, as `run --raw` takes it
    #[arg(long, value_name = "TEXT", conflicts_with = "messages", allow_hyphen_values = true)]
    raw: Option<String>,
    /// Changes nothing: the output is always JSON
    #[arg(long, hide = true)]
    json: bool,
}

pub fn main(args: TokenizeArgs) -> Result<()> {
    // A mistake in the messages shows before any download.
    let messages = args.messages.as_deref().map(read_messages).transpose()?;
    let tokenizer = open_files(&args.model)?.tokenizer()?;
    if let Some(messages) = messages {
        let prompt = tokenizer.render(&messages)?;
        return print_prompt(&prompt.text, &prompt.ids);
    }
    let text = args.raw.unwrap_or_default();
    print_prompt(&text, &tokenizer.encode(&text)?)
}

fn read_messages(path: &Path) -> Result<Vec<Message>> {
    Message::parse_list(&read_batch_file(path)?).with_context(|| path.display().to_string())
}

fn print_prompt(text: &str, ids: &[u32]) -> Result<()> {
    print_json(&json!({ "prompt": text, "input_ids": ids }))
}
