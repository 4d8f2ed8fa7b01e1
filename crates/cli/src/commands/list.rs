//! `lowbeam list`: lists the models in the Hugging Face cache and in Ollama's store, and marks those that cannot run.

use crate::{
    error::one_line,
    model::check_runnable,
    terminal::{
        output::{print_json, tell},
        table::Table,
    },
};
use anyhow::Result;
use indicatif::HumanBytes;
use lowbeam::{Download, ModelFiles};
use rayon::prelude::*;
use serde_json::json;
use std::path::{MAIN_SEPARATOR, Path};

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: ListArgs) -> Result<()> {
    let downloads = lowbeam::downloads()?;
    let of_ollama = lowbeam::ollama_models();
    // A download is opened by its path, which never asks the hub, and Ollama's by its name, which brings its Modelfile.
    let mut problems: Vec<_> = downloads.par_iter().map(|model| why_it_cannot_run(model, &model.path)).collect();
    problems.par_extend(of_ollama.par_iter().map(|model| why_it_cannot_run(model, Path::new(&model.name))));
    let models: Vec<_> = downloads.into_iter().chain(of_ollama).zip(problems).collect();

    if args.json {
        let mut entries = Vec::new();
        for (Download { name, bytes, path, .. }, problem) in models {
            entries.push(json!({ "name": name, "bytes": bytes, "path": path.to_str(), "cannot_run": problem }));
        }
        return print_json(&entries);
    }
    if models.is_empty() {
        tell("no models are downloaded; get one with `lowbeam pull owner/name`");
    }
    let mut table = Table::new();
    for (model, problem) in models {
        let mark = problem.map(|problem| format!("cannot run: {problem}")).unwrap_or_default();
        table.push([model.name, HumanBytes(model.bytes).to_string(), mark]);
    }
    table.print()
}

/// The error that `run` would give for a model's headers, without the long path of its folder.
fn why_it_cannot_run(model: &Download, source: &Path) -> Option<String> {
    let check = || check_runnable(&ModelFiles::open(source)?);
    let message = one_line(&check().err()?);
    let folder = if model.path.is_dir() { &model.path } else { model.path.parent()? };
    let folder = folder.display();
    Some(message.replace(&format!("{folder}{MAIN_SEPARATOR}"), "").replace(&format!("{folder}: "), ""))
}
