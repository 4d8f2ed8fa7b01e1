//! Models from the Hugging Face hub.

use crate::error::{Error, ErrorKind, OrKind, Result, message_of};
use lowbeam_hub::{Hub, HubName};
use std::path::{Path, PathBuf};

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// Bytes so far. It goes back if the file has to start over.
    pub done: u64,
    /// The file's size in bytes.
    pub total: u64,
}

/// A callback that a builder keeps until it has something to download.
pub(crate) type ProgressFn = Box<dyn FnMut(Progress) + Send>;

/// A complete model in the Hugging Face cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Download {
    /// The hub name that loads it.
    pub name: String,
    /// The size of its files.
    pub bytes: u64,
    /// Its folder, or its first file.
    pub path: PathBuf,
}

/// Downloads the newest revision of `owner/name` or `owner/name:Q4_K_M` into the Hugging Face cache, and returns its
/// path. `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` are honoured.
pub fn pull(name: &str, mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
    let Some(name) = HubName::parse(name) else {
        let message = format!("{name:?} is not a hub name; write owner/name or owner/name:Q4_K_M");
        return Err(Error::invalid_option(message));
    };
    let hub = Hub::from_env().or_kind(ErrorKind::Download)?;
    hub.pull(&name, &mut hub_progress(&mut progress)).or_kind(ErrorKind::Download)
}

/// The complete models in the Hugging Face cache.
pub fn downloads() -> Result<Vec<Download>> {
    let cached = Hub::from_env().and_then(|hub| hub.list()).or_kind(ErrorKind::Download)?;
    Ok(cached.into_iter().map(|model| Download { name: model.name, bytes: model.bytes, path: model.path }).collect())
}

/// Finds the path of a model or a skill. An existing path stands for itself; anything else must be a hub name, which is
/// downloaded unless it is cached.
pub(crate) fn resolve(source: &Path, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    // A path that cannot be looked at, or a dangling link, is left for the reader to explain.
    if source.is_symlink() || source.try_exists().unwrap_or(true) {
        return Ok(source.to_owned());
    }
    let Some(name) = source.to_str().and_then(HubName::parse) else {
        let message = format!("{}: no such file or folder, and not a hub name (owner/name)", source.display());
        return Err(Error::new(ErrorKind::NotFound, message));
    };
    let fetched = Hub::from_env().and_then(|hub| hub.fetch(&name, &mut hub_progress(progress)));
    // In `models/llama`, a folder called `models` makes a mistyped path likelier than a hub name.
    let looks_like_path = source.parent().is_some_and(Path::is_dir);
    match fetched {
        Err(error) if looks_like_path => {
            let cause = message_of(&error);
            let message = format!("{}: no such file or folder; as a hub name: {cause}", source.display());
            Err(Error::new(ErrorKind::NotFound, message))
        }
        fetched => fetched.or_kind(ErrorKind::Download),
    }
}

/// Wraps a callback for the public [`Progress`] as one for the hub crate's.
fn hub_progress(progress: &mut dyn FnMut(Progress)) -> impl FnMut(lowbeam_hub::Progress) {
    |lowbeam_hub::Progress { file, done, total }| progress(Progress { file, done, total })
}
