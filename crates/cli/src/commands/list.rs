use crate::output::{print_json, print_table, tell};
use anyhow::Result;
use indicatif::HumanBytes;
use lowbeam::Download;
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<()> {
    let models = lowbeam::downloads()?;
    if args.json {
        let entry = |Download { name, bytes, path, .. }| json!({ "name": name, "bytes": bytes, "path": path.to_str() });
        return print_json(&models.into_iter().map(entry).collect::<Vec<_>>());
    }
    if models.is_empty() {
        tell("no models are downloaded; get one with `lowbeam pull owner/name`");
    }
    print_table(&models.into_iter().map(|model| [model.name, HumanBytes(model.bytes).to_string()]).collect::<Vec<_>>())
}
