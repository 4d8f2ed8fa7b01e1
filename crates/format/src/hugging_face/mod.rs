//! A Hugging Face folder: safetensors files, with the configuration and the tokenizer beside them.

mod pipeline;
mod quantized;
mod safetensors;
mod text;

pub use pipeline::{Module, Pipeline};

use crate::{
    Checkpoint, Fault, Format, InFile, Result, ensure, json,
    shards::{self, ShardName, ShardPosition},
    sniff,
};
use lowbeam_codec::printable;
use safetensors::Entries;
use serde::Deserialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

const SINGLE_WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
const CONFIG: &str = "config.json";
/// The folder of the chat templates that have names.
const NAMED_TEMPLATES: &str = "additional_chat_templates";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";

/// Opens a folder as transformers would. Gives `None` if it has neither a `model.safetensors` nor an index of shards.
pub(crate) fn open_folder(folder: &Path) -> Result<Option<Checkpoint>> {
    let weights = folder.join(SINGLE_WEIGHTS);
    if weights.symlink_metadata().is_ok() {
        return open_files(folder, vec![weights], None).map(Some);
    }
    match ShardIndex::read(folder)? {
        Some(index) => index.open(folder).map(Some),
        None => Ok(None),
    }
}

/// Opens the model that a safetensors file is all or part of.
pub(crate) fn open_file(path: &Path) -> Result<Checkpoint> {
    let folder = path.parent().unwrap_or(Path::new(""));
    if let Some(index) = ShardIndex::read(folder)?
        && index.weight_map.values().any(|file| folder.join(file) == path)
    {
        return index.open(folder);
    }
    let position = ShardName::of_path(path).map_or(ShardPosition::ONLY, |name| name.position);
    open_files(folder, shards::all_paths(path, position)?, None)
}

/// Opens a PEFT adapter from its folder or from one of its two files. Gives `None` if there is no sign of one.
pub(crate) fn open_adapter(path: &Path) -> Result<Option<Checkpoint>> {
    let is_adapter_file = path.ends_with(ADAPTER_WEIGHTS) || path.ends_with(ADAPTER_CONFIG);
    let folder = path.parent().filter(|_| is_adapter_file).unwrap_or(path);
    let weights_path = folder.join(ADAPTER_WEIGHTS);
    let config_path = folder.join(ADAPTER_CONFIG);

    let config = json::read_object(&config_path)?;
    if config.is_null() {
        if weights_path.exists() {
            return Err(Fault::new("this file is missing; put it beside the adapter's weights").in_file(&config_path));
        }
        return Ok(None);
    }
    if !weights_path.exists() && weights_path.with_extension("bin").exists() {
        let message = "the adapter here is a PyTorch pickle, which is not read; have PEFT save it again";
        return Err(Fault::new(message).in_file(folder));
    }
    let mut checkpoint = Checkpoint::empty(Format::HuggingFace, vec![weights_path.clone()]);
    checkpoint.config = config;
    safetensors::read(&weights_path, &mut checkpoint, &mut Entries::new()).in_file(&weights_path)?;
    Ok(Some(checkpoint))
}

/// The files beside a weight file that may hold the model's configuration, its tokenizer or a template.
pub(crate) fn text_files_beside(weights: &Path) -> Vec<PathBuf> {
    const EXTENSIONS: [&str; 4] = ["json", "jinja", "txt", "model"];
    let mut files = Vec::new();
    for folder in [".", NAMED_TEMPLATES] {
        if let Ok(entries) = weights.with_file_name(folder).read_dir() {
            files.extend(entries.filter_map(Result::ok).map(|entry| entry.path()));
        }
    }
    files.retain(|file| EXTENSIONS.iter().any(|known| file.extension() == Some(known.as_ref())));
    files
}

/// The image processor's settings beside a weight file. transformers 5 saves them within the whole processor's.
pub(crate) fn image_processor_config(weights: &Path) -> Result<Option<serde_json::Value>> {
    let mut config = json::read_object(&weights.with_file_name("processor_config.json"))?["image_processor"].take();
    if config.is_null() {
        config = json::read_object(&weights.with_file_name("preprocessor_config.json"))?;
    }
    Ok(config.is_object().then_some(config))
}

/// Reads these weight files, and all else from their folder.
fn open_files(folder: &Path, files: Vec<PathBuf>, index: Option<&ShardIndex>) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::empty(Format::HuggingFace, files.clone());
    let mut entries = Entries::new();
    for path in &files {
        safetensors::read(path, &mut checkpoint, &mut entries).in_file(path)?;
    }
    if let Some(index) = index {
        index.check_all_found(folder, &entries)?;
    }
    let config_path = folder.join(CONFIG);
    checkpoint.config = json::read_object(&config_path)?;
    if checkpoint.config.is_null() {
        let message = "this file is missing; download it into the folder of the weights";
        return Err(Fault::new(message).in_file(&config_path));
    }
    quantized::assemble(folder, &entries, &mut checkpoint)?;
    checkpoint.text = text::read(folder, &checkpoint.config)?;
    pipeline::read(folder, &mut checkpoint)?;
    Ok(checkpoint)
}

/// The contents of `model.safetensors.index.json`.
#[derive(Deserialize)]
struct ShardIndex {
    /// For each tensor, the file that holds it.
    weight_map: BTreeMap<String, String>,
}

impl ShardIndex {
    /// Gives `None` if the folder has no index.
    fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(SHARD_INDEX);
        match json::read_text(&path, safetensors::MAX_HEADER_LEN)? {
            Some(text) => Self::parse(&text).in_file(&path).map(Some),
            None => Ok(None),
        }
    }

    fn parse(text: &str) -> Result<Self, Fault> {
        sniff::refuse_failed_download(text.as_bytes())?;
        let index: Self = serde_json::from_str(text).map_err(json::invalid)?;
        ensure!(!index.weight_map.is_empty(), "the index lists no tensors; download it again");
        for file in index.weight_map.values() {
            let is_inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(is_inside, "the index names \"{}\", outside the model's folder; correct it", printable(file));
        }
        Ok(index)
    }

    /// Opens the files that the index names.
    fn open(&self, folder: &Path) -> Result<Checkpoint> {
        let file_names: BTreeSet<&String> = self.weight_map.values().collect();
        let paths: Vec<PathBuf> = file_names.iter().map(|name| folder.join(name)).collect();
        shards::check_all_exist(&paths)?;
        open_files(folder, paths, Some(self))
    }

    /// Checks that the files hold every tensor that it lists.
    fn check_all_found(&self, folder: &Path, found: &Entries) -> Result<()> {
        if let Some((name, file)) = self.weight_map.iter().find(|(name, _)| !found.contains_key(*name)) {
            let cause = format!("tensor {} is in the index but not in this file", printable(name));
            return Err(Fault::damage(cause).in_file(&folder.join(file)));
        }
        Ok(())
    }
}
