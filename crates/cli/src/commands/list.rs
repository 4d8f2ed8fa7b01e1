//! `lowbeam list`: lists the models in the Hugging Face cache and in Ollama's store.

use crate::terminal::{
    output::{print_json, tell},
    table::Table,
};
use anyhow::Result;
use indicatif::HumanBytes;
use lowbeam::Download;
use serde_json::json;

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: ListArgs) -> Result<()> {
    let models = [lowbeam::downloads()?, lowbeam::ollama_models()].concat();
    if args.json {
        let entry = |Download { name, bytes, path, .. }| json!({ "name": name, "bytes": bytes, "path": path.to_str() });
        return print_json(&models.into_iter().map(entry).collect::<Vec<_>>());
    }
    if models.is_empty() {
        tell("no models are downloaded; get one with `lowbeam pull owner/name`");
    }
    let mut table = Table::new();
    for model in models {
        table.push_named(&model.name, HumanBytes(model.bytes));
    }
    table.print()
}
