//! The tokenizer, special tokens, chat templates and sampling defaults in a Hugging Face folder.
//!
//! Several files can give each of these. The order in which they count is that of transformers.

use super::{CONFIG, NAMED_TEMPLATES};
use crate::{
    Fault, InFile, Result, SamplingDefaults, TextAssets, Vocabulary,
    json::{self, MAX_CONFIG_LEN, MAX_TOKENIZER_LEN},
    sniff,
    text::DEFAULT_TEMPLATE,
};
use serde_json::Value;
use std::path::{Path, PathBuf};

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The most files in the folder of named templates.
const MAX_NAMED_TEMPLATES: usize = 64;

/// `config` is the folder's `config.json`.
pub(super) fn read(folder: &Path, config: &Value) -> Result<TextAssets> {
    let mut text = TextAssets::default();
    for section in [config, &config["text_config"]] {
        add_token_ids(section, &mut text).in_file(&folder.join(CONFIG))?;
    }
    let generation_path = folder.join("generation_config.json");
    let generation_config = json::read_object(&generation_path)?;
    add_token_ids(&generation_config, &mut text).in_file(&generation_path)?;
    text.sampling = SamplingDefaults::read(&generation_config).in_file(&generation_path)?;
    text.model_type = config["model_type"].as_str().map(str::to_owned);
    text.vocabulary = read_vocabulary(folder)?;
    read_tokenizer_config(folder, &mut text)?;
    read_templates(folder, &mut text)?;
    Ok(text)
}

/// The first id of BOS or of padding counts, and every id of EOS.
fn add_token_ids(config: &Value, text: &mut TextAssets) -> Result<(), Fault> {
    text.bos_id = text.bos_id.or(json::token_id(config, "bos_token_id")?);
    text.pad_id = text.pad_id.or(json::token_id(config, "pad_token_id")?);
    text.add_eos_ids(config, "eos_token_id")
}

fn read_vocabulary(folder: &Path) -> Result<Option<Vocabulary>> {
    if let Some(tokenizer) = read_vocabulary_file(&folder.join("tokenizer.json"))? {
        return Ok(Some(Vocabulary::Json(tokenizer)));
    }
    let mut tiktoken_files = Vec::new();
    for entry in folder.read_dir().in_file(folder)? {
        let entry = entry.in_file(folder)?;
        if is_tiktoken_file(&entry.file_name().to_string_lossy()) {
            tiktoken_files.push(entry.path());
        }
    }
    match &tiktoken_files[..] {
        [] => Ok(None),
        [path] => Ok(read_vocabulary_file(path)?.map(Vocabulary::Tiktoken)),
        _ => Err(Fault::new("has several tiktoken vocabularies; remove all but the model's").in_file(folder)),
    }
}

fn is_tiktoken_file(name: &str) -> bool {
    name == "tiktoken.model" || (name.ends_with(".tiktoken") && !name.starts_with('.'))
}

fn read_vocabulary_file(path: &Path) -> Result<Option<String>> {
    let Some(text) = json::read_text(path, MAX_TOKENIZER_LEN)? else { return Ok(None) };
    sniff::refuse_failed_download(text.as_bytes()).in_file(path)?;
    Ok(Some(text))
}

/// Fills `tokenizer_config`, `add_bos` and `special_tokens`.
fn read_tokenizer_config(folder: &Path, text: &mut TextAssets) -> Result<()> {
    let path = folder.join(TOKENIZER_CONFIG);
    let config = json::read_object(&path)?;
    text.add_bos = json::field(&config, "add_bos_token", "true or false", Value::as_bool).in_file(&path)?;
    add_special_tokens(&config["extra_special_tokens"], text);
    add_special_tokens(&config["model_specific_special_tokens"], text);
    add_special_tokens(&config, text);
    // The older file counts only where the newer lacks its list of added tokens, and then it wins.
    if config.get("added_tokens_decoder").is_none() {
        add_special_tokens(&json::read_object(&folder.join("special_tokens_map.json"))?, text);
    }
    text.tokenizer_config = config;
    Ok(())
}

