//! Finds the model or the skill that a user names: by a path, a hub name or address, or a name in Ollama's store.

use super::download::{Progress, fetch};
use crate::error::{Error, ErrorKind, Result};
use lowbeam_hub::{HubName, OllamaModel, OllamaName, OllamaStore};
use std::path::{Path, PathBuf};

/// Where a model's files are.
pub(crate) enum Located {
    /// A file or a folder, which for a hub name is in the Hugging Face cache.
    Path(PathBuf),
    Ollama(Box<OllamaModel>),
}

/// An existing path stands for itself. A hub name is downloaded unless it is cached.
pub(crate) fn locate(source: &Path, progress: &mut dyn FnMut(Progress)) -> Result<Located> {
    locate_with(source, |name| fetch(name, progress))
}

/// Like [`locate`], with `path_of` to give the path for a hub name.
pub(super) fn locate_with(source: &Path, path_of: impl FnOnce(&HubName) -> Result<PathBuf>) -> Result<Located> {
    let text = source.to_str().unwrap_or_default().trim();
    let ollama_name = text.strip_prefix(OllamaName::PREFIX);
    let is_address = text.contains("://") || HubName::is_address(text);
    // A path that cannot be looked at, or a dangling link, is left for the reader to explain. But Windows cannot look
    // at any name with these colons.
    if source.is_symlink() || source.try_exists().unwrap_or(ollama_name.is_none() && !is_address) {
        return Ok(Located::Path(source.to_owned()));
    }
    if let Some(name) = ollama_name {
        return Ok(Located::Ollama(Box::new(open_ollama_model(name)?)));
    }
    let Some(name) = HubName::parse(text) else {
        let problem = if is_address {
            "this is no model's page or file on the Hugging Face hub; give such an address, or a path"
        } else {
            "no such file or folder, and not a hub name (owner/name)"
        };
        return Err(Error::new(ErrorKind::NotFound, format!("{}: {problem}{}", source.display(), ollama_hint(text))));
    };
    path_of(&name).map(Located::Path).map_err(|error| {
        if error.kind() != ErrorKind::Download {
            return error;
        }
        let hint = ollama_hint(text);
        // In `models/llama`, a folder called `models` makes a mistyped path likelier than a hub name.
        if source.parent().is_some_and(Path::is_dir) {
            let message = format!("{}: no such file or folder; as a hub name: {error}{hint}", source.display());
            return Error::new(ErrorKind::NotFound, message);
        }
        Error::new(ErrorKind::Download, format!("{error}{hint}"))
    })
}

/// Downloads a model or a skill if need be, and returns a source that opens it from any folder, and never downloads.
pub fn local_source(source: &Path, mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
    match locate(source, &mut progress)? {
        Located::Path(path) => std::path::absolute(&path)
            .map_err(|error| Error::new(ErrorKind::NotFound, format!("{}: {error}", path.display()))),
        Located::Ollama(_) => Ok(source.to_owned()),
    }
}

/// The path of a skill or of a fine-tune. For one of Ollama's models that is its adapter, if it has one.
pub(crate) fn resolve(source: &Path, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    match locate(source, progress)? {
        Located::Path(path) => Ok(path),
        Located::Ollama(model) => match &model.adapters[..] {
            [] => Ok(model.weights),
            [adapter] => Ok(adapter.clone()),
            _ => Err(Error::new(ErrorKind::Model, format!("{} has several adapters", source.display()))),
        },
    }
}

fn open_ollama_model(text: &str) -> Result<OllamaModel> {
    let Some(name) = OllamaName::parse(text) else {
        let message =
            format!("ollama:{text} is not valid; write ollama:NAME:TAG, with a name that `lowbeam list` shows");
        return Err(Error::new(ErrorKind::NotFound, message));
    };
    let store = OllamaStore::from_env();
    store.open(&name).map_err(|error| {
        let kind = if store.has(&name) { ErrorKind::Model } else { ErrorKind::NotFound };
        Error::new(kind, error)
    })
}

/// What an error adds if the text, with the prefix that it lacks, would name one of Ollama's models.
fn ollama_hint(text: &str) -> String {
    match OllamaName::parse(text) {
        Some(name) if OllamaStore::from_env().has(&name) => format!("; for Ollama's copy, write {name}"),
        _ => String::new(),
    }
}
