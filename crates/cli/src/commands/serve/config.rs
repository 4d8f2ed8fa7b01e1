//! The TOML file of `serve --config`. Its keys are the command's long options.

use super::{
    args::ServeArgs,
    options::{Options, Setting},
};
use crate::{suggest, terminal::input::read_file};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};
use toml::{Table, Value};

/// The options that belong to the server as a whole.
const SERVER_OPTIONS: [&str; 11] = [
    "host",
    "port",
    "api-key",
    "api-key-file",
    "allow-host",
    "allow-origin",
    "connections",
    "client-timeout",
    "drain",
    "max-memory",
    "default-model",
];
/// The options that make sense for only one model at a time.
pub const MODEL_OPTIONS: [&str; 4] = ["name", "skill", "chat-template", "mmproj"];
/// The options that a file cannot have.
const COMMAND_LINE_OPTIONS: [&str; 3] = ["config", "shape", "skill-folder"];

/// What a file says.
#[derive(Default)]
pub struct Config {
    /// The options of the server, and those that each model has unless it says otherwise.
    pub options: Options,
    pub models: Vec<ConfiguredModel>,
}

/// A `[models.NAME]` table.
pub struct ConfiguredModel {
    pub source: PathBuf,
    /// Its name and aliases are among these, as `name`.
    pub options: Options,
}

impl Config {
    /// Reads a file, and checks the spelling and the value of each option.
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_file(path)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        Self::parse(&text, folder).with_context(|| path.display().to_string())
    }

    fn parse(text: &str, folder: &Path) -> Result<Self> {
        // That would serve every download, and without any key that the file was to set.
        ensure!(!text.trim().is_empty(), "the file is empty; give it options, or leave --config out");
        let mut table: Table = text.parse().map_err(|error| syntax_error(text, &error))?;
        let mut config = Self::default();
        match table.remove("models") {
            Some(Value::Table(models)) => {
                for (name, model) in models {
                    let model = read_model(&name, model, folder).with_context(|| format!("[models.{name:?}]"))?;
                    config.models.push(model);
                }
            }
            Some(_) => bail!("`models` must hold a table for each model, such as [models.chat]"),
            None => {}
        }
        ensure!(!table.contains_key("model"), "`model` belongs in a table such as [models.chat]");
        config.options = read_options(table, folder)?;
        if let Some(name) = MODEL_OPTIONS.iter().find(|name| config.options.has(name)) {
            bail!("`{name}` is for one model; move it to that model's table");
        }
        Ok(config)
    }
}

fn syntax_error(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let offset = error.span().map_or(0, |span| span.start);
    let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    let has_backslash = text.lines().nth(line - 1).is_some_and(|line| line.contains('\\'));
    let hint = if has_backslash { "; put a Windows path in single quotes" } else { "" };
    anyhow!("line {line} is not valid TOML: {}{hint}", error.message().trim())
}

fn read_model(name: &str, model: Value, folder: &Path) -> Result<ConfiguredModel> {
    let Value::Table(mut table) = model else { bail!("this must be a table, with the model's path as `model`") };
    ensure!(
        !table.values().any(Value::is_table),
        "it has a table within it; if the model's name has a dot, put the name in quotes"
    );
    let source = match table.remove("model") {
        Some(Value::String(source)) => source,
        Some(_) => bail!("`model` must be a path or a hub name, in quotes"),
        None => name.to_owned(),
    };
    let mut names = vec![name.to_owned()];
    if let Some(aliases) = table.remove("aliases") {
        names.extend(texts_of("aliases", aliases)?);
    }
    let mut options = read_options(table, folder)?;
    ensure!(!options.has("name"), "the table's own name is the model's; give further names as `aliases`");
    if let Some(name) = SERVER_OPTIONS.iter().find(|name| options.has(name)) {
        bail!("`{name}` is for the whole server; move it above the first table");
    }
    options.set("name", Setting::Values(names.into_iter().map(OsString::from).collect()));
    options.parse(&[])?;
    Ok(ConfiguredModel { source: path_or_name(&source, folder), options })
}

fn read_options(table: Table, folder: &Path) -> Result<Options> {
    let command = ServeArgs::command("");
    let mut options = Options::default();
    for (key, value) in table {
        let name = key.replace('_', "-");
        ensure!(!COMMAND_LINE_OPTIONS.contains(&name.as_str()), "`{key}` cannot be given in a file");
        ensure!(!options.has(&name), "`{key}` is given twice");
        let Some(argument) = command.get_arguments().find(|argument| argument.get_long() == Some(&name)) else {
            bail!("`{key}` is not an option{}", suggestion(&name, &command));
        };
        let setting = match (argument.get_action().takes_values(), value) {
            (false, Value::Boolean(is_on)) => Setting::Switch(is_on),
            (false, _) => bail!("`{key}` must be true or false"),
            (true, value) => {
                let texts = texts_of(&key, value)?;
                Setting::Values(texts.iter().map(|text| with_paths_resolved(&name, text, folder)).collect())
            }
        };
        options.set(&name, setting);
    }
    options.parse(&[])?;
    Ok(options)
}

/// What to add to the error for an unknown key.
fn suggestion(name: &str, command: &clap::Command) -> String {
    let known = command.get_arguments().filter_map(clap::Arg::get_long).chain(["model", "models", "aliases"]);
    match suggest::nearest(name, known) {
        Some(known) if known != name => format!("; did you mean `{known}`?"),
        _ => " here; see `lowbeam serve --help`".into(),
    }
}

/// A value, or each item of a list, as it would be typed.
fn texts_of(key: &str, value: Value) -> Result<Vec<String>> {
    let items = if let Value::Array(items) = value { items } else { vec![value] };
    let text_of = |item| match item {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        _ => bail!("`{key}` must be a number, a text in quotes, or a list of those"),
    };
    items.into_iter().map(text_of).collect()
}

/// Makes any path in an option's value start from the file's folder.
fn with_paths_resolved(option: &str, value: &str, folder: &Path) -> OsString {
    match (option, value.split_once('=')) {
        ("api-key-file" | "chat-template" | "mmproj", _) => path_from(value, folder).into(),
        ("skill", Some((name, source))) => [name.as_ref(), path_or_name(source, folder).as_os_str()].join("=".as_ref()),
        ("skill", None) => path_or_name(value, folder).into(),
        ("draft", _) if matches!(value.parse(), Ok(lowbeam::Draft::Model(_))) => path_or_name(value, folder).into(),
        _ => value.into(),
    }
}

/// A path as a file means it: from the file's own folder, or after `~` from the user's home.
fn path_from(text: &str, folder: &Path) -> PathBuf {
    match (Path::new(text).strip_prefix("~"), env::home_dir()) {
        (Ok(within_home), Some(home)) => home.join(within_home),
        _ => folder.join(text),
    }
}

/// The path, if there is anything at it. Otherwise the text may be a hub name, or a name in Ollama's store.
fn path_or_name(text: &str, folder: &Path) -> PathBuf {
    let path = path_from(text, folder);
    if path.exists() { path } else { text.into() }
}