/// Takes each `*_token` of an object, which is either the token's text or an object with that as its `content`.
fn add_special_tokens(object: &Value, text: &mut TextAssets) {
    let Some(entries) = object.as_object() else { return };
    for (key, value) in entries {
        if key.ends_with("_token")
            && let Some(token) = value.as_str().or(value["content"].as_str())
        {
            text.special_tokens.insert(key.clone(), token.into());
        }
    }
}

/// Takes the templates from the first of these that has any: the `.jinja` files, `tokenizer_config.json`, and a
/// processor's `chat_template.json`.
fn read_templates(folder: &Path, text: &mut TextAssets) -> Result<()> {
    for (name, path) in template_files(folder)? {
        if let Some(source) = read_template_file(&path)? {
            text.add_template(&name, source);
        }
    }
    if !text.has_templates() {
        for (name, source) in embedded_templates(&text.tokenizer_config).in_file(&folder.join(TOKENIZER_CONFIG))? {
            text.add_template(&name, source);
        }
    }
    if !text.has_templates() {
        let path = folder.join("chat_template.json");
        for (name, source) in embedded_templates(&json::read_object(&path)?).in_file(&path)? {
            text.add_template(&name, source);
        }
    }
    Ok(())
}

/// The name and the path of each template that may be a `.jinja` file. The default template's file need not exist.
fn template_files(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut files = vec![(DEFAULT_TEMPLATE.to_owned(), folder.join("chat_template.jinja"))];
    let named_folder = folder.join(NAMED_TEMPLATES);
    if !named_folder.is_dir() {
        return Ok(files);
    }
    for entry in named_folder.read_dir().in_file(&named_folder)? {
        let entry = entry.in_file(&named_folder)?;
        let file_name = entry.file_name().to_string_lossy().into_owned();
        if !file_name.starts_with('.')
            && let Some(name) = file_name.strip_suffix(".jinja")
        {
            files.push((name.to_owned(), entry.path()));
        }
        if files.len() > 1 + MAX_NAMED_TEMPLATES {
            return Err(Fault(format!("more than {MAX_NAMED_TEMPLATES} templates; remove some")).in_file(&named_folder));
        }
    }
    Ok(files)
}

/// Reads a template, and undoes what an editor may have done to it.
fn read_template_file(path: &Path) -> Result<Option<String>> {
    let Some(mut source) = json::read_text(path, MAX_CONFIG_LEN)? else { return Ok(None) };
    // A template may well start with `<` as a web page does, but it has Jinja in it and no doctype.
    let has_jinja = source.contains("{{") || source.contains("{%");
    if !has_jinja || source.trim_start().to_ascii_lowercase().starts_with("<!doctype") {
        sniff::refuse_failed_download(source.as_bytes()).in_file(path)?;
    }
    // Blank lines after the last block would end every prompt.
    let (content, trailing_space) = source.split_at(source.trim_end().len());
    if content.ends_with("%}") && trailing_space.contains('\n') {
        source = format!("{content}\n");
    }
    Ok(Some(source.replace("\r\n", "\n")))
}

/// The name and the source of each template under `chat_template`, which is one template, a list of `{name, template}`,
/// or an object of templates by name.
fn embedded_templates(config: &Value) -> Result<Vec<(String, String)>, Fault> {
    let named = |name: &str, source: &Value| Some((name.to_owned(), source.as_str()?.to_owned()));
    let templates = json::field(config, "chat_template", "a template or a list of named ones", |value| match value {
        Value::Array(list) => list.iter().map(|entry| named(entry["name"].as_str()?, &entry["template"])).collect(),
        Value::Object(map) => map.iter().map(|(name, source)| named(name, source)).collect(),
        _ => Some(vec![named(DEFAULT_TEMPLATE, value)?]),
    })?;
    Ok(templates.unwrap_or_default())
}
