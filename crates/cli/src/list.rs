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
        let entry = |model: &Download| json!({ "name": model.name, "bytes": model.bytes, "path": model.path.to_string_lossy() });
        return print_json(&models.iter().map(entry).collect::<Vec<_>>());
    }
    if models.is_empty() {
        tell("no models are downloaded; get one with `lowbeam pull owner/name`");
    }
    print_table(&models.into_iter().map(|model| [model.name, HumanBytes(model.bytes).to_string()]).collect::<Vec<_>>())
}
