use crate::output::{print_json, print_table};
use anyhow::Result;
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<()> {
    let devices = lowbeam::devices();
    if args.json {
        let entries = devices.iter().map(|(device, words)| {
            let error = words.as_ref().err().map(ToString::to_string);
            json!({ "name": device.to_string(), "description": words.as_ref().ok(), "error": error })
        });
        return print_json(&entries.collect::<Vec<_>>());
    }
    let rows =
        devices.into_iter().map(|(device, words)| [device.to_string(), words.unwrap_or_else(|why| why.to_string())]);
    print_table(&rows.collect::<Vec<_>>())
}
