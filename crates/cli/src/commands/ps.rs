//! `lowbeam ps`: lists the models that a running server has loaded.

use crate::{
    args::{KEY_VARIABLE, api_keys},
    endpoint::Endpoint,
    terminal::{
        output::{print_json, tell},
        table::Table,
    },
};
use anyhow::{Context, Result, bail};
use indicatif::{HumanBytes, HumanDuration};
use serde::Deserialize;
use serde_json::Value;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct PsArgs {
    /// The server's address; its key, if it has one, is read from $LOWBEAM_API_KEY
    #[arg(long, default_value = "http://127.0.0.1:8080")]
    url: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What is needed of the reply to `/api/ps`.
#[derive(Deserialize)]
struct Processes {
    models: Vec<LoadedModel>,
    loading: Vec<LoadingModel>,
}

#[derive(Deserialize)]
struct LoadedModel {
    name: String,
    size: u64,
    devices: Vec<String>,
    context_length: usize,
    running: usize,
    waiting: usize,
    expires_in_seconds: Option<u64>,
}

#[derive(Deserialize)]
struct LoadingModel {
    name: String,
    waiting: usize,
}

pub fn main(args: PsArgs) -> Result<()> {
    let reply = fetch(&args.url)?;
    let Ok(processes) = Processes::deserialize(&reply) else {
        bail!("{} is not a lowbeam server; give the right address with --url", args.url);
    };
    if args.json {
        return print_json(&reply);
    }
    if processes.models.is_empty() && processes.loading.is_empty() {
        tell("no model is loaded");
        return Ok(());
    }
    let mut table = Table::with_header(["model", "memory", "devices", "context", "running", "waiting", "unloads"]);
    for model in processes.models {
        let unloads = match model.expires_in_seconds.map(Duration::from_secs) {
            None => "never by itself".into(),
            Some(time) if model.running > 0 => format!("when idle for {}", HumanDuration(time)),
            Some(time) => format!("in {}", HumanDuration(time)),
        };
        table.push([
            model.name,
            HumanBytes(model.size).to_string(),
            model.devices.join(","),
            model.context_length.to_string(),
            model.running.to_string(),
            model.waiting.to_string(),
            unloads,
        ]);
    }
    for model in processes.loading {
        table.push([&model.name, "loading", "", "", "0", &model.waiting.to_string(), ""].map(String::from));
    }
    table.print()
}

/// The server's reply, or null if that is not JSON.
fn fetch(url: &str) -> Result<Value> {
    let keys = api_keys(None, None)?;
    let mut response = Endpoint::new(url, keys.first().map(String::as_str), TIMEOUT)
        .get("/api/ps")
        .with_context(|| format!("no server answers at {url}; start one with `lowbeam serve`, or give its --url"))?;
    let reply: Value = serde_json::from_slice(&response.body_mut().read_to_vec()?).unwrap_or_default();
    match (response.status().as_u16(), reply["error"].as_str()) {
        (401, _) => bail!("the server wants its API key; set {KEY_VARIABLE}"),
        (403, Some(cause)) => bail!("the server refuses: {cause}"),
        _ => Ok(reply),
    }
}
