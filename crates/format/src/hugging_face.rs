//! A Hugging Face folder: safetensors files, with the configuration and tokenizer beside them.

use crate::{
    Checkpoint, Fault, Format, InFile, Result, SamplingDefaults, TextAssets, Vocabulary, ensure,
    json::{self, MAX_CONFIG_LEN, MAX_TOKENIZER_LEN},
    parts::{self, Place},
    safetensors, sniff,
};
use lowbeam_codec::printable;
use serde::Deserialize;
use serde_json::Value;
use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

const INDEX: &str = "model.safetensors.index.json";
pub(crate) const ADAPTER: &str = "adapter_model.safetensors";
const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The most files in `additional_chat_templates`.
const MAX_TEMPLATES: usize = 64;

/// `None` if the folder has neither of the files that transformers looks for.
pub(crate) fn open_folder(folder: &Path) -> Result<Option<Checkpoint>> {
    let single = folder.join("model.safetensors");
    if single.symlink_metadata().is_ok() {
        return open(folder, vec![single]).map(Some);
    }
    Index::read(folder)?.map(|index| index.open(folder)).transpose()
}

/// Opens the model that a safetensors file is all or part of.
pub(crate) fn open_file(path: &Path) -> Result<Checkpoint> {
    let folder = path.parent().unwrap_or(Path::new(""));
    match Index::read(folder)? {
        Some(index) if index.weight_map.values().any(|file| folder.join(file) == path) => index.open(folder),
        _ => open(folder, parts::siblings(path, Place::of(path).unwrap_or(Place::ALONE))?),
    }
}

/// `None` unless the path is a folder with a PEFT adapter in it, or one of that adapter's files.
pub(crate) fn open_adapter(path: &Path) -> Result<Option<Checkpoint>> {
    let is_part = path.ends_with(ADAPTER) || path.ends_with(ADAPTER_CONFIG);
    let folder = path.parent().filter(|_| is_part).unwrap_or(path);
    let (weights, config) = (folder.join(ADAPTER), folder.join(ADAPTER_CONFIG));
    let mut checkpoint = Checkpoint::new(Format::HuggingFace, vec![weights.clone()]);
    checkpoint.config = json::read_object(&config)?;
    match (checkpoint.config.is_null(), weights.exists()) {
        (true, false) => Ok(None),
        (true, true) => Err(Fault("this file is missing; put it beside the adapter's weights".into()).at(&config)),
        (false, false) if weights.with_extension("bin").exists() => {
            Err(Fault("the adapter here is a PyTorch pickle, which is not read; have PEFT save it again".into())
                .at(folder))
        }
        _ => safetensors::read(&weights, &mut checkpoint).in_file(&weights).map(|()| Some(checkpoint)),
    }
}

#[derive(Deserialize)]
struct Index {
    /// The file that holds each tensor.
    weight_map: BTreeMap<String, String>,
}

impl Index {
    fn read(folder: &Path) -> Result<Option<Index>> {
        let path = folder.join(INDEX);
        let parse = |text: String| {
            sniff::refuse_placeholder(text.as_bytes())?;
            let index: Index = serde_json::from_str(&text).map_err(json::invalid)?;
            ensure!(!index.weight_map.is_empty(), "the index lists no tensors; download it again");
            for file in index.weight_map.values() {
                let inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
                ensure!(inside, "the index names \"{}\", outside the model's folder; correct it", printable(file));
            }
            Ok::<_, Fault>(index)
        };
        json::read_text(&path, safetensors::MAX_HEADER_LEN)?.map(parse).transpose().in_file(&path)
    }

    fn open(&self, folder: &Path) -> Result<Checkpoint> {
        let files: BTreeSet<_> = self.weight_map.values().collect();
        let checkpoint = open(folder, parts::all_present(files.iter().map(|file| folder.join(file)).collect())?)?;
        let found: BTreeSet<_> = checkpoint.tensors.keys().chain(&checkpoint.tables).collect();
        if let Some((name, file)) = self.weight_map.iter().find(|(name, _)| !found.contains(name)) {
            let cause = format!("tensor {} is in the index but not in this file", printable(name));
            return Err(Fault::damage(cause).at(&folder.join(file)));
        }
        Ok(checkpoint)
    }
}

fn open(folder: &Path, files: Vec<PathBuf>) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::new(Format::HuggingFace, files.clone());
    for path in &files {
        safetensors::read(path, &mut checkpoint).in_file(path)?;
    }
    let path = folder.join("config.json");
    checkpoint.config = json::read_object(&path)?;
    if checkpoint.config.is_null() {
        return Err(Fault("this file is missing; download it into the folder of the weights".into()).at(&path));
    }

    let text = &mut checkpoint.text;
    for config in [&checkpoint.config, &checkpoint.config["text_config"]] {
        read_ids(config, text).in_file(&path)?;
    }
    let path = folder.join("generation_config.json");
    let generation = json::read_object(&path)?;
    read_ids(&generation, text).in_file(&path)?;
    text.sampling = SamplingDefaults::read(&generation, str::to_owned).in_file(&path)?;
    read_tokenizer(folder, text)?;
    read_templates(folder, text)?;
    Ok(checkpoint)
}

