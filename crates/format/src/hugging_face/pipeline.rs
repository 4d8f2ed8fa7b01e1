//! The files in which sentence-transformers says how a model's hidden states become an embedding or a score.

use super::safetensors::{self, Entries};
use crate::{Checkpoint, Fault, Format, InFile, Result, ensure, json};
use lowbeam_codec::printable;
use serde::Deserialize;
use serde_json::Value;
use std::path::{Component, Path};

const MODULES: &str = "modules.json";
/// Real models have up to five.
const MAX_MODULES: usize = 16;

/// A model of sentence-transformers. Each config is null if its file is missing.
#[derive(Clone, Debug, Default)]
pub struct Pipeline {
    /// The modules in their order, from the transformer on.
    pub modules: Vec<Module>,
    /// `config_sentence_transformers.json`, which has the prompts.
    pub config: Value,
}

#[derive(Clone, Debug)]
pub struct Module {
    /// The name of its class, such as `Pooling`. A class from outside sentence-transformers keeps its whole path.
    pub class: String,
    /// Its folder. The checkpoint has the module's tensors as `FOLDER/NAME`.
    pub folder: String,
    pub config: Value,
}

#[derive(Deserialize)]
struct ModuleEntry {
    #[serde(rename = "type")]
    class: String,
    path: String,
}

/// Reads the pipeline, if the folder has one, and adds the weights of its modules to the checkpoint.
pub(super) fn read(folder: &Path, checkpoint: &mut Checkpoint) -> Result<()> {
    let list_path = folder.join(MODULES);
    let Some(text) = json::read_text(&list_path, json::MAX_CONFIG_LEN)? else { return Ok(()) };
    let mut modules = Vec::new();
    for ModuleEntry { class, path } in parse_entries(&text).in_file(&list_path)? {
        let is_transformer = path.is_empty();
        let config_name = if is_transformer { "sentence_bert_config.json" } else { "config.json" };
        let config = json::read_object(&folder.join(&path).join(config_name))?;
        if !is_transformer {
            add_weights(folder, &path, checkpoint)?;
        }
        let own_class = class.rsplit('.').next().filter(|_| class.starts_with("sentence_transformers."));
        modules.push(Module { class: own_class.unwrap_or(&class).to_owned(), folder: path, config });
    }
    let config = json::read_object(&folder.join("config_sentence_transformers.json"))?;
    checkpoint.pipeline = Some(Pipeline { modules, config });
    Ok(())
}

fn parse_entries(text: &str) -> Result<Vec<ModuleEntry>, Fault> {
    let entries: Vec<ModuleEntry> = serde_json::from_str(text).map_err(json::invalid)?;
    ensure!(entries.len() <= MAX_MODULES, "it lists {} modules, and the limit is {MAX_MODULES}", entries.len());
    for ModuleEntry { path, .. } in &entries {
        let is_inside = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "it names \"{}\", outside the model's folder; correct it", printable(path));
    }
    Ok(entries)
}

fn add_weights(folder: &Path, module_folder: &str, checkpoint: &mut Checkpoint) -> Result<()> {
    let path = folder.join(module_folder).join(super::SINGLE_WEIGHTS);
    if !path.exists() {
        return Ok(());
    }
    let mut module = Checkpoint::empty(Format::HuggingFace, Vec::new());
    safetensors::read(&path, &mut module, &mut Entries::new()).in_file(&path)?;
    for (name, tensor) in module.tensors {
        let name = printable(&format!("{module_folder}/{name}"));
        checkpoint.tensors.insert(name.clone(), tensor.renamed(name));
    }
    checkpoint.files.push(path);
    Ok(())
}
