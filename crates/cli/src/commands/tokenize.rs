use crate::{input::read_file, load, output::print_json};
use anyhow::{Context, Result};
use lowbeam::Message;
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = load::MODEL_HELP)]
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

pub fn main(args: Args) -> Result<()> {
    let read = |file: PathBuf| Message::parse_list(&read_file(&file)?).with_context(|| file.display().to_string());
    let messages = args.messages.map(read).transpose()?;
    let tokenizer = load::open(&args.model)?.tokenizer()?;
    let (prompt, ids) = match messages {
        Some(messages) => tokenizer.render(&messages).map(|prompt| (prompt.text, prompt.ids))?,
        None => {
            let text = args.raw.unwrap_or_default();
            tokenizer.encode(&text).map(|ids| (text, ids))?
        }
    };
    print_json(&json!({ "prompt": prompt, "input_ids": ids }))
}
