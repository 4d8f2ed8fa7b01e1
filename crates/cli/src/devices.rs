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
    let rows: Vec<_> = lowbeam::devices().into_iter().map(|(device, words)| [device.to_string(), words]).collect();
    if args.json {
        let entries = rows.iter().map(|[name, description]| json!({ "name": name, "description": description }));
        return print_json(&entries.collect::<Vec<_>>());
    }
    print_table(&rows)
}
