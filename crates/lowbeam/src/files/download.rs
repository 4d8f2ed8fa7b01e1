//! Models from the Hugging Face hub, and the lists of those that are on this machine.

use super::headers::HEADER_CHECK;
use crate::error::{Error, ErrorKind, Result};
use lowbeam_hub::{CachedModel, Hub, HubName, OllamaName, OllamaStore};
use std::path::PathBuf;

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

/// A complete model in the Hugging Face cache, or in Ollama's store.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Download {
    /// The name that loads it.
    pub name: String,
    /// The size of its files.
    pub bytes: u64,
    /// Its folder, or its first file.
    pub path: PathBuf,
}

/// Downloads the newest revision of `owner/name`, `owner/name:Q4_K_M` or an address on the hub into the Hugging Face
/// cache, and returns its path. A model that could not run is refused by its headers, with [`ErrorKind::Model`].
/// `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` are honoured.
pub fn pull(name: &str, mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
    if let Some(ollama_name) = name.strip_prefix(OllamaName::PREFIX) {
        let message = format!("lowbeam only reads Ollama's store; use `ollama pull {ollama_name}`");
        return Err(Error::invalid_option(message));
    }
    let Some(name) = HubName::parse(name.trim()) else {
        let message = format!("{name:?} is not a hub name; write owner/name or owner/name:Q4_K_M");
        return Err(Error::invalid_option(message));
    };
    hub()?.pull(&name, &mut hub_progress(&mut progress)).map_err(from_hub)
}

/// The complete models in the Hugging Face cache.
pub fn downloads() -> Result<Vec<Download>> {
    Ok(hub()?.list().map_err(from_hub)?.into_iter().map(as_download).collect())
}

/// The models in Ollama's store, each named `ollama:NAME:TAG`. `OLLAMA_MODELS` is honoured.
pub fn ollama_models() -> Vec<Download> {
    OllamaStore::from_env().list().into_iter().map(as_download).collect()
}

/// The path of a hub name, which is downloaded unless it is cached.
pub(super) fn fetch(name: &HubName, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    hub()?.fetch(name, &mut hub_progress(progress)).map_err(from_hub)
}

pub(super) fn hub() -> Result<Hub> {
    Ok(Hub::from_env().map_err(from_hub)?.with_header_check(HEADER_CHECK))
}

pub(super) fn from_hub(error: lowbeam_hub::Error) -> Error {
    Error::new(if error.is_refusal { ErrorKind::Model } else { ErrorKind::Download }, error)
}

fn as_download(CachedModel { name, bytes, path }: CachedModel) -> Download {
    Download { name, bytes, path }
}

/// Wraps a callback for the public [`Progress`] as one for the hub crate's.
fn hub_progress(progress: &mut dyn FnMut(Progress)) -> impl FnMut(lowbeam_hub::Progress) {
    |lowbeam_hub::Progress { file, done, total }| progress(Progress { file, done, total })
}