fn read_ids(config: &Value, text: &mut TextAssets) -> Result<(), Fault> {
    text.bos_id = text.bos_id.or(json::token_id(config, "bos_token_id")?);
    text.pad_id = text.pad_id.or(json::token_id(config, "pad_token_id")?);
    text.add_eos(config, "eos_token_id")
}

fn read_tokenizer(folder: &Path, text: &mut TextAssets) -> Result<()> {
    let path = folder.join("tokenizer.json");
    if let Some(source) = json::read_text(&path, MAX_TOKENIZER_LEN)? {
        sniff::refuse_placeholder(source.as_bytes()).in_file(&path)?;
        text.vocabulary = Some(Vocabulary::Json(source));
    }
    let path = folder.join("tokenizer_config.json");
    let config = json::read_object(&path)?;
    text.add_bos = json::field(&config, "add_bos_token", "true or false", Value::as_bool).in_file(&path)?;
    // As in transformers, the older file counts only where the newer lacks its list of added tokens, and then it wins.
    let older = match config.get("added_tokens_decoder") {
        None => json::read_object(&folder.join("special_tokens_map.json"))?,
        Some(_) => Value::Null,
    };
    let sources = [&config["extra_special_tokens"], &config["model_specific_special_tokens"], &config, &older];
    for (key, token) in sources.into_iter().filter_map(Value::as_object).flatten() {
        if let Some(token) = token.as_str().or(token["content"].as_str()).filter(|_| key.ends_with("_token")) {
            text.special_tokens.insert(key.clone(), token.into());
        }
    }
    text.tokenizer_config = config;
    Ok(())
}

/// The first that there is of: `.jinja` files, `tokenizer_config.json`, and a processor's `chat_template.json`.
fn read_templates(folder: &Path, text: &mut TextAssets) -> Result<()> {
    let mut files = vec![("default".into(), folder.join("chat_template.jinja"))];
    let more = folder.join("additional_chat_templates");
    if more.is_dir() {
        for entry in more.read_dir().in_file(&more)? {
            let path = entry.in_file(&more)?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            files.extend(
                name.strip_suffix(".jinja").filter(|_| !name.starts_with('.')).map(|name| (name.to_owned(), path)),
            );
            if files.len() > 1 + MAX_TEMPLATES {
                return Err(Fault(format!("more than {MAX_TEMPLATES} templates; remove some")).at(&more));
            }
        }
    }
    for (name, path) in files {
        let Some(source) = json::read_text(&path, MAX_CONFIG_LEN)? else { continue };
        // A template may well start with `<`, but it has Jinja in it and no doctype.
        let jinja = source.contains("{{") || source.contains("{%");
        if !jinja || source.trim_start().to_ascii_lowercase().starts_with("<!doctype") {
            sniff::refuse_placeholder(source.as_bytes()).in_file(&path)?;
        }
        // Blank lines that an editor left after the last block would end every prompt.
        let blank_end = source.trim_end().ends_with("%}") && source[source.trim_end().len()..].contains('\n');
        let source = if blank_end { format!("{}\n", source.trim_end()) } else { source };
        text.add_template(&name, source.replace("\r\n", "\n"));
    }
    let none = |text: &TextAssets| text.chat_template.is_none() && text.named_templates.is_empty();
    if none(text) {
        let templates = embedded_templates(&text.tokenizer_config).in_file(&folder.join("tokenizer_config.json"))?;
        templates.into_iter().for_each(|(name, source)| text.add_template(&name, source));
    }
    if none(text) {
        let path = folder.join("chat_template.json");
        let templates = embedded_templates(&json::read_object(&path)?).in_file(&path)?;
        templates.into_iter().for_each(|(name, source)| text.add_template(&name, source));
    }
    Ok(())
}

/// Names and sources under `chat_template`: one template, a list of `{name, template}`, or an object of them.
fn embedded_templates(config: &Value) -> Result<Vec<(String, String)>, Fault> {
    let pair = |name: &str, source: &Value| Some((name.to_owned(), source.as_str()?.to_owned()));
    let templates = json::field(config, "chat_template", "a template or a list of named ones", |value| match value {
        Value::Array(list) => list.iter().map(|entry| pair(entry["name"].as_str()?, &entry["template"])).collect(),
        Value::Object(map) => map.iter().map(|(name, source)| pair(name, source)).collect(),
        _ => Some(vec![pair("default", value)?]),
    });
    Ok(templates?.unwrap_or_default())
}
