//! `lowbeam devices`: lists the devices, each with a description or the reason why it cannot be used.

use crate::terminal::{output::print_json, table::Table};
use anyhow::Result;
use serde_json::json;

#[derive(clap::Args)]
pub struct DevicesArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: DevicesArgs) -> Result<()> {
    let devices = lowbeam::devices();
    if args.json {
        let entries = devices.iter().map(|(device, description)| {
            let error = description.as_ref().err().map(ToString::to_string);
            json!({ "name": device.to_string(), "description": description.as_ref().ok(), "error": error })
        });
        return print_json(&entries.collect::<Vec<_>>());
    }
    let mut table = Table::new();
    for (device, description) in devices {
        table.push([device.to_string(), description.unwrap_or_else(|error| error.to_string())]);
    }
    table.print()
}
