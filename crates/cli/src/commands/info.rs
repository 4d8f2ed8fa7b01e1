//! `lowbeam info`: describes a model from its headers, and says whether it runs here and what it needs.

use crate::{
    args::{LoadArgs, MODEL_HELP},
    error::{is_usage, one_line},
    model::check_runnable,
    terminal::{
        output::{print_json, tell},
        table::Table,
    },
};
use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use lowbeam::{DeviceEstimate, Info, MemoryEstimate, ModelFiles, internal::ModelHeaders};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct InfoArgs {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
}

/// Its fields are the keys of the JSON output. It has either `needs` or `cannot_run`.
#[derive(serde::Serialize)]
struct Report {
    #[serde(flatten)]
    info: Info,
    downloaded: bool,
    needs: Option<MemoryEstimate>,
    /// Why the model does not run on this machine with these options.
    cannot_run: Option<String>,
}

pub fn main(args: InfoArgs) -> Result<()> {
    let mut headers = ModelHeaders::open(&args.model)?;
    if let Some(mmproj) = &args.load.mmproj {
        headers = headers.with_mmproj(mmproj)?;
    }
    let mut info = headers.files().info()?;
    info.images &= !args.load.no_mmproj;
    let mut report = Report { info, downloaded: headers.is_downloaded(), needs: None, cannot_run: None };
    match estimate(headers.files(), &args.load) {
        Ok(needs) => report.needs = Some(needs),
        Err(error) if is_usage(&error) => return Err(error),
        Err(error) => report.cannot_run = Some(one_line(&error)),
    }
    if headers.has_guessed_sizes() {
        tell("note: the sizes are rough, since those of some codecs show only once the weights are downloaded");
    }
    if args.json {
        return print_json(&report);
    }
    let mut table = Table::new();
    describe(&report.info, &mut table);
    add_verdict(&report, args.load.context, &mut table);
    table.print()
}

fn estimate(files: &ModelFiles, load: &LoadArgs) -> Result<MemoryEstimate> {
    check_runnable(files)?;
    Ok(load.builder().estimate(files)?)
}

fn add_verdict(report: &Report, asked_context: Option<usize>, table: &mut Table) {
    if !report.downloaded {
        table.push_named("downloaded", "no");
    }
    if let Some(cause) = &report.cannot_run {
        table.push_named("runs here", format!("no: {cause}"));
    }
    if let Some(needs) = &report.needs {
        let verdict = match asked_context {
            Some(asked) if needs.context < asked => format!("only with a context of {}, not {asked}", needs.context),
            _ => "yes".to_owned(),
        };
        table.push_named("runs here", format!("{verdict}, on {}", needs.placement));
        for device in &needs.devices {
            table.push_named(&format!("needs of {}", device.device), memory_in_words(device, needs.context));
        }
    }
}

fn memory_in_words(needs: &DeviceEstimate, context: usize) -> String {
    let size = |bytes: usize| HumanBytes(bytes as u64);
    let total = size(needs.total_bytes());
    let free = needs.free_bytes.map(|bytes| format!(" of {} free", size(bytes))).unwrap_or_default();
    let mut words = format!(
        "{total}{free}: {} of weights, {} of KV cache for {context} tokens, {} of scratch",
        size(needs.weight_bytes),
        size(needs.kv_cache_bytes),
        size(needs.scratch_bytes)
    );
    if needs.file_bytes > 0 {
        words += &format!("; {} of weights stay in the file", size(needs.file_bytes));
    }
    words
}

fn describe(info: &Info, table: &mut Table) {
    table.push_named("format", info.format);
    table.push_named("family", &info.family);
    table.push_named("task", info.task.name());
    if let Some(dimensions) = info.dimensions {
        table.push_named("dimensions", dimensions);
    }
    let shape =
        [("layers", info.layers), ("hidden", info.hidden), ("vocabulary", info.vocabulary), ("context", info.context)];
    for (name, size) in shape {
        // A standalone skill has no shape of its own.
        if size > 0 {
            table.push_named(name, size);
        }
    }
    table.push_named("parameters", HumanCount(info.parameters));
    let bits_per_weight = 8.0 * info.bytes as f64 / info.parameters.max(1) as f64;
    table.push_named("weights", format!("{}, {bits_per_weight:.2} bits each", HumanBytes(info.bytes)));
    for share in &info.codecs {
        table.push_named("codec", format!("{}: {} tensors, {}", share.codec, share.tensors, HumanBytes(share.bytes)));
    }
    table.push_named("tokenizer", if info.tokenizer { "yes" } else { "no" });
    table.push_named("chat template", if info.chat_template { "yes" } else { "no" });
    table.push_named("images", if info.images { "yes" } else { "no" });
    for part in &info.skipped {
        table.push_named("skipped", part);
    }
    for file in &info.files {
        table.push_named("file", file);
    }
}
